"""What stands in for the `forward` of a masked model's modules."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._core import runtime
from .caches import Caches
from .calls.alone import running_alone
from .calls.containers import opened
from .calls.conventions import MASK, OF_PACKED_ROWS, POSITIONS
from .calls.declaration import Declaration, MaskMeans
from .calls.packed_rows import mask_for_documents
from .calls.prompts import is_generative
from .calls.reading import Reader
from .calls.trees import tensors_in
from .entry import Compilable, Entry
from .generating import MaskedGenerate
from .settings import Settings, is_passed
from .trust.rehearsal import is_rehearsing

# The settings of the models that the running code is inside of. The loop's threads inherit them.
_entered: ContextVar[tuple[Settings, ...]] = ContextVar("entered", default=())


def _call_stock(module: nn.Module, inner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """After a graph break, the compiler would look a bound `forward` up again, and find ours."""
    if inner is not None:
        return inner(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


class AloneForward:
    """For a submodule that runs alone. Pickles name this class."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.inner = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _call_stock(self.module, self.inner, args, kwargs)
        with running_alone():
            return _call_stock(self.module, self.inner, args, kwargs)


class MaskedForward:
    """For a way into the model. Pickles name this class."""

    # For a pickle that was made before there were options.
    mask_means: MaskMeans = "included"
    is_alone = False
    is_inner = False  # whether it is a submodule of the one that mask_model was given
    has_had_a_mask = False
    covered: Declaration | None = None
    name = "mask"  # the first mask's

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None) -> None:
        self.model, self.inner, self.settings = model, inner, Settings()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_entry"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"settings": Settings()} | state)
        self.cover_generate()  # a pickle may be older than that

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.covered or [self.name])

    @property
    def reader(self) -> Reader:
        return self._entry.reader

    @property
    def caches(self) -> Caches:
        return self._entry.caches

    def cover_generate(self) -> None:
        own = vars(self.model).get("generate")
        is_meant = (
            is_generative(self.model) and MASK in self.names and self.mask_means == "included"
        )
        if is_meant and not isinstance(own, MaskedGenerate):
            vars(self.model)["generate"] = MaskedGenerate(self, own)

    def stock(self) -> Callable[..., Any]:
        return self.inner or type(self.model).forward.__get__(self.model)

    @property
    def __code__(self) -> Any:
        """torch.export reads it, also for a model that is given no mask."""
        return type(self.model).forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to choose the columns that they pass."""
        signature, keyword = inspect.signature(self.stock()), inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(n, keyword, default=None) for n in self._entry.reader.arguments.added
        ]
        parameters = sorted([*signature.parameters.values(), *added], key=lambda p: p.kind)
        return signature.replace(parameters=parameters)

    @functools.cached_property
    def _entry(self) -> Entry:
        alone = [
            m for m in self.model.modules() if isinstance(vars(m).get("forward"), AloneForward)
        ]
        if self.is_alone:
            alone.append(self.model)
        masks = self.covered or self.name
        return Entry(self.model, self.stock(), masks, self.mask_means, self.settings, alone)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            may_have_a_mask = len(args) > 1 or any(n in kwargs or "." in n for n in self.names)
            may_have_a_mask |= MASK in self.names and any(
                n in kwargs for n in (POSITIONS, *OF_PACKED_ROWS)
            )
            if self.is_inner or not may_have_a_mask:
                return _call_stock(self.model, self.inner, args, kwargs)
            if is_passed(self.model):
                return self._as_it_is(args, kwargs)
            if torch.compiler.is_dynamo_compiling():
                result = self._call_with_mask(args, kwargs, is_compiled=True)
                return result.run() if isinstance(result, Compilable) else result
        return self._call_with_mask(args, kwargs)

    @runtime.uncompiled
    def _call_with_mask(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool = False
    ) -> Any:
        entry, settings, arguments = self._entry, self.settings, self._entry.reader.arguments
        if self.is_inner and any(own is settings for own in _entered.get()):
            return _call_stock(self.model, self.inner, args, kwargs)
        if is_passed(self.model):
            return self._as_it_is(args, kwargs)
        given = arguments.bind(args, kwargs)
        positional = sum(name not in arguments.added for name in list(given)[: len(args)])
        may_be_packed = entry.reader.knows_packed_rows and given.get(MASK) is None
        may_be_packed = may_be_packed and runtime.is_eager() and not is_rehearsing()
        if may_be_packed and (mask := mask_for_documents(given, MASK)) is not None:
            given[MASK] = mask
        values = opened(given, self.names)
        found = [values[name] for name in self.names if values.get(name) is not None]
        if self.is_inner and not (found and self._is_a_padding_mask(found[0], given)):
            return _call_stock(self.model, self.inner, args, kwargs)
        is_given = bool(found) or any(name in given for name in arguments.added)
        self.has_had_a_mask |= is_given
        settings.has_seen_a_mask |= is_given
        # Without the mask, it leaves the work to a submodule that is given one.
        is_in_charge = self.has_had_a_mask or self.name in arguments.named
        token = _entered.set((*_entered.get(), settings) if is_in_charge else _entered.get())
        try:
            # Within another masked model's rehearsal, a sample mostly comes without its padding.
            if not found or (is_rehearsing() and all(map(entry.reader.includes_all, found))):
                run = functools.partial(entry.without_masking, given, positional)
                result = Compilable(run) if is_compiled else run()
            else:
                check_eager(self.model, found[0])
                with settings.ledger.call():
                    result = entry.run(given, positional, is_compiled)
                if is_compiled and not isinstance(result, Compilable):
                    self._tell_uncompiled()
        finally:
            _entered.reset(token)
        if not (settings.has_seen_a_mask or is_rehearsing()):
            self._tell_unmasked(given)
        return result

    def _as_it_is(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {name: x for name, x in kwargs.items() if name not in self.reader.left_out}
        if torch.compiler.is_dynamo_compiling():  # under which no submodule is a way in
            return _call_stock(self.model, self.inner, args, kwargs)
        token = _entered.set((*_entered.get(), self.settings))
        try:
            return _call_stock(self.model, self.inner, args, kwargs)
        finally:
            _entered.reset(token)

    def _is_a_padding_mask(self, mask: Any, given: Mapping[str, Any]) -> bool:
        """A submodule may take another kind of mask by the same name, such as `[N, 1, L, L]`."""
        if self.mask_means in ("lengths", "fractions") or not isinstance(mask, Tensor):
            return True
        inputs = [x for own in given.values() for x in tensors_in(own) if x is not mask]
        is_covered = self.covered is None or any(
            name.partition(".")[0] in given for own in self.covered.values() for name in own
        )
        return mask.ndim == 2 and is_covered and any(len(mask) in x.shape[:2] for x in inputs)

    def _tell_uncompiled(self) -> None:
        self.settings.tell(
            "compiled",
            f"torch.compile leaves {type(self.model).__name__} in eager mode, since this batch is "
            "not in one graph that a compiler takes. explain_masking gives the route.",
        )

    def _tell_unmasked(self, given: dict[str, Any]) -> None:
        first = next((x for x in tensors_in(given) if x.ndim > 1), None)
        if first is not None and runtime.is_eager() and len(first) > 1:
            self.settings.tell(
                "unmasked",
                f"mask_model has no effect on {type(self.model).__name__} so far: it gets a batch "
                f"with the arguments {list(given)}, but has never been given {self.name}. Check "
                "that name, and that your tokenizer or processor returns the mask.",
            )


def is_masked(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), MaskedForward)


def check_eager(model: nn.Module, mask: Any) -> None:
    if not runtime.is_eager() or (isinstance(mask, Tensor) and mask.is_meta):
        raise RuntimeError(
            f"The mask of {type(model).__name__} is read in eager mode only, and not under "
            "export, tracing or torch.func. For those, use masked_vmap(model, masks).capture(...)."
        )
