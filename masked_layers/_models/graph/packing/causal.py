"""Which steps give a row that depends only on the tokens up to its position.

Such a row is the same in all samples that begin with those tokens. The pass goes forwards from the
inputs, and stops at whatever looks ahead, uses the length or draws random numbers.
"""

from ...._core.tracing import name_of
from ...trust.chance import is_random
from ..formulas import index
from ..rules.pointwise import draws
from ..sizes import Expr, evaluate, symbol
from ..trace import Slot, Step, Trace
from .rowwise import WANTING_ROWS, skips
from .unread import takes_any_rows


def _hides_later_keys(mask: Slot) -> bool:
    if not isinstance(mask.formula, Expr) or mask.dtype.is_floating_point:
        return False
    query, key = (index(len(mask.shape) - n) for n in (2, 1))
    is_by_position = mask.formula.symbols <= {query, key}
    return is_by_position and evaluate(mask.formula, {key: query + symbol("ahead")}) is False


def _is_causal_attention(step: Step, known: dict[Slot, frozenset[int]]) -> bool:
    query, key, value, mask, _, is_causal, *_ = step.arguments.values()
    is_by_row = all(x in known and x.ragged() == [2] for x in (query, key, value))
    return is_by_row and (is_causal if mask is None else _hides_later_keys(mask))


def _is_causal(trace: Trace, step: Step, known: dict[Slot, frozenset[int]]) -> bool:
    name, arguments = name_of(step.op), step.arguments
    if is_random(step.op) and draws(step):
        return False
    if name == "scaled_dot_product_attention":
        return _is_causal_attention(step, known)
    if name == "arange":
        return True
    if name == "slice" and arguments["self"].is_fixed():  # of a table of positions
        return isinstance(arguments["start"], int)
    return all(x in known or x.is_fixed() for x in step.operands()) and takes_any_rows(trace, step)


def shareable_steps(trace: Trace) -> tuple[set[Step], list[int]]:
    """Returns those that need only the distinct rows, and the inputs that tell these apart."""
    if len(trace.lengths) != 1:
        return set(), []
    # For each causal tensor, the numbers of the inputs that it depends on.
    known = {
        x: frozenset([number])
        for number, x in enumerate(trace.inputs)
        if trace.axis_of_positions(x) is not None
        and all(size == 1 or isinstance(size, Expr) for size in x.shape)
        and not (x.dtype.is_floating_point or x.dtype.is_complex)
    }
    found = []
    for step in trace.steps:
        is_by_row = step.rule and all(trace.axis_of_positions(y) is not None for y in step.results)
        if step.results and is_by_row and _is_causal(trace, step, known):
            inputs = frozenset[int]().union(*[known.get(x, ()) for x in step.operands()])
            known |= dict.fromkeys(step.results, inputs)
            found += [step] if skips(step) and takes_any_rows(trace, step) else []
    products = [step for step in found if name_of(step.op) in WANTING_ROWS]
    keys = frozenset[int]().union(*[known[step.results[0]] for step in products])
    return {step for step in found if keys and known[step.results[0]] <= keys}, sorted(keys)
