"""The bookkeeping of one accumulation window, shared by plain loops and Lightning."""

import warnings
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from .._core.collectives import ProcessGroup, world_size
from .._core.dtypes import widest_float
from .._core.runtime import PLAIN_TYPES, is_free_to_read
from .tally import Tally

EMPTY_WINDOW = (
    "A whole accumulation window was empty on every rank, so its gradients are zero. "
    "Check the mask and the labels. This warning is given once."
)


def check_tally(tally: Tally) -> None:
    """Require a tally that a constant factor can turn into a part of a mean."""
    if not isinstance(tally, Tally):
        raise TypeError(
            f"scale takes a Tally, got {type(tally).__name__}. "
            'Ask the loss for reduction="tally", or use Tally.of(loss, mask).'
        )
    if tally.total.ndim:
        raise ValueError(f"scale takes a scalar Tally, got shape {list(tally.total.shape)}.")
    if tally.weight.requires_grad:
        raise ValueError(
            "The tally's weight requires grad, and rescaling gradients cannot account for that. "
            "Detach the weights."
        )


class Window:
    """Backpropagate totals over a provisional divisor, then correct it to the true weight.

    The divisor only keeps float16 gradients near their usual size. It is the same on all ranks,
    and a power of two, so that its value changes no rounding. It is the last window's weight, and
    in float16 it also grows with this one's.
    """

    _weight_so_far: Tensor | None = None  # the mean over ranks, where the divisor grows

    def __init__(self, process_group: ProcessGroup = None, is_alone: bool = False) -> None:
        self.process_group = process_group
        self.is_alone = is_alone  # other processes may exist, but share no gradients
        self.divisor: Tensor | None = None
        self.tally: Tally | None = None
        self._ever_empty: tuple[Tensor, Tensor] | None = None
        self._has_warned = False

    def scale(self, tally: Tally, parameters: Collection[Tensor], extra: float) -> Tensor:
        """The value to backpropagate for one micro-batch, which will be divided by `extra`."""
        check_tally(tally)
        divisor = self._agree_on_divisor(tally.weight)
        if not self._may_overflow(parameters, tally.total):
            return tally.total / divisor.to(tally.total)
        used = self._grow_divisor(divisor, tally.weight, parameters, extra)
        scaled = tally.total / used.to(tally.total)

        def catch_up(grad: Tensor) -> Tensor:  # if another batch is scaled before this backward
            return grad * (used / self.divisor).to(grad)  # type: ignore[operator]

        if scaled.requires_grad:
            scaled.register_hook(catch_up)
        return scaled

    def _may_overflow(self, parameters: Collection[Tensor], total: Tensor) -> bool:
        kind = total.device.type
        is_half = any(p.dtype == torch.float16 and p.requires_grad for p in parameters) or (
            kind != "meta"
            and torch.is_autocast_enabled(kind)
            and torch.get_autocast_dtype(kind) == torch.float16
            and (self.is_alone or world_size(self.process_group) == 1)
        )
        # FSDP may hold gradients where they cannot be rescaled.
        return is_half and all(
            type(p) in PLAIN_TYPES and not hasattr(p, "_fsdp_flattened") for p in parameters
        )

    def _grow_divisor(
        self, divisor: Tensor, weight: Tensor, parameters: Iterable[Tensor], extra: float
    ) -> Tensor:
        latest, ranks = self._over_ranks(Tally(0, weight))
        so_far = latest.weight.to(divisor) / ranks
        so_far = so_far if self._weight_so_far is None else so_far + self._weight_so_far
        wanted = _power_of_two(so_far / extra).nan_to_num(0, 0)
        self._weight_so_far, self.divisor = so_far, wanted.maximum(divisor)
        if self.tally is not None:
            _rescale(parameters, divisor / self.divisor)
        return self.divisor

    def add(self, tally: Tally) -> None:
        """Count a micro-batch that is backpropagated."""
        self.tally = tally.detach() if self.tally is None else self.tally + tally.detach()

    def finish(self, parameters: Iterable[Tensor], device: torch.device, extra: float) -> Tally:
        """Correct the gradients, times `extra`, and return the window's global tally."""
        local = self.tally or Tally(torch.zeros((), device=device), 0)
        divisor = self._agree_on_divisor(local.weight)
        tally, ranks = self._over_ranks(local)
        divisor = divisor.to(tally.weight)
        is_empty = tally.weight == 0
        # With nothing backpropagated here or anywhere, the gradients are not this window's.
        if_empty = float(self.tally is None)
        factor = torch.where(is_empty, if_empty, extra * ranks * divisor / tally.weight)
        _rescale(parameters, factor)
        # It falls by half at most, so one short window cannot make the next overflow.
        is_usable = tally.weight.isfinite() & ~is_empty
        wanted = _power_of_two(tally.weight / (extra * ranks)).maximum(divisor / 2)
        self.divisor, self.tally = torch.where(is_usable, wanted, divisor), None
        self._weight_so_far = None
        self._warn_once_if(is_empty)
        return tally

    def state_dict(self) -> dict[str, float | None]:
        """What outlasts a window. Gradients are not checkpointed, so an open window is not."""
        return {"divisor": None if self.divisor is None else self.divisor.item()}

    def load_state_dict(self, state: dict[str, float | None]) -> None:
        """Restore `state_dict`, and drop any open window."""
        divisor = state["divisor"]
        self.divisor, self.tally = None if divisor is None else torch.tensor(divisor), None

    def _over_ranks(self, tally: Tally) -> tuple[Tally, int]:
        if self.is_alone:
            return tally, 1
        return tally.all_reduce(self.process_group), world_size(self.process_group)

    def _agree_on_divisor(self, weight: Tensor) -> Tensor:
        if self.divisor is None:
            first, ranks = self._over_ranks(Tally(0, weight))
            mean = first.weight / ranks
            self.divisor = torch.where(mean.isfinite() & (mean > 0), _power_of_two(mean), 1)
        self.divisor = self.divisor.to(weight.device, widest_float(weight.device))
        return self.divisor

    def _warn_once_if(self, is_empty: Tensor) -> None:
        if self._has_warned:
            return
        if self._ever_empty is None:
            on_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=is_empty.is_cuda)
            self._ever_empty = (is_empty, on_host)
        on_device, on_host = self._ever_empty
        self._ever_empty = (on_device.to(is_empty.device) | is_empty, on_host)
        # CUDA's answer arrives without a wait, and is seen in a later window.
        if on_host.copy_(self._ever_empty[0], non_blocking=is_empty.is_cuda):
            self._has_warned = True
            warnings.warn(EMPTY_WINDOW, stacklevel=4)


@torch.no_grad()
def _rescale(parameters: Iterable[Tensor], factor: Tensor) -> None:
    if not (is_free_to_read(factor) and factor == 1):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(_beside(factor, parameter.grad))


def _beside(factor: Tensor, grad: Tensor) -> Tensor:
    """Narrowed before it moves, if the gradient's device lacks float64."""
    return factor.to(widest_float(grad.device)).to(grad.device)


def _power_of_two(value: Tensor) -> Tensor:
    return value.log2().round().exp2()
