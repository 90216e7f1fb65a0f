"""Which steps treat the positions of a padded axis apart, so that they may run on packed rows."""

from ...._core.tracing import name_of
from ..registry import axes_of
from ..rules import along, pointwise
from ..rules.norms import mixes_samples
from ..rules.shapes import groups_of
from ..sizes import Expr
from ..trace import Slot, Step, leaves

_ON_OTHER_AXES = {"linear", "layer_norm", "embedding", "permute", "batch_norm", "dropout"}
_ON_OTHER_AXES |= {"view_as_real", "view_as_complex"}
_IN_SMALL_PARTS = {"lstm", "gru", "rnn_tanh", "rnn_relu", "_grouped_mm", "grouped_mm_fallback"}


def has_one_padded_axis(slot: Slot) -> bool:
    return len(slot.ragged()) == 1


def needs_the_batch(step: Step) -> bool:
    """The products of an RNN or of experts are too small to be taken one sample at a time."""
    return mixes_samples(step) or name_of(step.op) in _IN_SMALL_PARTS


def _lines_up(x: Slot, out: Slot) -> bool:
    (axis,) = out.ragged()
    if x.ragged():
        own = x.ragged()[0]
        return len(x.shape) - own == len(out.shape) - axis and x.example[own] == out.example[axis]
    # Repeated for each row, a scalar tensor would raise the others' dtype.
    return x.is_fixed() or bool(x.shape) or x.dtype == out.dtype


def is_rowwise(step: Step) -> bool:
    name, arguments, operands = name_of(step.op), step.arguments, step.operands()
    padded, out = [x for x in operands if x.ragged()], step.results[0]
    if not (padded and all(map(has_one_padded_axis, [*padded, *step.results]))):
        return False
    if arguments.get("memory_format") not in (None, 0):
        return str(arguments["memory_format"]) in (
            "torch.contiguous_format",
            "torch.preserve_format",
        )
    if pointwise.is_pointwise(step.op):
        return all(_lines_up(x, out) for x in operands)
    (axis,), size = padded[0].ragged(), out.shape[out.ragged()[0]]
    sizes = {value for value in leaves(arguments.values()) if isinstance(value, Expr)}
    if {*sizes, *(x.shape[x.ragged()[0]] for x in padded)} != {size}:
        return False
    if not all(x.ragged() or x.is_fixed() for x in operands):
        return False
    if name == "reshape":
        return ([size], [size]) in groups_of(padded[0].shape, out.shape)
    if name == "matmul":
        return padded == operands[:1] and axis < len(padded[0].shape) - 1
    if name == "expand":
        return _lines_up(padded[0], out)
    if step.op in along.NEUTRAL:
        return axis not in axes_of(arguments[along.dim_argument(step.op)], len(padded[0].shape))
    if name in ("slice", "select", "cat", "index_select"):
        return not sizes and axis != arguments["dim"] and arguments.get("index") not in padded
    return name in _ON_OTHER_AXES
