"""A head and its cross-entropy, which run in chunks so that the logits never exist whole."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._core import tracing
from ...._losses.chunks import rows_in_a_chunk, score_in_chunks
from ..rules.pointwise import is_pointwise
from ..trace import Slot, Step, Trace


class Head(NamedTuple):
    linear: Step
    between: Sequence[Step]  # each of one tensor, such as a soft cap or the softmax


def _keeps_the_classes(step: Step) -> bool:
    name, (x, *others), y = tracing.name_of(step.op), step.operands(), step.results[0]
    if name == "log_softmax":
        return step.arguments["dim"] % len(x.shape) == len(x.shape) - 1
    is_plain = name in ("reshape", "_to_copy") or is_pointwise(step.op)
    is_drawn = torch.Tag.nondeterministic_seeded in step.op.tags
    return is_plain and not (others or is_drawn) and _is_a_matrix(x) and x.shape[-1] == y.shape[-1]


def _is_a_matrix(x: Slot) -> bool:
    return all(size == 1 or axis in x.ragged() for axis, size in enumerate(x.shape[:-1]))


def heads_in(trace: Trace, steps: Collection[Step]) -> dict[Step, Head]:
    """Returns each `gather` among these steps that takes one class from a head's own result."""
    maker = {y: step for step in steps for y in step.results}
    uses = Counter(x for step in trace.steps for x in step.operands())
    heads = {}
    for gather in [step for step in steps if tracing.name_of(step.op) == "gather"]:
        x, chain = gather.arguments["self"], list[Step]()
        while (step := maker.get(x)) and uses[x] == 1 and step.region == gather.region:
            if step.has_grad != gather.has_grad:
                break
            if tracing.name_of(step.op) == "linear":
                rows, *learned = step.operands()
                is_one = (
                    gather.results[0].shape[-1] == 1
                    and gather.arguments["dim"] == len(gather.results[0].shape) - 1
                )
                if is_one and _is_a_matrix(rows) and all(own.is_fixed() for own in learned):
                    heads[gather] = Head(step, chain[::-1])
                break
            if not _keeps_the_classes(step):
                break
            chain.append(step)
            x = step.operands()[0]
    return heads


def scored(head: Head, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """Returns what the `gather` gives for these labels."""

    def score(y: Tensor, own: Tensor) -> Tensor:
        for step in [step for step in head.between if tracing.name_of(step.op) != "reshape"]:
            given = {name: y if isinstance(x, Slot) else x for name, x in step.arguments.items()}
            args, kwargs = tracing.unbound(step.op, given | ({"dim": 1} if "dim" in given else {}))
            y = step.op(*args, **kwargs)
        return y.gather(1, own[:, None])[:, 0]

    rows = rows.flatten(0, -2)
    if len(rows) <= rows_in_a_chunk(len(weight)):
        return score(F.linear(rows, weight, bias), labels.flatten()).view(labels.shape)
    return score_in_chunks(score, rows, weight, bias, labels.flatten(), None).view(labels.shape)
