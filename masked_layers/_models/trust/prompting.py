"""Whether a model's own masking gives each prompt its own logits in `generate`.

A step from a cache has no other masking, so this probe must vouch. It has two prompts: one of the
greatest length that it vouches for, and a short one. Both are padded, mostly with their last token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..calls.conventions import MASK, POSITIONS, own_positions
from ..calls.prompts import Prompts
from .check import checking
from .coverage import SHIFT, Verdict
from .reach import Reach

STEPS = 2  # the prompt, and one from the cache


def _columns(places: Tensor, length: int, width: int, gap: int) -> tuple[Tensor, Tensor]:
    """Returns the columns and the mask of a prompt that has its padding after `gap` tokens."""
    steps = torch.arange(width, device="cpu")
    is_padding = (steps >= gap) & (steps < gap + width - length)
    own = torch.where(steps < gap, steps, steps - (width - length))
    if gap < length:  # one token throughout, as in a real batch, so that its rows repeat
        own = own.masked_fill(is_padding, -1)
    return places[own % len(places)], ~is_padding


def _extended(prompts: Prompts, places: Tensor, length: int) -> Tensor:
    """A prompt is repeated to fill the length, or else its last token, lest an image's be."""
    more = 0 if prompts.is_text() else max(length - len(places), 0)
    return torch.cat([places, places[-1:].repeat(more)])


def _witnesses(prompts: Prompts, length: int) -> tuple[list[int], list[Tensor], list[Tensor]]:
    """Returns their rows, and their columns and mask along each padded axis."""
    samples, order = prompts.samples, prompts.samples.by_size(prompts.samples.alive())
    rows, columns, masks = [order[0], order[-1]], [], []
    for number, places in enumerate(prompts.places):
        lengths, width = [len(places[row]) for row in rows], samples.widths[number]
        if not prompts.has_an_encoder:
            lengths = [
                max(length - STEPS, 1 if prompts.is_text() else lengths[0]),
                min(lengths[1], 2) if prompts.is_text() else lengths[1],
            ]
            width = max(
                min(lengths[0] + SHIFT, (prompts.position_limit() or 2**62) - STEPS), *lengths
            )
        is_left = not prompts.has_an_encoder or any(samples.extents[number].starts)
        gaps = [int(bool(samples.holed()) and n > 1) if is_left else n for n in lengths]
        each = [
            _columns(_extended(prompts, places[row], n), n, width, gap)
            for row, n, gap in zip(rows, lengths, gaps, strict=True)
        ]
        columns.append(torch.stack([own for own, _ in each]))
        masks.append(torch.stack([own for _, own in each]))
    return rows, columns, masks


def _even_witnesses(prompts: Prompts) -> tuple[list[int], list[Tensor], list[Tensor]]:
    """As `_witnesses`, for two texts of one length without padding."""
    rows, columns = max(prompts.groups(), key=len)[:2], []
    for places in prompts.places:
        first, second = (places[row] for row in rows)
        is_cut = prompts.is_text() and not prompts.has_an_encoder
        columns.append(torch.stack([first[:4], second.flip(0)[:4]] if is_cut else [first, second]))
    return rows, columns, [torch.ones_like(x, dtype=torch.bool) for x in columns]


def _with_the_calls_padding(inputs: dict[str, Any], prompts: Prompts) -> dict[str, Any]:
    """The padding begins with the call's own ids, of which the model may make a NaN."""
    is_padding = inputs[MASK] == 0
    for place, number in enumerate(prompts.padding_ids, 1):
        inputs["input_ids"][is_padding & (is_padding.cumsum(1) == place)] = number
    return inputs


def _with_rising_positions(inputs: dict[str, Any]) -> dict[str, Any]:
    """The long prompt repeats its tokens, but its positions must go on."""
    if (given := inputs.get(POSITIONS)) is None or given.shape != inputs[MASK].shape:
        return inputs
    first = given.gather(1, inputs[MASK].long().argmax(1, keepdim=True).to(given.device))
    return inputs | {POSITIONS: first + own_positions(inputs[MASK]).to(given)}


def probe(generate: Callable[..., Any], prompts: Prompts, length: int) -> Verdict:
    """With a `length` of 0, it asks only whether prompts without padding may share a batch.

    Raises a `ModelError` if the model refuses the probe, which may be this batch's fault.
    """
    rows, columns, masks = _witnesses(prompts, length) if length else _even_witnesses(prompts)
    reach, options = Reach(prompts.model, generate), prompts.for_a_probe(STEPS)
    with torch.no_grad(), checking(reach, prompts.samples) as check:
        calls, logits = [_with_the_calls_padding(prompts.taken(rows, columns, masks), prompts)], []
        for number, row in enumerate(rows):
            own = [x[number][mask[number]][None] for x, mask in zip(columns, masks, strict=True)]
            calls.append(prompts.taken([row], own, [torch.ones_like(x) for x in own]))
        for number, inputs in enumerate(map(_with_rising_positions, calls)):
            check.rehearsal.skips_repeats = number == 0
            logits.append(
                check.rehearsal.run_model(lambda own: generate(own).logits, inputs | options)
            )
            check.rehearsal.reset()
        pairs = [
            (found[number : number + 1], wanted)
            for number, alone in enumerate(logits[1:])
            for found, wanted in zip(logits[0], alone, strict=True)
        ]
        is_enough = check.difference({"a logit": pairs}) is None
    state = reach.first_state.without(list(check.rehearsal.effects.values()), [])
    return Verdict(is_enough, length, state)
