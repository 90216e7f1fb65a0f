"""The rows that count: those that some result reads, and one for each distinct prefix."""

import functools
import operator
from collections.abc import Sequence
from itertools import starmap, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.transfers import send
from ...calls.samples import Samples
from ..trace import Step, Trace
from .causal import shareable_steps
from .packings import Packing
from .unread import Unread


class Subset(NamedTuple):
    """Some of the packed rows."""

    chosen: Tensor
    sources: Tensor  # for each packed row, the one among the chosen that stands for it
    total: int


def _distinct(texts: Sequence[list[Any]]) -> tuple[list[int], list[int]]:
    """Returns a `Subset`'s two lists, for texts that lie end to end."""
    starts, chosen, sources = [0], list[int](), dict[int, list[int]]()
    for text in texts:
        starts.append(starts[-1] + len(text))
    last = None
    for row in sorted(range(len(texts)), key=texts.__getitem__):
        before: list[Any] = [] if last is None else texts[last]
        pairs = zip(before, texts[row], strict=False)
        shared = sum(1 for _ in takewhile(bool, starmap(operator.eq, pairs)))
        new = range(len(chosen), len(chosen) + len(texts[row]) - shared)
        sources[row] = [*(sources[last][:shared] if last is not None else ()), *new]
        chosen += range(starts[row] + shared, starts[row + 1])
        last = row
    return chosen, [number for row in range(len(texts)) for number in sources[row]]


def in_spans(packing: Packing, starts: Any, ends: Any) -> Tensor:
    """Returns for each packed row whether it lies between these places, which may be `[N]`."""
    steps, mask = torch.arange(packing.shape[1], device="cpu"), packing.mask()
    starts, ends = (torch.as_tensor(own, device="cpu").reshape(-1, 1) for own in (starts, ends))
    return ((steps >= starts) & (steps < ends)).expand_as(mask)[mask]


def at_places(packing: Packing, places: Any) -> Tensor:
    """As `in_spans`, for each sample's own places, which may count from its end."""
    mask, counts = packing.mask(), torch.tensor(packing.counts, device="cpu")[:, None]
    places = torch.as_tensor(places, device="cpu").long()
    places = places.reshape(len(mask) if places.ndim else 1, -1) % counts.clamp_min(1)
    return torch.zeros_like(mask).scatter(1, places, True)[mask] if mask.numel() else mask[mask]


class RowChoices:
    """What one graph could leave out. Its methods that return a `Subset` run within a program."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.left_out = [0.0, 0.0]  # the shares of unread and of repeated rows, at the last run

    @functools.cached_property
    def unread(self) -> Unread:
        return Unread(self._trace)

    @functools.cached_property
    def _causal(self) -> tuple[set[Step], list[int]]:
        return shareable_steps(self._trace)

    @property
    def keys(self) -> list[int]:
        """The numbers of the inputs that a prefix is made of."""
        return self._causal[1]

    @property
    def shareable(self) -> set[Step]:
        return self._causal[0]

    def share_repeated(self, samples: Samples, rows: Sequence[int]) -> float:
        """Returns the share of these samples' rows that repeat another. It reads their tokens."""
        inputs = [(samples.tensors[number].cpu(), samples.roles[number]) for number in self.keys]
        texts = [
            list(
                zip(
                    *[samples.own_part(*own, row).flatten().tolist() for own in inputs], strict=True
                )
            )
            for row in rows
        ]
        chosen, sources = _distinct(texts)
        return 1 - len(chosen) / max(len(sources), 1)

    def distinct(self, packing: Packing, keys: Sequence[Tensor]) -> Subset:
        """For the packed rows of the inputs that `keys` names."""
        tokens = torch.stack([x.flatten().long() for x in keys], 1)
        texts = [own.tolist() for own in tokens.cpu().split(packing.counts)]
        chosen, sources = (
            torch.tensor(own, dtype=torch.long, device="cpu") for own in _distinct(texts)
        )
        self.left_out[1] = 1 - len(chosen) / max(len(sources), 1)
        return Subset(send(chosen, tokens.device), send(sources, tokens.device), len(chosen))

    def read(self, flags: Sequence[Tensor], device: torch.device) -> Subset:
        """For each pick's flags of the packed rows. A row that none reads gets another's values."""
        is_read = torch.stack([own.flatten().cpu() for own in flags]).any(0)
        is_read[:1] |= ~is_read.any()
        chosen, sources = is_read.nonzero().flatten(), (is_read.cumsum(0) - 1).clamp_min(0)
        self.left_out[0] = 1 - len(chosen) / max(len(sources), 1)
        return Subset(send(chosen, device), send(sources, device), len(chosen))
