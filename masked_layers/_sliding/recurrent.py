"""RNNs, which run on the included steps packed together."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .spans import beside, fill, take


def recur(
    run: Callable[[PackedSequence], tuple[PackedSequence, Any]], x: Tensor, mask: Tensor
) -> tuple[Tensor, Any]:
    """The outputs for `x` `[N, L, C]` and a mask `[N, L]`, and the states that `run` returns.

    Packing needs the lengths on the host, so an accelerator waits. An empty sample takes one step
    on zeros, whose output is dropped.
    """
    length, column = x.shape[1], mask.unsqueeze(2)
    if length == 0:
        y, states = recur(run, x.sum(1, keepdim=True), mask.any(1, keepdim=True))
        return y[:, :0], states
    steps = take(fill(x, column), 1, (~column).byte().argsort(dim=1, stable=True))
    lengths = mask.sum(1).clamp_min(1).cpu()
    packed, states = run(pack_padded_sequence(steps, lengths, True, enforce_sorted=False))
    y, _ = pad_packed_sequence(packed, batch_first=True, total_length=length)
    return fill(take(y, 1, (column.cumsum(1) - 1).clamp_min(0)), column), states


def recur_by_function(
    function: Callable[..., Any], x: Tensor, mask: Tensor, state: Any, *options: Any
) -> tuple[Tensor, ...]:
    """`torch.lstm` or its like, with final states. An empty sample keeps its initial state."""
    is_pair = not isinstance(state, Tensor)
    initial = list(state) if is_pair else [state]

    def run(packed: PackedSequence) -> tuple[PackedSequence, list[Tensor]]:
        ordered = [part[:, packed.sorted_indices] for part in initial]
        given = ordered if is_pair else ordered[0]
        data, *final = function(packed.data, packed.batch_sizes, given, *options)
        return packed._replace(data=data), [part[:, packed.unsorted_indices] for part in final]

    y, final = recur(run, x, mask)
    has_steps = beside(mask.any(1), x).unsqueeze(1)
    return y, *[new.where(has_steps, old) for new, old in zip(final, initial, strict=True)]
