"""Losses that are one operator. Their rewrites have left the reduction out."""

from typing import Any

from ..registry import rule
from ..sizes import Expr
from ..trace import RefusalError
from ..values import Call, Value
from .indexing import raise_unless
from .windows import folded, unfolded


@rule("ctc_loss.Tensor", lambda _, scores, *__: [scores.shape[1]])
def _ctc_loss(
    call: Call, scores: Value, labels: Value, frames: Value, counts: Value, *_: Any
) -> list[Value]:
    """It is told each sample's lengths, as it would be alone, and reads nothing beyond them."""
    batch, count = call.batch, scores.shape[1]
    if labels.rank == 1 and count != 1:
        raise RefusalError("it gives ctc_loss the labels of several sequences end to end")
    for told, size in ((frames, scores.shape[0]), (counts, labels.shape[-1])):
        if isinstance(size, Expr):
            with batch.on(told.slot.device):
                is_within = told.filled(0).batched() <= batch.each(size, 1)
            batch.results.append(batch.call(raise_unless, is_within))
    steps = scores.filled(0).batched().transpose(0, 1).flatten(1, 2)
    rows = labels.filled(0).batched() if labels.rank == 1 else folded(labels.filled(0))
    y = call.run(
        steps, rows, folded(frames.filled(0)).flatten(), folded(counts.filled(0)).flatten()
    )
    return call.give(unfolded(call, y, count), is_batched=True, is_tame=False)
