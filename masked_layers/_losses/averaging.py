"""Gradients that do not depend on how the batch is cut, in a plain training loop."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_positive
from .._core.collectives import ProcessGroup
from .._core.runtime import uncompiled
from .gradients import GradientWatch
from .graph import Route
from .guard import guarded
from .reported import reported
from .tally import Tally
from .window import Window, check_tally


class GradientAverager:
    """Make the gradient over micro-batches and ranks that of the uncut batch.

    Call `scale(tally).backward()` for each micro-batch, then `finish()` before clipping and the
    optimizer step. Every rank calls both, even with nothing included. It needs no look-ahead, and
    one collective of two numbers for each step (and one more at the very start).

    It is exact for one denominator. For several, use `counted_windows`.

    Args:
        parameters: Every parameter that the loss trains. With FSDP, take them after sharding.
        process_group: The ranks that DDP or FSDP averages gradients over. None means all.
        divided_by: What a framework divides each loss by before backward, such as Accelerate's
            `gradient_accumulation_steps`.

    Example:
        >>> w = torch.ones((), requires_grad=True)
        >>> averager = GradientAverager([w])
        >>> for x in torch.tensor([8.0]), torch.tensor([2.0, 2.0, 2.0]):
        ...     averager.scale(Tally.of(w * x, x > 0)).backward()
        >>> averager.finish().mean(), w.grad
        (tensor(3.5000), tensor(3.5000))
    """

    # Defaults on the class, for averagers that were pickled without them.
    _divided_by: float = 1
    _watch: GradientWatch | None = None  # from the window's first backward on
    _evaluated: Tally | None = None  # under no_grad, which counts only if nothing was trained

    def __init__(
        self,
        parameters: Iterable[Tensor],
        process_group: ProcessGroup = None,
        *,
        divided_by: float = 1,
    ) -> None:
        check_positive("divided_by", divided_by)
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
        self._window, self._divided_by = Window(process_group), divided_by
        self._hooks = _BackwardHooks(self)

    @uncompiled
    def scale(self, tally: Tally) -> Tensor:
        """Returns the micro-batch's own loss, whose backward adds its share of the gradient.

        Only constant factors may be applied to it.
        """
        self._forget_if_cleared()
        if not torch.is_grad_enabled():
            check_tally(tally)
            self._evaluated = tally.detach() + (self._evaluated or 0)
            return tally.mean()
        scaled = reported(self._window.scale(tally, self._parameters, self._divided_by), [tally])
        if self._watch is not None:
            self._watch.look()
        if scaled.grad_fn is None:
            self._window.add(tally)
        else:
            scaled.register_hook(partial(self._count, [tally.detach()]))
        return guarded(scaled, self._hooks)

    def finish(self) -> Tally:
        """Rescale the gradients, and return the window's detached tally over all ranks."""
        self._forget_if_cleared()
        if self._window.tally is None and self._evaluated is not None:
            self._window.add(self._evaluated)
        watch, self._watch, self._evaluated = self._watch, None, None
        is_lost = watch is not None and not watch.have_arrived()
        # The collective comes first, so that no other rank is left waiting.
        parameters = [] if is_lost else self._parameters
        tally = self._window.finish(parameters, self._parameters[0].device, self._divided_by)
        if is_lost:
            raise RuntimeError(
                "A loss was backpropagated, but none of this averager's parameters got a "
                "gradient, so nothing was rescaled. Build the averager after whatever replaces "
                "parameters, such as fully_shard or load_state_dict(assign=True)."
            )
        return tally

    def reset(self) -> None:
        """Forget the open window. Call it with `zero_grad` when you give one up."""
        self._window.tally = self._watch = self._evaluated = None

    def _count(self, uncounted: list[Tally], _: Tensor) -> None:
        self._forget_if_cleared()
        self._watch = self._watch or GradientWatch(self._parameters)
        if uncounted:  # once, also if the graph is kept and run again
            self._window.add(uncounted.pop())

    def _forget_if_cleared(self) -> None:
        if self._watch is not None and self._watch.were_cleared():
            self.reset()

    def state_dict(self) -> dict[str, float | None]:
        """The provisional divisor. Only a float16 run needs it to resume bit for bit."""
        return self._window.state_dict()

    def load_state_dict(self, state_dict: dict[str, float | None]) -> None:
        """Restore `state_dict()` on every rank. Any open window is dropped."""
        self._window.load_state_dict(state_dict)
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None, "_hooks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _hooks=_BackwardHooks(self))


class _BackwardHooks:
    """What an averager does around the backward pass of a loss that it has scaled."""

    def __init__(self, averager: GradientAverager) -> None:
        self._averager, self._has_warned = averager, False

    def before_backward(self, route: Route) -> None:
        averager = self._averager
        if route.other_leaves and not set(route.other_leaves).isdisjoint(averager._parameters):
            raise RuntimeError(
                "Another term was added to what scale returned, and finish() would rescale it by "
                "the wrong factor. Backpropagate a regulariser after finish(), or give each term "
                "its own denominator with counted_windows."
            )
        self._has_warned = self._has_warned or route.warn_if_divided(self, averager._divided_by)

    def after_backward(self, has_failed: bool) -> None:
        if self._averager._watch is not None:
            self._averager._watch.look(has_failed)
