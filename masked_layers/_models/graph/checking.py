"""Putting one variant of a graph to the check."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ..._core import runtime
from ..calls.samples import Samples
from ..trust import batches
from ..trust.check import FOR_STATISTICS, MORE, Check, Parts, Trial, witnesses
from ..trust.reach import Reach
from ..trust.rehearsal import rehearsal
from .capture.recording import Purpose
from .graph import Graph
from .lowering import Variant
from .reads import UnservedError
from .trace import RefusalError


def _plainly(inputs: Sequence[Any] | None) -> Any:
    """The reentrant form has no `autograd.grad`, and no gradient unless an input has one."""
    is_cut_off = inputs is not None and not any(getattr(x, "requires_grad", False) for x in inputs)
    return torch.no_grad() if is_cut_off else nullcontext()


def fault_of(
    model: Any,
    graph: Graph,
    variant: Variant,
    samples: Samples,
    rows: Sequence[int],
    reach: Reach,
    purpose: Purpose,
) -> RefusalError | None:
    def route(own: Samples) -> dict[int, Parts]:
        more, every = 0 if variant.is_full else MORE, range(own.count)
        widths = [max(extent.lengths) + more for extent in own.extents]
        ran = graph.prepare(own.lengths, widths, variant)(own.stacked(every, widths))
        results = graph.apart(ran, own.lengths)
        return {row: outputs.tensors for row, outputs in enumerate(results)}

    chosen = witnesses(samples, rows, FOR_STATISTICS if graph.mixes_samples else 2)
    may_meet = graph.losses or (purpose.owner is not None and purpose.owner.training)
    oracle = purpose.oracle if may_meet and len(chosen) > 1 else None
    trial = Trial(model, route, graph.losses, graph.mixes_samples, oracle, is_a_sequence=True)
    try:
        with rehearsal(reach) as own, runtime.checkpoints_by(_plainly):
            # One sample runs twice, since a model may treat its first call otherwise.
            fault = Check(trial, batches.few(samples, chosen), own).fault(
                [0, min(1, len(chosen) - 1)]
            )
    except UnservedError as unserved:
        raise UnservedError(unserved.reason, unserved.line, range(len(rows))) from None
    except RefusalError as refusal:
        return RefusalError(refusal.reason, refusal.line)
    except (RuntimeError, IndexError, TypeError, ValueError, ImportError) as error:
        return RefusalError(f"its graph raises {type(error).__name__}: {error!s:.200}")
    if fault is None:
        return None
    return RefusalError(
        f"its graph gives another result than it does ({fault}), as happens if it asks whether a "
        "length is an int, or writes one into a string"
    )
