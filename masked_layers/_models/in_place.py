"""Masking a model that the user did not write."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from .._core import runtime
from .._core.checks import check_choice, check_flag
from .eager.apart import Apart, module_apart
from .eager.inputs import Masks
from .eager.layout import UnsureError
from .eager.passes import Pass
from .eager.tracker import current, watched_by
from .shared.declaration import Arguments, Declaration, MaskMeans, parse
from .shared.declaration import Masks as Declared
from .shared.settings import IfUnsure, Settings

Model = TypeVar("Model", bound=nn.Module)
Alone = Literal[True, False] | str | type[nn.Module] | Iterable[str | type[nn.Module]]


def mask_model(
    model: Model,
    mask: str | Declared = "mask",
    *,
    mask_means: MaskMeans = "included",
    alone: Alone = (),
    if_unsure: IfUnsure = "warn",
    skip_padding: bool = False,
) -> Model:
    """Make a model give each sample of a padded batch what it would give it alone, in place.

    It follows the samples through every torch call of the forward pass, and masks those that would
    read the padding. Where it cannot vouch for a call, it says so. Parameters, state dict and class
    stay as they are, and without a mask the model runs as before.

    Args:
        model: Any module. It runs in eager mode when it is given a mask, which an accelerator
            waits for once.
        mask: For each mask's argument name, the inputs that it covers and their padded axes, as in
            `{"mask": {"x": 1}}`. With one name only, the padded axes are those of the mask's
            lengths. A mask that `forward` does not take is added as a keyword.
        mask_means: How the masks read: "included" (true includes), "padding" (true excludes, as in
            torch's `key_padding_mask`), "lengths" (integers `[N]`), or "fractions" (`[N]`, as
            shares of the padded width).
        alone: Submodules to run on each sample with its padding cut off, by name or class. True is
            the whole model. A loss that they return is the mean of the samples' own, and a batch
            norm within them takes each sample as a batch of its own.
        if_unsure: "warn" once for each place, "raise" a `RuntimeError`, or "ignore".
        skip_padding: Whether linear layers, attention and convolutions leave the padding out where
            that saves time. Outputs at padded positions are then unspecified, but finite.

    Returns:
        The same model.

    Example:
        >>> from torch import nn
        >>> model = mask_model(nn.Sequential(nn.Conv1d(1, 1, 3), nn.GroupNorm(1, 1)))
        >>> x = torch.randn(2, 1, 9)
        >>> batched = model(x, mask=lengths_to_mask([9, 6]))
        >>> torch.allclose(batched[1:, :, :4], model(x[1:, :, :6]), atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if not (isinstance(mask, Mapping) or (isinstance(mask, str) and mask.isidentifier())):
        raise TypeError(
            f"mask must be the name of an argument, or a declaration, got {type(mask).__name__} "
            f"{mask!r:.40}. The mask itself goes to the model's call."
        )
    check_choice("mask_means", mask_means, get_args(MaskMeans))
    check_choice("if_unsure", if_unsure, get_args(IfUnsure))
    check_flag("skip_padding", skip_padding)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(
        model, "_orig_mod"
    ):
        raise TypeError(f"Call mask_model before wrapping the model in {type(model).__name__}.")
    chosen = _choose(model, alone)
    inside = {part for module in chosen for part in module.modules()}
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and (module is model or module not in inside):
            raise TypeError(
                f"mask_model cannot see into the TorchScript module {name or 'that was given'}. "
                "Use the Python module that it was made of, or name its parent in alone=."
            )
    own = vars(model).get("forward")
    forward = MaskedForward(model, own.inner if isinstance(own, MaskedForward) else own)
    forward.covered = None if isinstance(mask, str) else parse(mask, mask_means, forward.stock())
    forward.name = mask if isinstance(mask, str) else next(iter(mask))
    if isinstance(own, MaskedForward) and (dropped := {*own.names} - {*forward.names}):
        warnings.warn(
            f"This call of mask_model replaces an earlier one, so {sorted(dropped)} no longer "
            'masks anything. For several masks, declare them in one call: {"mask": {"x": 1}, ...}.',
            stacklevel=2,
        )
    for module in model.modules():
        if isinstance(own := vars(module).get("forward"), AloneForward):
            own.remove()
        if module in chosen and module is not model:
            module.forward = AloneForward(module)
    forward.mask_means, forward.is_alone = mask_means, model in chosen
    forward.settings = Settings(if_unsure, skip_padding)
    model.forward = forward
    return model


def _choose(model: nn.Module, alone: Alone) -> list[nn.Module]:
    if isinstance(alone, bool):
        return [model] * alone
    modules, chosen = dict(model.named_modules(remove_duplicate=False)), []
    for wanted in [alone] if isinstance(alone, (str, type)) else alone:
        if not isinstance(wanted, (str, type)):
            raise TypeError(f"alone must be True, or hold names or classes, got {wanted!r:.60}.")
        if isinstance(wanted, str):
            found = [modules[wanted]] if wanted in modules else []
        else:
            found = [module for module in modules.values() if isinstance(module, wanted)]
        if not found:
            raise ValueError(
                f"alone must name submodules as named_modules() does, or their classes, but the "
                f"model has no {wanted!r}. Its first are {list(modules)[1:7]}."
            )
        if any(isinstance(module, (nn.ModuleList, nn.ModuleDict)) for module in found):
            raise ValueError(f"{wanted!r} in alone is never called. Name its parent or its items.")
        chosen += found
    return chosen


class AloneForward:
    """Stands in for the `forward` of a submodule that runs alone. Pickles name this class."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.inner = module, vars(module).get("forward")

    def remove(self) -> None:
        del self.module.forward
        if self.inner is not None:
            self.module.forward = self.inner

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (tracker := current()) is None:
            return self.__wrapped__(*args, **kwargs)
        with watched_by(None):
            tracker.deferred.stop()
            try:
                apart = Apart(tracker, (args, kwargs))
                if apart.rows and apart.lengths:
                    tracker.has_mended = True
                    return module_apart(
                        self.module,
                        lambda own, *_: self.__wrapped__(*own[0], **own[1]),
                        apart,
                        True,
                    )
            except UnsureError:  # the call that lost the layout has said so
                pass
        return self.__wrapped__(*args, **kwargs)


class MaskedForward:
    """Stands in for a model's `forward`. Pickles name this class."""

    # For a pickle that was made before there were options.
    mask_means: MaskMeans = "included"
    is_alone = False
    covered: Declaration | None = None
    name = "mask"  # the first mask's

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None) -> None:
        self.model, self.inner, self.settings = model, inner, Settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"settings": Settings()} | state)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.covered or [self.name])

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
        added = [inspect.Parameter(name, keyword, default=None) for name in self._arguments.added]
        parameters = sorted([*signature.parameters.values(), *added], key=lambda p: p.kind)
        return signature.replace(parameters=parameters)

    @functools.cached_property
    def _arguments(self) -> Arguments:
        return Arguments(self.stock(), self.names)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arguments"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            and len(args) < 2
            and not any(n in kwargs for n in self.names)
        ):
            return self.stock()(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            _tell_uncompiled(self)
        return self._call_with_mask(args, kwargs)

    @runtime.uncompiled
    def _call_with_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, arguments, outer = self.stock(), self._arguments, current()
        given = arguments.bind(args, kwargs)
        # Under one name, a forward with **kwargs has always been given its mask.
        is_passed_on = arguments.has_keywords and self.covered is None
        left_out = [] if is_passed_on else arguments.added
        positional = [name for name in list(given)[: len(args)] if name not in arguments.added]

        def run(values: dict[str, Any]) -> Any:
            named = {n: values[n] for n in given if n not in positional and n not in left_out}
            return forward(*[values[name] for name in positional], **named)

        found = [given[name] for name in self.names if given.get(name) is not None]
        if found or any(name in given for name in arguments.added):
            self.settings.has_seen_a_mask = True
        elif not self.settings.has_seen_a_mask and outer is None:
            self._tell_unmasked(given)
        if not found or (outer is not None and outer.layout(found[0]).is_mask):
            return run(given)
        check_eager(self.model, found[0])
        masks = Masks(self.names, self.mask_means, self.covered, tuple(arguments.named))
        ordered = {name: given[name] for name in arguments.positional if name in given} | given
        with watched_by(None):
            if outer is not None:
                outer.deferred.stop()
            return Pass(self.model, run, ordered, masks, self.settings).result(self.is_alone)

    def _tell_unmasked(self, given: dict[str, Any]) -> None:
        first = next((x for x in given.values() if isinstance(x, Tensor) and x.ndim > 1), None)
        if first is not None and runtime.is_eager() and len(first) > 1:
            self.settings.tell(
                "unmasked",
                f"mask_model has no effect on {type(self.model).__name__} so far: it gets a batch "
                f"with the arguments {list(given)}, but has never been given {self.name}. Check "
                "that name, and that your tokenizer or processor returns the mask.",
            )


@runtime.uncompiled
def _tell_uncompiled(forward: MaskedForward) -> None:
    """To compile a model on padded batches, use masked_vmap."""
    forward.settings.tell(
        "compiled",
        f"torch.compile leaves {type(forward.model).__name__} in eager mode while mask_model "
        "follows its mask. To compile a model on padded batches, use masked_vmap.",
    )


def check_eager(model: nn.Module, mask: Any) -> None:
    if not runtime.is_eager() or (isinstance(mask, Tensor) and mask.is_meta):
        raise RuntimeError(
            f"The mask inside {type(model).__name__} is followed in eager mode only, and not under "
            "export, tracing or torch.func. For those, use masked_vmap(model, masks).capture(...)."
        )
