"""Holding a route's results against the model's own, in a rehearsal.

The check may veto a route, and never vouches for one. So it is made as sharp as it can be: it runs
in float32, and tensors of zeros get other values, which opens the gates that they keep shut.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._core import runtime, tracing
from ..calls.declaration import call_with
from ..calls.samples import Samples
from ..calls.trees import tensors_in
from .closeness import are_close, gradients_differ
from .places import Form, is_dense
from .reach import Reach
from .rehearsal import Rehearsal, rehearsal
from .widening import HALVES, Widening

Pair = tuple[Tensor, Tensor]  # what was found, and what was wanted
Named = Mapping[str, Sequence[Pair]]  # by what they are, such as "output 0"

MORE = 16  # positions of padding


class Check:
    """The runs for one batch, and their comparison."""

    def __init__(self, own: Rehearsal, samples: Samples, opens_gates: bool) -> None:
        self.rehearsal, self._samples = own, samples
        with tracing.unwatched():  # or the weights' precision would count as the check's
            self._sources = own.stand_ins.for_a_check(opens_gates)
        self._sources += [x for x in samples.tensors if x.requires_grad]
        held = [place.tensor for place in own.reach.places if isinstance(place, Form)]
        is_coarse = any(x.dtype in HALVES for x in (*held, *samples.tensors, *self._sources))
        if own.reach.takes_modes and (is_coarse or tracing.autocast_state(samples.device)):
            own.widening = Widening()
            with tracing.unwatched():
                own.widening.follow(samples.tensors)

    def by_the_model(self, model: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        """Returns the tensors of the model's result, or raises a `ModelError`."""
        result = self.rehearsal.run_model(call_with, model, arguments, self._samples.positional)
        return tensors_in(result)

    @tracing.unwatched()
    def _wide(self, x: Tensor) -> Tensor:
        return self.rehearsal.widening.wide(x) if self.rehearsal.widening else x

    def _slope(self, y: Tensor, number: int) -> Tensor:
        """Returns a direction that nothing in a model lines up with."""
        with tracing.unwatched():
            steps = torch.arange(y.numel(), device=y.device) % 9973 + 7 * number + 1
            slope = steps.float().sin().view(y.shape).to(y.dtype)
            if self.rehearsal.widening is not None:
                self.rehearsal.widening.follow([slope])
        return slope

    def _gradients(self, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Returns each source's, as its sums along two axes. So no two are ever whole at once."""
        found: dict[int, Tensor] = {}

        def keep(x: Any) -> None:
            with tracing.unwatched():
                if x.grad is None:  # as some operators give for an empty input
                    return
                grad = self._wide(x.grad if is_dense(x.grad) else x.grad.to_dense())
                grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
                if grad.ndim > 1 and grad.numel() > 2**14:
                    grad = torch.cat([grad.flatten(1).sum(1), grad.flatten(1).sum(0)])
                found[id(x)], x.grad = grad, None

        ends = {n: y for n, y in enumerate(outputs) if y.requires_grad and is_dense(y)}
        with tracing.unwatched():
            handles = [x.register_post_accumulate_grad_hook(keep) for x in self._sources]
        if ends:
            slopes = [self._slope(y, number) for number, y in ends.items()]
            torch.autograd.backward([*ends.values()], slopes, True, inputs=self._sources)
        for handle in handles:
            handle.remove()
        return [found.get(id(x)) for x in self._sources]

    def difference(self, compared: Named, has_grad: bool = True) -> str | None:
        """Returns what differs first: one of these, "a gradient", or nothing."""
        for name, pairs in compared.items():
            for found, wanted in pairs:
                if found.dtype != wanted.dtype:
                    return name
                if not are_close(self._wide(found), self._wide(wanted), self.rehearsal.precision):
                    return name
        pairs = [pair for own in compared.values() for pair in own]
        if not (has_grad and pairs and self._sources and torch.is_grad_enabled()):
            return None
        try:
            slopes = self._gradients([y for _, y in pairs])
        except RuntimeError as error:  # the model has no gradient
            if runtime.is_out_of_memory(error):
                raise
            return None
        own = self._gradients([y for y, _ in pairs])
        return "a gradient" if gradients_differ(own, slopes, self.rehearsal.precision) else None


def _plainly(inputs: Sequence[Any] | None) -> Any:
    """The reentrant form of checkpointing gives no gradient unless an input has one."""
    is_cut_off = inputs is not None and not any(getattr(x, "requires_grad", False) for x in inputs)
    return torch.no_grad() if is_cut_off else nullcontext()


@contextmanager
def checking(reach: Reach, samples: Samples, opens_gates: bool = True) -> Iterator[Check]:
    with rehearsal(reach) as own, runtime.checkpoints_by(_plainly):
        yield Check(own, samples, opens_gates)
