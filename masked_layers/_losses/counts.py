"""Terms whose denominators are counted before the window runs."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._core.collectives import ProcessGroup, gather_objects, sum_over_ranks, world_size
from .._core.dtypes import widest_float
from .._core.runtime import is_free_to_read
from .._core.transfers import send
from .tally import Tally
from .window import EMPTY_WINDOW, check_tally

Weights = Mapping[str, Tensor | float]
Count = Callable[[Any], Weights]

_COUNT_ROUNDING = 1e-5  # of fractional weights that were added up in float32

# Windows whose numbers were on an accelerator when they closed. Whichever closes next checks them,
# because a trainer may make a new TermCounts for each step.
_late_windows: list[tuple["TermCounts", list[str], Tensor, Any]] = []


def as_weight(label: str, weight: Tensor | float) -> Tensor | float:
    """Require a count: a scalar that is finite and not negative, where looking is free."""
    if isinstance(weight, Tensor) and not weight.ndim and not weight.requires_grad:
        if not is_free_to_read(weight):
            return weight.to(widest_float(weight.device))
        weight = float(weight)
    if not isinstance(weight, Real):
        got = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(
            f"{label} must be a number or a detached scalar tensor, such as mask.sum(), got {got}."
        )
    if not 0 <= float(weight) < torch.inf:
        raise ValueError(f"{label} must be finite and non-negative, got {weight}.")
    return float(weight)


def stack(values: list[Tensor | float]) -> Tensor:
    """One vector, on an accelerator if any of the values is."""
    devices = [value.device for value in values if isinstance(value, Tensor)]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    wide = widest_float(device)
    if not devices:
        return torch.tensor(values, dtype=wide, device=device)
    return torch.stack(
        [
            send(value.to(wide), device)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=wide, device=device)
            for value in values
        ]
    )


def scales_for(totals: Tensor, factor: float) -> Tensor:
    return torch.where(totals == 0, 0, factor / totals)


class TermCounts:
    """The bookkeeping of counted windows, shared by plain loops and Lightning.

    For each window: `open` it, `scale` and `add` each micro-batch, and `close` it.
    """

    def __init__(self, count: Count, group: ProcessGroup = None, is_alone: bool = False) -> None:
        self._count, self._group, self._is_alone = count, group, is_alone
        self._names: list[str] | None = None  # in one order on all ranks
        self._counts = torch.empty(0)
        self._scales: dict[str, Tensor] = {}
        self._sums: dict[str, Tally] = {}
        self._has_warned = False

    def open(self, batches: Iterable[Any], divided_by: float) -> None:
        """Count a window, in one collective."""
        local: dict[str, Any] = {}
        for batch in batches:
            weights = self._count(batch)
            if not isinstance(weights, Mapping) or not all(isinstance(n, str) for n in weights):
                raise TypeError(
                    "count must map each term's name to its weight in one batch, as in "
                    f"{{'token': mask.sum()}}, got {weights!r}."
                )
            for name, weight in weights.items():
                local[name] = local.get(name, 0) + as_weight(f"count(batch)[{name!r}]", weight)
        ranks = 1 if self._is_alone else world_size(self._group)
        self._names, self._counts = self._over_ranks(local, ranks)
        scales = scales_for(self._counts, ranks * divided_by)
        self._scales, self._sums = dict(zip(self._names, scales.unbind(), strict=True)), {}

    def _over_ranks(self, local: dict[str, Any], ranks: int) -> tuple[list[str], Tensor]:
        names = self._names
        if ranks == 1:
            names = list(dict.fromkeys([*(names or ()), *local]))
            return names, stack([local.get(name, 0.0) for name in names])
        if names is not None:
            new = [name for name in local if name not in names]
            own = stack([*(local.get(name, 0.0) for name in names), len(new)])
            totals = sum_over_ranks(own, self._group)
            if new and not is_free_to_read(totals):
                raise RuntimeError(
                    f"count named the term {new[0]!r} in no batch of the first window, and the "
                    "ranks cannot agree on it now without a wait. Return it always, with 0 "
                    "where it is absent."
                )
            if not (is_free_to_read(totals) and totals[-1]):
                return names, totals[:-1]
        everywhere = gather_objects(list(local), self._group)
        self._names = sorted({*(names or ()), *(name for own in everywhere for name in own)})
        return self._over_ranks(local, ranks)

    def scale(self, tallies: Mapping[str, Tally]) -> Tensor:
        """The value to backpropagate for one micro-batch."""
        check_terms(tallies)
        scaled = None
        for name, tally in tallies.items():
            scale, total = self._scales.get(name), tally.total
            if scale is not None:  # narrowed first, since the total's device may lack float64
                scale = scale.to(total.dtype)
                scale = scale if scale.is_cpu else scale.to(total.device)  # a CPU scalar will do
            part = total * (0 if scale is None else scale)
            scaled = part if scaled is None else scaled + part
        if scaled is None or not scaled.requires_grad:  # no term, which must still backpropagate
            return torch.zeros((), requires_grad=True) + (0 if scaled is None else scaled)
        return scaled

    def add(self, tallies: Mapping[str, Tally]) -> None:
        for name, tally in tallies.items():
            self._sums[name] = tally.detach() + self._sums.get(name, 0)

    def close(self) -> dict[str, Tally]:
        """Each term over the window and the ranks, in one collective. It checks the counts."""
        names, none = self._names or [], Tally(0, 0)
        own = [self._sums.get(name, none) for name in names]
        parts = stack([part for tally in own for part in (tally.total, tally.weight)] or [0, 0])
        if not self._is_alone:
            parts = sum_over_ranks(parts, self._group)
        totals, weights = parts.view(-1, 2)[: len(names)].unbind(1)
        uncounted = {name: t.weight for name, t in self._sums.items() if name not in names}
        counts = self._counts.tolist() if self._counts.is_cpu else self._counts.unbind()
        numbers = stack([*counts, *[0.0] * len(uncounted), *weights, *uncounted.values()])
        self._check_soon([*names, *uncounted], numbers)
        return {
            name: Tally._from_parts(total, weight, tally._dtype)
            for name, tally, total, weight in zip(names, own, totals, weights, strict=True)
        }

    def _check_soon(self, names: list[str], numbers: Tensor) -> None:
        check_late_windows()
        if is_free_to_read(numbers):
            self.check(names, numbers.tolist(), "this window")
        else:  # read when the next window closes, by when it has long arrived
            on_host = numbers.to("cpu", non_blocking=True)
            module = torch.get_device_module(numbers.device)
            arrival = module.Event()
            arrival.record(module.current_stream(numbers.device))
            _late_windows.append((self, names, on_host, arrival))

    def check(self, names: list[str], numbers: list[float], when: str) -> None:
        counts, weights = numbers[: len(names)], numbers[len(names) :]
        for name, count, weight in zip(names, counts, weights, strict=True):
            are_whole = count.is_integer() and weight.is_integer() and weight < 2**17
            if not abs(count - weight) <= (0 if are_whole else _COUNT_ROUNDING * weight):
                raise RuntimeError(
                    f"The term {name!r} was counted as {count:.10g} in {when}, but its tallies "
                    f"weigh {weight:.10g}, so its gradient is off by that ratio. count must give "
                    "the tally's weight: included entries, or their weights, for "
                    'average="token", and sequences otherwise. Every batch must be scaled.'
                )
        if not any(counts) and not self._has_warned:
            self._has_warned = True
            warnings.warn(EMPTY_WINDOW, stacklevel=2)


def check_late_windows() -> None:
    while _late_windows:
        counts, names, numbers, arrival = _late_windows.pop()
        arrival.synchronize()
        counts.check(names, numbers.tolist(), "the last window")


def check_terms(tallies: Mapping[str, Tally]) -> None:
    if not isinstance(tallies, Mapping):
        raise TypeError(
            f"With count, scale takes a Tally for each term that count names, got "
            f"{type(tallies).__name__}. Pass scale({{name: tally}})."
        )
    for tally in tallies.values():
        check_tally(tally)
