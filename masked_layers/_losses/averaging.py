"""Gradients that do not depend on how the batch is cut, in a plain training loop."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._core.collectives import ProcessGroup, sum_over_ranks, world_size
from .._core.dtypes import widest_float
from .tally import Tally
from .window import Window


class GradientAverager:
    """Make the gradient over micro-batches and ranks that of the uncut batch.

    Call `scale(tally).backward()` for each micro-batch, then `finish()` before clipping and the
    optimizer step. Every rank calls both, even with nothing included. It needs no look-ahead, and
    one collective of two numbers for each step (and one more at the very start).

    It is exact for one denominator. For several, use `window_scales`.

    Args:
        parameters: Every parameter that the loss trains. With FSDP, take them after sharding.
        process_group: The ranks that DDP or FSDP averages gradients over. None means all.

    Example:
        >>> w = torch.ones((), requires_grad=True)
        >>> averager = GradientAverager([w])
        >>> for x in torch.tensor([8.0]), torch.tensor([2.0, 2.0, 2.0]):
        ...     averager.scale(Tally.of(w * x, x > 0)).backward()
        >>> averager.finish().mean(), w.grad
        (tensor(3.5000), tensor(3.5000))
    """

    def __init__(self, parameters: Iterable[Tensor], process_group: ProcessGroup = None) -> None:
        if isinstance(parameters, torch.nn.Module):
            raise TypeError("parameters must be tensors, got a module. Pass model.parameters().")
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for parameter in listed:
            if not isinstance(parameter, Tensor):
                raise TypeError(
                    f"parameters must be tensors, got {type(parameter).__name__}. "
                    "Pass model.parameters()."
                )
        if not listed:
            raise ValueError(
                "parameters must not be empty. A generator is used up once the optimizer has "
                "read it, so call model.parameters() again."
            )
        # A parameter listed twice must still be rescaled once.
        self._parameters = list(dict.fromkeys(listed))
        self._window = Window(process_group)

    def scale(self, tally: Tally) -> Tensor:
        """Count one micro-batch, and return what to backpropagate. It is not the loss to log."""
        scaled = self._window.scale(tally)
        self._window.add(tally)
        return scaled

    def finish(self) -> Tally:
        """Rescale the gradients, and return the window's detached tally over all ranks."""
        return self._window.finish(self._parameters, self._parameters[0].device)

    def state_dict(self) -> dict[str, float | None]:
        """The provisional divisor. Only a float16 run needs it to resume bit for bit."""
        return self._window.state_dict()

    def load_state_dict(self, state_dict: dict[str, float | None]) -> None:
        """Restore `state_dict()` on every rank. Any open window is dropped."""
        self._window.load_state_dict(state_dict)


def window_scales(
    weights: Mapping[str, Tensor | float], process_group: ProcessGroup = None
) -> dict[str, Tensor]:
    """The factor for each loss term's total, for terms with their own denominators.

    Count first, then backpropagate `Σ scales[name] * tally.total` for each micro-batch. Once DDP
    or FSDP has averaged over ranks, the gradient is that of the uncut batch. This is one
    collective, and every rank must call it with the same names.

    Args:
        weights: For each term, its weight over all of this rank's micro-batches in the window.
            For a regulariser added to every micro-batch, that is their number. With NCCL at least
            one must be a tensor on the GPU.
        process_group: The ranks that gradients are averaged over. None means all.

    Returns:
        `ranks / weight over all ranks` for each name, or 0 where that weight is 0.

    Example:
        >>> scales = window_scales({"residue": torch.tensor(4), "pair": 0, "penalty": 2})
        >>> {name: scale.item() for name, scale in scales.items()}
        {'residue': 0.25, 'pair': 0.0, 'penalty': 0.5}
    """
    if not isinstance(weights, Mapping) or not weights:
        raise TypeError(f"weights must map each term's name to its weight, got {weights!r}.")
    tensors = [weight for weight in weights.values() if isinstance(weight, Tensor)]
    device = tensors[0].device if tensors else torch.get_default_device()
    names = sorted(weights)  # the same order on every rank
    local = torch.stack([_as_weight(name, weights[name], device) for name in names])
    totals = sum_over_ranks(local, process_group)
    scales = torch.where(totals == 0, 0, world_size(process_group) / totals)
    return {name: scales[names.index(name)] for name in weights}


def _as_weight(name: str, weight: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(weight, (int, float)):
        return torch.full((), weight, dtype=widest_float(device), device=device)
    if not isinstance(weight, Tensor) or weight.ndim or weight.requires_grad:
        got = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(
            f"weights[{name!r}] must be a number or a detached scalar tensor, such as mask.sum(), "
            f"got {got}."
        )
    return weight.to(device, widest_float(device))
