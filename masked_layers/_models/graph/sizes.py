"""Sizes as expressions in a sample's lengths.

An integer is kept as a linear sum of atoms, so that equal sizes have equal text, which is Python.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import cached_property, lru_cache, reduce
from typing import Any

from ..._core.symbols import OPERATIONS

_CONDITIONS = {"eq", "ne", "lt", "le", "gt", "ge", "not", "is_integer"}
_ROUNDINGS = {"floor", "ceil", "trunc", "round"}
_KEEPING_KIND = {"add", "sub", "mul", "mod", "floordiv", "neg", "abs", "min", "max", "pow"}
_KEEPING_KIND |= {"and", "or", "xor", "lshift", "rshift"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "pow": "**"}
_SIGNS |= {"and": "and", "or": "or", "product": "*"}
_OPPOSITE = {"eq": "ne", "ne": "eq"}


class Expr:
    """`==` compares the form. For a condition on the values, use `apply("eq", a, b)`."""

    def __init__(self, operation: str, args: tuple[Any, ...], kind: type, text: str) -> None:
        self.operation, self.args, self.kind, self.text = operation, args, kind, text

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def symbols(self) -> frozenset["Expr"]:
        if self.operation == "symbol":
            return frozenset([self])
        return frozenset().union(*[arg.symbols for arg in self.args if isinstance(arg, Expr)])

    def __add__(self, other: Any) -> Any:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Any:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Any:
        return apply("mul", self, other)

    def __floordiv__(self, other: Any) -> Any:
        return apply("floordiv", self, other)

    __radd__, __rmul__ = __add__, __mul__


Size = int | Expr
Terms = dict[Any, Any]  # from each atom, or from 1 for the constant, to its coefficient


def symbol(name: str, least: int = 1) -> Expr:
    return Expr("symbol", (least,), int, name)


def kind_of(value: Any) -> type:
    return value.kind if isinstance(value, Expr) else type(value)


def _atom(operation: str, kind: type, *args: Any) -> Expr:
    if operation not in _SIGNS:
        return Expr(operation, args, kind, f"{operation}({', '.join(map(repr, args))})")
    is_loose = kind is bool and operation not in ("and", "or")
    parts = [f"({arg})" if " " in repr(arg) and not is_loose else repr(arg) for arg in args]
    return Expr(operation, args, kind, f" {_SIGNS[operation]} ".join(parts))


def terms_of(value: Size) -> Terms:
    if not isinstance(value, Expr):
        return {1: int(value)} if value else {}
    is_sum = value.operation == "sum"
    return dict(zip(value.args[::2], value.args[1::2], strict=True)) if is_sum else {value: 1}


def _sum(terms: Terms) -> Size:
    kept = [(atom, count) for atom, count in terms.items() if count]
    kept.sort(key=lambda term: (term[0] == 1, term[1] < 0, repr(term[0])))
    if not kept or (len(kept) == 1 and 1 in kept[0]):
        return math.prod(kept[0]) if kept and kept[0][0] == 1 else kept[0][0] if kept else 0
    text = ""
    for atom, count in kept:
        name = f"({atom})" if " " in repr(atom) and count != 1 else repr(atom)
        part = repr(abs(count)) if atom == 1 else f"{abs(count)} * {name}".removeprefix("1 * ")
        text += (" - " if count < 0 else " + ") + part if text else "-" * (count < 0) + part
    return Expr("sum", tuple([part for term in kept for part in term]), int, text)


def _combined(*scaled: tuple[Terms, Any]) -> Terms:
    total: Terms = {}
    for terms, factor in scaled:
        for atom, count in terms.items():
            total[atom] = total.get(atom, 0) + count * factor
    return total


def _factors(value: Size) -> tuple[int, list[Expr]]:
    """A constant, and sums whose coefficients have no common divisor."""
    if not isinstance(value, Expr):
        return value, []
    terms = terms_of(value)
    constant = math.gcd(*terms.values()) * (-1 if max(terms.values()) < 0 else 1)
    rest: Any = _sum({atom: count // constant for atom, count in terms.items()})
    return constant, list(rest.args) if rest.operation == "product" else [rest]


def _product(constant: int, factors: list[Expr]) -> Size:
    if len(factors) > 1:
        factors = [_atom("product", int, *sorted(factors, key=repr))]
    return _sum(_combined((terms_of(factors[0]), constant))) if factors else constant


def _multiply(a: Size, b: Size) -> Size:
    (first, own), (second, other) = _factors(a), _factors(b)
    return _product(first * second, own + other)


def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(b, Expr):
        (top, above), (bottom, below) = _factors(a), _factors(b)
        for factor in list(below):
            if factor in above:
                above.remove(factor)
                below.remove(factor)
        a, b = _product(top, above), _product(bottom, below)
        return _atom("floordiv", int, a, b) if below else _floor_divide(a, b)
    if not isinstance(a, Expr):
        return a // b
    if b < 0:
        return _floor_divide(0 - a, -b)
    terms = terms_of(a)
    left = [count for atom, count in terms.items() if atom != 1 and count % b]
    if left and max(left) < 0:
        return 0 - _floor_divide(b - 1 - a, b)  # so that each atom rises with the length
    whole = _sum({atom: count // b for atom, count in terms.items()})
    rest = {atom: count % b for atom, count in terms.items() if count % b}
    if not (varying := {atom: count for atom, count in rest.items() if atom != 1}):
        return whole
    common = math.gcd(b, *varying.values())
    rest, b = {atom: count // common for atom, count in rest.items()}, b // common
    (inner, *others), offset = varying, rest.get(1, 0)
    is_nested = inner.operation == "floordiv" and isinstance(inner.args[1], int)
    if is_nested and not others and rest[inner] == 1:
        return whole + _floor_divide(inner.args[0] + offset * inner.args[1], inner.args[1] * b)
    return whole + _atom("floordiv", int, _sum(rest), b)


def _compare(operation: str, a: Size, b: Size) -> Any:
    """As `==`, `!=` or `>=` between two sums with positive coefficients."""
    is_equality = operation in _OPPOSITE
    difference = (b - a if operation[0] == "l" else a - b) - int(operation in ("lt", "gt"))
    low, high = bounds(difference)
    if is_equality and (low > 0 or high < 0 or low == high):
        return (low == high == 0) == (operation == "eq")
    if not is_equality and (low >= 0 or high < 0):
        return low >= 0
    terms = terms_of(difference)
    sides = [_sum({atom: max(sign * n, 0) for atom, n in terms.items()}) for sign in (1, -1)]
    if is_equality:
        sides.sort(key=lambda side: (not isinstance(side, Expr), repr(side)))
    return _atom(operation if is_equality else "ge", bool, *sides)


def _as_ratio(value: Any) -> tuple[Size, int] | None:
    """A float as an integer over a constant, if rounding cannot move it past a whole number."""
    if kind_of(value) is int:
        return value, 1
    if not isinstance(value, Expr):
        return value.as_integer_ratio() if (value * 64).is_integer() else None
    if value.operation == "float":
        return _as_ratio(value.args[0])
    if value.operation not in ("add", "sub", "mul", "truediv"):
        return None
    a, b = map(_as_ratio, value.args)
    if a is None or b is None or any(own[1] & (own[1] - 1) for own in (a, b)):
        return None
    if value.operation in ("add", "sub"):
        return apply(value.operation, a[0] * b[1], b[0] * a[1]), a[1] * b[1]
    if value.operation == "mul":
        return a[0] * b[0], a[1] * b[1]
    if not (isinstance(b[0], int) and b[0]):
        return None
    return a[0] * b[1] * (1 if b[0] > 0 else -1), a[1] * abs(b[0])


def _on_integers(operation: str, a: Size, b: Size = 0) -> Any:
    """None where there is nothing to simplify."""
    if operation in ("add", "sub"):
        return _sum(_combined((terms_of(a), 1), (terms_of(b), 1 if operation == "add" else -1)))
    if operation in ("eq", "ne", "lt", "le", "gt", "ge"):
        return _compare(operation, a, b)
    if operation in ("min", "max"):
        for larger, smaller in ((a, b), (b, a)):
            if bounds(larger - smaller)[0] >= 0:
                return larger if operation == "max" else smaller
        return _atom(operation, int, *sorted((a, b), key=repr))
    if operation == "mod" and (isinstance(b, int) or a == _multiply(_floor_divide(a, b), b)):
        return a - _multiply(_floor_divide(a, b), b)
    if operation == "pow" and isinstance(b, int) and 0 <= b <= 4:
        return reduce(_multiply, [a] * b, 1)  # type: ignore[arg-type]
    if operation in ("neg", "abs"):
        return 0 - a if operation == "neg" else apply("max", a, 0 - a)
    if operation in ("mul", "floordiv"):
        return _multiply(a, b) if operation == "mul" else _floor_divide(a, b)
    return a if operation == "pos" or operation in _ROUNDINGS else None


def _on_conditions(operation: str, a: Any, b: Any = None) -> Any:
    if operation == "not" and a.operation in _OPPOSITE:
        return _atom(_OPPOSITE[a.operation], bool, *a.args)
    if operation == "not" and a.operation == "ge" and all(kind_of(n) is int for n in a.args):
        return _compare("lt", *a.args)
    for known, other in ((a, b), (b, a)) if operation in ("and", "or") else ():
        if isinstance(known, bool) or known == other:
            return known if known is (operation == "or") else other
    if operation in ("and", "or") and apply("not", a) == b:
        return operation == "or"
    return None


def apply(operation: str, *values: Any) -> Any:
    """One of `OPERATIONS`, on expressions and numbers."""
    if not any(isinstance(value, Expr) for value in values):
        return OPERATIONS[operation](*values)
    return _on_expressions(operation, *values)


@lru_cache(2**14, typed=True)  # each layer of a model asks the same questions
def _on_expressions(operation: str, *values: Any) -> Any:
    kinds, simpler = [kind_of(value) for value in values], None
    if operation == "where":
        if not isinstance(values[0], Expr) or values[1] == values[2]:
            return values[1] if values[0] else values[2]
        return _atom(operation, kinds[1], *values)
    if set(kinds) == {int}:
        simpler = _on_integers(operation, *values)
    elif set(kinds) == {bool}:
        simpler = _on_conditions(operation, *values)
    elif operation == "is_integer" and (ratio := _as_ratio(values[0])):
        simpler = apply("eq", apply("mod", *ratio), 0)
    elif operation in _ROUNDINGS - {"round"} and (ratio := _as_ratio(values[0])):
        top, bottom = ratio
        if operation != "trunc" or bounds(top)[0] >= 0 or bottom == 1:
            simpler = _floor_divide(top + (bottom - 1) * (operation == "ceil"), bottom)
    if simpler is not None:
        return simpler
    if operation in _KEEPING_KIND:
        return _atom(operation, float if float in kinds else kinds[0], *values)
    is_whole = operation in _ROUNDINGS and len(values) == 1
    return _atom(
        operation, bool if operation in _CONDITIONS else int if is_whole else float, *values
    )


def evaluate(value: Any, given: Mapping[Expr, Any], run: Callable[..., Any] = apply) -> Any:
    """With the symbols that are `given` replaced, where `run` does each operation."""
    if not isinstance(value, Expr):
        return value
    if value.operation == "symbol":
        return given.get(value, value)
    if value.operation == "sum":
        parts = [
            count if atom == 1 else _scaled(evaluate(atom, given, run), count, run)
            for atom, count in terms_of(value).items()
        ]
        return reduce(lambda a, b: run("add", a, b), parts)
    parts = [evaluate(arg, given, run) for arg in value.args]
    if value.operation == "product":
        return reduce(lambda a, b: run("mul", a, b), parts)
    return run(value.operation, *parts)


def all_hold(conditions: Iterable[Any], given: Mapping[Expr, int]) -> bool:
    try:
        return all(evaluate(condition, given) for condition in conditions)
    except (ArithmeticError, ValueError):
        return False


def _scaled(value: Any, factor: int, run: Callable[..., Any]) -> Any:
    return value if factor == 1 else run("mul", value, factor)


def _envelope(value: Size) -> tuple[Terms, Fraction, Fraction]:
    """A sum with no division by a constant, and how far below and above it `value` may lie."""
    total: dict[Any, Any] = {}
    low, high = Fraction(), Fraction()
    for atom, count in terms_of(value).items():
        terms, ends = {atom: Fraction(1)}, [Fraction(), Fraction()]
        if atom != 1 and atom.operation == "floordiv" and isinstance(atom.args[1], int):
            (inner, below, above), divisor = _envelope(atom.args[0]), atom.args[1]
            terms = _combined((inner, Fraction(1, divisor)))
            ends = [(below + 1 - divisor) / divisor, above / divisor]
        total = _combined((total, 1), (terms, count))
        low, high = low + min(count * end for end in ends), high + max(count * end for end in ends)
    return {atom: count for atom, count in total.items() if count}, low, high


@lru_cache(2**12, typed=True)
def bounds(value: Size) -> tuple[Any, Any]:
    """Between which an integer lies at every length. They may be infinite."""
    if not isinstance(value, Expr):
        return value, value
    for atom, count in terms_of(value).items():
        if atom != 1 and atom.operation in ("min", "max") and atom.kind is int:
            ends = [bounds(value + (arg - atom) * count) for arg in atom.args]
            pick = min if (atom.operation == "min") == (count > 0) else max
            return pick(low for low, _ in ends), pick(high for _, high in ends)
    terms, low, high = _envelope(value)
    for atom, count in terms.items():
        scaled = [count * end for end in _bounds_of_atom(atom)]
        low, high = low + min(scaled), high + max(scaled)
    return (
        low if low == -math.inf else math.ceil(low),
        high if high == math.inf else math.floor(high),
    )


def _bounds_of_atom(atom: Any) -> tuple[Any, Any]:
    if atom == 1 or atom.operation == "symbol":
        return (1, 1) if atom == 1 else (atom.args[0], math.inf)
    if any(kind_of(arg) is not int for arg in atom.args):
        return -math.inf, math.inf
    lows, highs = zip(*map(bounds, atom.args), strict=True)
    if atom.operation in ("min", "max"):
        return OPERATIONS[atom.operation](lows), OPERATIONS[atom.operation](highs)
    if atom.operation == "product" and min(lows) >= 0:
        return math.prod(lows), math.inf
    if atom.operation in ("floordiv", "mod") and min(lows) >= 0:
        return 0, highs[atom.operation == "mod"]
    return -math.inf, math.inf


def rises(value: Any) -> bool:
    """Whether it never falls as a length grows, given that the factors of a product are sizes."""
    if not isinstance(value, Expr) or value.operation == "symbol":
        return True
    operation, args = value.operation, value.args
    if operation == "sum":
        return all(atom == 1 or (n > 0 and rises(atom)) for atom, n in terms_of(value).items())
    if operation in ("mul", "truediv", "floordiv", "pow", "sub"):
        own, constant = args[::-1] if operation == "mul" and isinstance(args[1], Expr) else args
        return not isinstance(constant, Expr) and constant > 0 and rises(own)
    keeps_order = {"product", "add", "min", "max", "float", "sqrt", "log2", *_ROUNDINGS}
    return operation in keeps_order and all(map(rises, args))


def comes_and_goes(condition: Expr) -> bool:
    """Whether it compares what stays within limits at all lengths, as a remainder does."""
    if condition.operation in ("and", "or", "not"):
        return any(map(comes_and_goes, condition.args))
    is_whole = all(kind_of(side) is int for side in condition.args)
    return is_whole and all(map(math.isfinite, bounds(condition.args[0] - condition.args[1])))


@lru_cache(2**12, typed=True)
def largest(size: Size) -> Size | None:
    """At the padded widths, it is at least the size at any shorter lengths. None if none is."""
    if not isinstance(size, Expr) or rises(size):
        return size
    terms, _, constant = _envelope(size)
    kept: list[tuple[Terms, Any]] = []
    for atom, count in terms.items():
        if (end := _largest_of_atom(atom) if count > 0 else _bounds_of_atom(atom)[0]) is None:
            return None
        if end == -math.inf:
            return None
        kept.append((terms_of(end), count))
    total = _combined(*kept, ({1: constant}, 1))
    divisor = math.lcm(*[Fraction(count).denominator for count in total.values()])
    return _floor_divide(_sum({atom: int(n * divisor) for atom, n in total.items()}), divisor)


def _largest_of_atom(atom: Any) -> Size | None:
    if rises(atom):
        return atom
    if any(kind_of(arg) is not int for arg in atom.args):
        return None
    ends = [largest(arg) for arg in atom.args]
    if atom.operation in ("floordiv", "mod"):
        return ends[atom.operation == "mod"]
    if None in ends or atom.operation not in ("min", "max", "product"):
        return None
    return reduce(lambda a, b: apply(atom.operation.replace("product", "mul"), a, b), ends)


def assumptions(size: Any) -> list[Any]:
    """The conditions under which `rises` and `largest` are right."""
    if not isinstance(size, Expr):
        return []
    found = [condition for arg in size.args for condition in assumptions(arg)]
    if size.operation == "product" or (size.operation == "floordiv" and not rises(size)):
        found += [apply("ge", arg, 0) for arg in size.args]
    return found
