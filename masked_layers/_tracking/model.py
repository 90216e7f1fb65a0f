"""Masking a model that the user did not write."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from .._core import runtime
from .._core.checks import check_choice, check_flag
from .apart import Apart, module_apart
from .inputs import MaskMeans, Padding
from .layout import UnsureError
from .passes import Pass
from .tracker import IfUnsure, Settings, current, watched_by

Model = TypeVar("Model", bound=nn.Module)
Alone = Literal[True, False] | str | type[nn.Module] | Iterable[str | type[nn.Module]]


def mask_model(
    model: Model,
    mask: str = "mask",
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
        mask: The argument of `forward` that holds the mask `[N, *]`. If there is none of that name,
            it is added as a keyword. The inputs' padded axes are those of the mask's lengths.
        mask_means: How that argument reads: "included" (true includes), "padding" (true excludes,
            as in torch's `key_padding_mask`), or "lengths" (integers `[N]`).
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
    if not isinstance(mask, str) or not mask.isidentifier():
        raise TypeError(
            f"mask must be the name of an argument, got {type(mask).__name__} {mask!r:.40}. "
            "The mask itself goes to the model's call."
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
    for module in model.modules():
        if isinstance(own := vars(module).get("forward"), AloneForward):
            own.remove()
        if module in chosen and module is not model:
            module.forward = AloneForward(module)
    own = vars(model).get("forward")
    forward = MaskedForward(model, mask, own.inner if isinstance(own, MaskedForward) else own)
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
                    return module_apart(
                        self.module, lambda own: self.__wrapped__(*own[0], **own[1]), apart
                    )[0]
            except UnsureError:  # the call that lost the layout has said so
                pass
        return self.__wrapped__(*args, **kwargs)


class MaskedForward:
    """Stands in for a model's `forward`. Pickles name this class."""

    # For a pickle that was made before there were options.
    mask_means: MaskMeans = "included"
    is_alone = False

    def __init__(self, model: nn.Module, name: str, inner: Callable[..., Any] | None) -> None:
        self.model, self.name, self.inner, self.settings = model, name, inner, Settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"settings": Settings()} | state)

    def _forward(self) -> Callable[..., Any]:
        return self.inner or type(self.model).forward.__get__(self.model)

    @property
    def __code__(self) -> Any:
        """torch.export reads it, also for a model that is given no mask."""
        return type(self.model).forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to choose the columns that they pass."""
        signature = inspect.signature(self._forward())
        if self.name in signature.parameters:
            return signature
        added = inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), added], key=lambda p: p.kind)
        return signature.replace(parameters=parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name not in kwargs and len(args) < 2:
            return self._forward()(*args, **kwargs)
        return self._call_with_mask(args, kwargs)

    @runtime.uncompiled
    def _call_with_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self._forward()
        parameters = inspect.signature(forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {number}" for number in range(len(names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        takes_mask = any(p.name == self.name or p.kind == p.VAR_KEYWORD for p in parameters)

        def run(values: dict[str, Any]) -> Any:
            named = {name: values[name] for name in kwargs if takes_mask or name != self.name}
            return forward(*[values[name] for name in names[: len(args)]], **named)

        mask, outer = given.get(self.name), current()
        if mask is None or (outer is not None and outer.layout(mask).is_mask):
            return run(given)
        check_eager(self.model, mask)
        with watched_by(None):
            if outer is not None:
                outer.deferred.stop()
            padding = Padding(self.name, mask, self.mask_means)
        if padding.is_absent():
            return run(given)
        ordered = {name: given[name] for name in names if name in given} | given
        with watched_by(None):
            return Pass(self.model, run, ordered, padding, self.settings).result(self.is_alone)


def check_eager(model: nn.Module, mask: Any) -> None:
    if not runtime.is_eager() or (isinstance(mask, Tensor) and mask.is_meta):
        raise RuntimeError(
            f"The mask inside {type(model).__name__} is followed in eager mode only, and not under "
            "export, tracing or torch.func. For those, build it of MaskedSequential."
        )
