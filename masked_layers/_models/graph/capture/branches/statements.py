"""Finding the statement at a line in its function's source, and letting another run replace it."""

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

RETURNED, _CHECKS = "return", "_masked_checks"

_PLAIN = (ast.If, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_NESTED = (*_PLAIN, ast.Pass, ast.Raise, ast.Assert)
_BARRED = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, ast.Lambda)
_BY_ANY_NAME = {"locals", "vars", "eval", "exec"}
_ASK = "if (_masked_merged := {key!r}.merged()) is None:\n    pass\n"
_RETURN = f"else:\n    return _masked_merged[{RETURNED!r}]\n"
_ASSIGN = "    if {0!r} in _masked_merged:\n        {0} = _masked_merged.pop({0!r})\n"


@dataclass(frozen=True, eq=False)
class Statement:
    """Source that assigns to local variables and items only. One that returns has the rest too."""

    body: list[ast.stmt]
    filename: str
    named: set[str]
    results: list[str]  # the variables that later code reads, or else `RETURNED`
    flags: set[str]  # those of which only the truth is ever asked

    @property
    def returns(self) -> bool:
        return self.results == [RETURNED]

    @functools.lru_cache(256)  # noqa: B019
    def code_for(self, variables: tuple[str, ...]) -> CodeType:
        """Returns a function that takes the checks and these, and gives a dict of results."""
        source = f"def statement({', '.join([_CHECKS, *variables])}):\n    return locals()"
        function: Any = (module := ast.parse(source)).body[0]
        function.body[:0] = [_Checked().visit(own) for own in copy.deepcopy(self.body)]
        compiled = _compiled(module, self.filename)
        return next(own for own in compiled.co_consts if isinstance(own, CodeType))


def _through(check: str, value: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name(_CHECKS, ast.Load()), check, ast.Load()), [value], [])


class _Checked(ast.NodeTransformer):
    """Each function passes a check before its call, and so does the target of each write."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _through("callee", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = node.value if type(node.ctx) is ast.Load else _through("container", node.value)
        return node

    def visit_AugAssign(self, node: Any) -> ast.AST:
        old = _through("number", ast.Name(node.target.id, ast.Load()))
        new = ast.BinOp(old, node.op, self.visit(node.value))
        return ast.copy_location(ast.Assign([node.target], new), node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        value = self.visit(node.value or ast.Constant(None))
        return ast.copy_location(ast.Return(ast.Dict([ast.Constant(RETURNED)], [value])), node)


def _compiled(tree: ast.Module, filename: str) -> CodeType:
    return compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)


def _within(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (own for node in nodes for own in ast.walk(node))


def _names(nodes: Sequence[ast.AST], use: type) -> set[str]:
    return {n.id for n in _within(nodes) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _read_first(block: Sequence[ast.stmt]) -> set[str]:
    """Returns the names that these statements may read before they assign to them."""
    read, assigned = set[str](), set[str]()
    for node in block:
        if isinstance(node, ast.If):
            own = _names([node.test], ast.Load) | _read_first(node.body) | _read_first(node.orelse)
        else:
            own = _names([node], ast.Load if isinstance(node, ast.Assign) else ast.expr_context)
        read |= own - assigned
        assigned |= _names(node.targets, ast.Store) if isinstance(node, ast.Assign) else set()
    return read


def _flags(function: ast.AST) -> set[str]:
    tests = [n.test for n in ast.walk(function) if isinstance(n, (ast.If, ast.IfExp))]
    for test in tests:
        tests += test.values if isinstance(test, ast.BoolOp) else []
        tests += [test.operand] if isinstance(getattr(test, "op", None), ast.Not) else []  # type: ignore[attr-defined]
    loads = [n for n in ast.walk(function) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load]
    return {n.id for n in loads} - {n.id for n in loads if n not in tests}


def _is_pure(node: ast.AST) -> bool:
    """Its calls are checked as it runs. A private name would mean another outside of its class."""
    if isinstance(node, ast.stmt):
        return isinstance(node, _NESTED) and isinstance(
            getattr(node, "target", None), ast.Name | None
        )
    name = getattr(node, "attr", None) or getattr(node, "id", "")
    is_stored = isinstance(node, ast.Attribute) and type(node.ctx) is not ast.Load
    return not (is_stored or isinstance(node, _BARRED) or name.startswith("__"))


def _find(node: Any, line: int, later: set[str]) -> tuple[list[ast.stmt], int, set[str]] | None:
    """Returns the block and the place of the statement at a line, and what is read after it."""
    if not isinstance(node, (ast.If, ast.With, ast.FunctionDef)):  # a loop comes round again
        later = later | _names([node], ast.expr_context)
    for block in (getattr(node, name, []) for name in ("body", "orelse")):
        for place, own in enumerate(block):
            if own.lineno <= line <= own.end_lineno and not isinstance(own, ast.FunctionDef):
                head, after = getattr(own, "test", own), later | _read_first(block[place + 1 :])
                if isinstance(own, _PLAIN) and line <= (head.end_lineno or 0):
                    return block, place, after
                return _find(own, line, after)
    return None


def _statement(
    code: CodeType, function: ast.AST, block: list[ast.stmt], later: set[str]
) -> Statement | None:
    """For the first statement of `block`."""
    returns = any(isinstance(node, ast.Return) for node in ast.walk(block[0]))
    body = copy.deepcopy(block if returns else block[:1])
    stored, local = _names(body, ast.Store), {*code.co_varnames, *code.co_cellvars}
    declared = [n for n in ast.walk(function) if isinstance(n, (ast.Global, ast.Nonlocal))]
    is_a_check = isinstance(getattr(body[0], "body", body)[0], ast.Raise)
    if is_a_check or declared or not all(map(_is_pure, _within(body))):
        return None
    results = [RETURNED] if returns else sorted(stored & local & {*later, *code.co_cellvars})
    named = _names(body, ast.expr_context)
    return Statement(body, code.co_filename, named, results, _flags(function))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for own in code.co_consts:
        yield from _codes_in(own) if isinstance(own, CodeType) else ()


def _like(code: CodeType, tree: ast.Module) -> CodeType | None:
    found = _codes_in(_compiled(tree, code.co_filename))
    place = code.co_name, code.co_firstlineno
    return next((own for own in found if (own.co_name, own.co_firstlineno) == place), None)


def _definition(code: CodeType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """Returns None unless the file still compiles to this very code."""
    if _BY_ANY_NAME.intersection(code.co_names):
        return None
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min([node.lineno, *(own.lineno for own in node.decorator_list)])
                if first == code.co_firstlineno and _like(code, tree) == code:
                    return tree, node
    return None


def whole(code: CodeType) -> Statement | None:
    """Returns a function's body as one statement."""
    return _whole(code, code.co_filename)


