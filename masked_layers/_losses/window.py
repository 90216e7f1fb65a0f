"""The bookkeeping of one accumulation window, shared by plain loops and Lightning."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from .._core.collectives import ProcessGroup, world_size
from .._core.dtypes import widest_float
from .tally import Tally


class Window:
    """Backpropagate totals over a provisional divisor, then correct it to the true weight.

    The divisor only keeps float16 gradients near their usual size. It is the same on all ranks,
    fixed within a window, and a power of two, so that its value changes no rounding.
    """

    def __init__(self, process_group: ProcessGroup = None, is_alone: bool = False) -> None:
        self.process_group = process_group
        self.is_alone = is_alone  # other processes may exist, but share no gradients
        self.divisor: Tensor | None = None
        self.tally: Tally | None = None
        self._ever_empty: tuple[Tensor, Tensor] | None = None
        self._has_warned = False

    def scale(self, tally: Tally) -> Tensor:
        """The value to backpropagate for one micro-batch."""
        if not isinstance(tally, Tally):
            raise TypeError(
                f"scale takes a Tally, got {type(tally).__name__}. "
                'Ask the loss for reduction="tally", or use Tally.of(loss, mask).'
            )
        if tally.total.ndim:
            raise ValueError(f"scale takes a scalar Tally, got shape {list(tally.total.shape)}.")
        if tally.weight.requires_grad:
            raise ValueError(
                "The tally's weight requires grad, and rescaling gradients afterwards cannot "
                "account for that. Detach the weights."
            )
        divisor = self._agree_on_divisor(tally.weight)
        return tally.total / divisor.to(tally.total)

    def add(self, tally: Tally) -> None:
        """Count a micro-batch that is backpropagated."""
        self.tally = tally.detach() if self.tally is None else self.tally + tally.detach()

    def finish(self, parameters: Iterable[Tensor], device: torch.device, extra: int = 1) -> Tally:
        """Correct the gradients, times `extra`, and return the window's global tally."""
        local = self.tally or Tally(torch.zeros((), device=device), 0)
        divisor = self._agree_on_divisor(local.weight)
        tally, ranks = self._over_ranks(local)
        is_empty = tally.weight == 0
        # With nothing backpropagated here or anywhere, the gradients are not this window's.
        if_empty = float(self.tally is None)
        factor = torch.where(is_empty, if_empty, extra * ranks * divisor / tally.weight)
        with torch.no_grad():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor.to(parameter.grad.device))
        # It falls by half at most, so one short window cannot make the next overflow.
        is_usable = tally.weight.isfinite() & ~is_empty
        wanted = _power_of_two(tally.weight / (extra * ranks)).maximum(divisor / 2)
        self.divisor, self.tally = torch.where(is_usable, wanted, divisor), None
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
        # An accelerator's answer arrives without a wait, and is seen in a later window.
        if on_host.copy_(self._ever_empty[0], non_blocking=True):
            self._has_warned = True
            warnings.warn(
                "A whole accumulation window was empty on every rank, so its gradients are zero. "
                "Check the mask and the labels. This warning is given once.",
                stacklevel=4,
            )


def _power_of_two(value: Tensor) -> Tensor:
    return value.log2().round().exp2()
