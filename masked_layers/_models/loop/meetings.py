"""One sample's run, and where it meets the others: at batch norms and sharded layers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core import hooks, runtime
from ..._core.hooks import Hook, Passage
from ..._functional.normalization import batch_norm_of, normalise_batch
from ..calls.alone import is_alone
from ..trust import norms, ranks
from ..trust.module_calls import call_module
from .refusal import LoopError
from .sites import Site, current_site
from .tape import Tape
from .turns import Meet, Request

COLLECTIVES = "it talks to other ranks, which would not make that call once for each sample"


def _rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def _apart(y: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    parts = y.split([x.numel() // x.shape[1] for x in likes])
    return [
        rows.view(x.movedim(1, -1).shape)
        .movedim(-1, 1)
        .clone(memory_format=torch.contiguous_format)
        for rows, x in zip(parts, likes, strict=True)
    ]


def _hold_torchs_norm(parts: Sequence[norms.Norm]) -> list[Tensor]:
    """Each sample may have a weight and a bias of its own."""
    first, inputs = parts[0], [part.input for part in parts]
    rows = torch.cat(list(map(_rows, inputs)))
    if all(part.weight is first.weight and part.bias is first.bias for part in parts):
        return _apart(norms.batch_norm(*first._replace(input=rows)), inputs)
    ys = _apart(norms.batch_norm(*first._replace(input=rows, weight=None, bias=None)), inputs)
    for number, (y, part) in enumerate(zip(ys, parts, strict=True)):
        weight, bias = (p if p is None else p.view(-1, *[1] * (y.ndim - 2)) for p in part[3:5])
        y = y if weight is None else y * weight
        ys[number] = (y if bias is None else y + bias).to(part.input.dtype)
    return ys


def _hold_our_norm(parts: Sequence[Any]) -> list[Tensor]:
    (layer, _, _, is_synced), inputs = parts[0], [part[1] for part in parts]
    masks = [_rows(mask.expand(x.shape)) for _, x, mask, _ in parts]
    rows = torch.cat(list(map(_rows, inputs)))
    return _apart(normalise_batch(layer, rows, torch.cat(masks), is_synced), inputs)


def _hold_fetching(hook: Hook, passages: Sequence[Passage]) -> list[Passage]:
    """The hook runs once, on the values of all samples, as it does on a rank that has a graph."""
    if hook.is_before:
        args, _, _ = hook.run(Passage(tuple([own[:2] for own in passages]), {}), [])
        return [Passage(*own) for own in args]
    results = hook.run(Passage((), {}, tuple([own.result for own in passages])), []).result
    return [own._replace(result=y) for own, y in zip(passages, results, strict=True)]


class Taping(TorchFunctionMode):
    """Puts each torch call on a tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which traces through a mode
            return func(*args, **kwargs or {})
        site, kwargs = current_site(), kwargs or {}
        if func not in norms.BATCH_NORMS:
            return self.call(site, func, args, kwargs)
        takes_statistics = norms.takes_statistics(func, args, kwargs) and not is_alone()
        self.tape.sites.add((site, takes_statistics))
        return self.normalise(site, func, args, kwargs, takes_statistics)

    def call(self, site: Site, func: Any, args: Any, kwargs: Any) -> Any:
        return self.tape.call(site, func, args, kwargs)

    def normalise(
        self, site: Site, func: Any, args: Any, kwargs: Any, takes_statistics: bool
    ) -> Any:
        return norms.SOUND.get(func, func)(*args, **kwargs)


class _Meeting(Taping):
    def __init__(
        self, tape: Tape, meet: Meet, own_norms: Collection[Site], has_company: bool
    ) -> None:
        super().__init__(tape)
        self._meet, self._own_norms, self._has_company = meet, own_norms, has_company

    def call(self, site: Site, func: Any, args: Any, kwargs: Any) -> Any:
        if self._has_company and ranks.is_collective(func) and not is_alone():
            raise LoopError(f"{COLLECTIVES}, at {site}")
        return super().call(site, func, args, kwargs)

    def normalise(
        self, site: Site, func: Any, args: Any, kwargs: Any, takes_statistics: bool
    ) -> Any:
        if not takes_statistics or site in self._own_norms:
            return super().normalise(site, func, args, kwargs, takes_statistics)
        if func is batch_norm_of:
            return self._meet(Request((site, id(args[0])), _hold_our_norm, args))
        norm = norms.NORMS[func](*args, **kwargs)
        key = site, id(norm.running_mean), norm.input.shape[1]
        return self._meet(Request(key, _hold_torchs_norm, norm))


@contextmanager
def meeting(
    tape: Tape, meet: Meet, own_norms: Collection[Site], has_company: bool, is_threaded: bool
) -> Iterator[None]:
    """One sample runs within this. `own_norms` are those that see no other sample anyway."""
    pending: list[Any] = []

    def run_hook(hook: Hook, passage: Passage) -> Passage:
        if hook.purpose is not hooks.Purpose.WEIGHTS:
            return hook.run(passage, pending)
        return meet(
            Request((id(hook.module), hook.is_before), partial(_hold_fetching, hook), passage)
        )

    def on_module(stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, nn.SyncBatchNorm) or hooks.fetches_weights(module):
            return call_module(module, args, kwargs, run_hook)
        return stock(module, *args, **kwargs)

    with ExitStack() as undo:
        if is_threaded:  # in backward, a checkpointed function would run again with nobody to meet
            undo.enter_context(runtime.checkpoints_by(lambda _: nullcontext()))
            undo.enter_context(hooks.module_calls_by(on_module))
        undo.enter_context(_Meeting(tape, meet, own_norms, has_company))
        yield