@functools.lru_cache(256)
def _whole(code: CodeType, filename: str) -> Statement | None:
    if (found := _definition(code)) is None or not all(map(_is_pure, _within(found[1].body))):
        return None
    return Statement(found[1].body, filename, set(), [RETURNED], set())


def _asking(key: str, statement: Statement, old: ast.stmt) -> ast.stmt:
    source = _ASK.format(key=key)
    if statement.returns:
        source += _RETURN
    elif statement.results:
        source += "else:\n" + "".join(map(_ASSIGN.format, statement.results))
    new: Any = ast.parse(source).body[0]
    for node in ast.walk(new):
        node.lineno = node.end_lineno = old.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = old.col_offset  # type: ignore[attr-defined]
    new.body = [old]
    return new


@functools.lru_cache(256)
def rewritten(
    code: CodeType, _filename: str, lines: Collection[int], replacer: Callable[[Statement], Any]
) -> CodeType | None:
    """Returns a function's code, with a question before the statement at each of these lines.

    It calls `replacer(statement).merged()` there. That gives the statement's results by their
    names, or None to let the statement run. Equal code may stand in two files, hence the name.
    """
    if (found := _definition(code)) is None:
        return None
    (tree, function), chosen = found, {}
    for block, place, later in filter(None, [_find(function, n, set()) for n in sorted(lines)]):
        if statement := _statement(code, function, block[place:], later):
            chosen[f"<statement {block[place].lineno}>"] = block, place, statement
    for key, (block, place, statement) in chosen.items():
        block[place] = _asking(key, statement, block[place])
    if not chosen or (new := _like(code, tree)) is None:
        return None
    replacers = {key: replacer(statement) for key, (_, _, statement) in chosen.items()}
    constants = [replacers.get(own, own) if type(own) is str else own for own in new.co_consts]
    return new.replace(co_consts=tuple(constants))
