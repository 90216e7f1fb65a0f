"""Which steps treat the positions of their padded axes apart, and so may run on packed rows."""

from ...._core.tracing import name_of
from ..registry import BY_SAMPLE, axes_of
from ..rules import along, pointwise
from ..rules.norms import is_plain_norm, mixes_samples
from ..rules.shapes import groups_of
from ..sizes import Expr
from ..trace import Slot, Source, Step, Trace, leaves

_ON_OTHER_AXES = {"linear", "layer_norm", "rms_norm", "embedding", "dropout"}
_ON_OTHER_AXES |= {"view_as_real", "view_as_complex"}
_IN_SMALL_PARTS = {"lstm", "gru", "rnn_tanh", "rnn_relu", "_grouped_mm", "grouped_mm_fallback"}
_IN_SMALL_PARTS |= {"ctc_loss"}
WANTING_ROWS = ("linear", "matmul", "batch_norm")


def skips(step: Step) -> bool:
    """What follows from the lengths alone is cheap, and mostly shared by the samples."""
    slots = [*step.operands(), *step.results]
    is_sample = any(slot.source == Source.SAMPLE for slot in step.operands())
    return step.rule is not None and is_sample and any(slot.ragged() for slot in slots)


def needs_the_batch(step: Step) -> bool:
    """The products of an RNN or of experts are too small to be taken one sample at a time."""
    return mixes_samples(step) or name_of(step.op) in _IN_SMALL_PARTS


def _lines_up(x: Slot, out: Slot) -> bool:
    shift = len(out.shape) - len(x.shape)
    if x.ragged():
        return all(
            a + shift in out.ragged() and x.example[a] == out.example[a + shift] for a in x.ragged()
        )
    # Repeated for each row, a scalar tensor would raise the others' dtype.
    return x.is_fixed() or bool(x.shape) or x.dtype == out.dtype


def is_a_whole_slice(step: Step) -> bool:
    if name_of(step.op) != "slice":
        return False
    x, dim, *bounds = step.arguments.values()
    return bounds == [0, x.shape[dim], 1]


def is_rowwise(step: Step) -> bool:
    name, arguments, operands = name_of(step.op), step.arguments, step.operands()
    padded, out = [x for x in operands if x.ragged()], step.results[0]
    if not (padded and all(slot.ragged() for slot in step.results)) or step.rule is BY_SAMPLE.get(
        step.op
    ):
        return False
    if str(arguments.get("memory_format")).startswith("torch.channels_last"):
        return False
    if pointwise.is_pointwise(step.op) or name == "expand":
        return all(_lines_up(x, out) for x in operands)
    axes, own = padded[0].ragged(), out.ragged_sizes()
    sizes = {value for value in leaves(arguments.values()) if isinstance(value, Expr)}
    if not sizes <= {*own} or any(x.ragged_sizes() != own for x in padded):
        return False
    if not all(x.ragged() or x.is_fixed() for x in operands):
        return False
    if name == "reshape":
        groups = groups_of(padded[0].shape, out.shape)
        return sum(old == new and old[0] in own for old, new in groups if len(old) == 1) == len(own)
    if name == "permute":
        return [axis for axis in arguments["dims"] if axis in axes] == axes
    if name == "matmul":
        return padded == operands[:1] and axes[-1] < len(padded[0].shape) - 1
    if step.op in along.NEUTRAL:
        return {*axes}.isdisjoint(
            axes_of(arguments[along.dim_argument(step.op)], len(padded[0].shape))
        )
    if name == "gather":
        return arguments["dim"] not in axes and all(x.ragged() == axes for x in operands)
    if is_a_whole_slice(step):
        return True
    if name in ("slice", "select", "cat", "index_select"):
        return not sizes and arguments["dim"] not in axes and arguments.get("index") not in padded
    return name in _ON_OTHER_AXES or (is_plain_norm(step) and len(axes) == 1)


def rowwise_steps(trace: Trace) -> set[Step]:
    """Pairs are packed for a layer's sake, and not for the scores of an attention."""
    found, packed = set[Step](), set(trace.inputs)
    for step in filter(is_rowwise, filter(skips, trace.steps)):
        count, name = len(step.results[0].ragged()), name_of(step.op)
        follows = any(
            x in packed and (len(x.ragged()) == count or name == "expand") for x in step.operands()
        )
        if count == 1 or follows or name in WANTING_ROWS:
            found.add(step)
            packed.update(step.results)
    return found
