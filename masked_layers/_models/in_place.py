"""Masking a model that the user did not write."""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from .._core.checks import check_choice, check_flag
from .calls.declaration import MaskMeans, is_name, parse
from .calls.declaration import Masks as Declared
from .explanation import Explanation
from .forwards import AloneForward, MaskedForward
from .generating import MaskedGenerate
from .settings import IfUnsure, Settings
from .vmap import MaskedVmap

Model = TypeVar("Model", bound=nn.Module)
Alone = Literal[True, False] | str | type[nn.Module] | Iterable[str | type[nn.Module]]


def mask_model(
    model: Model,
    mask: str | Declared = "mask",
    *,
    mask_means: MaskMeans = "included",
    alone: Alone = (),
    if_unsure: IfUnsure = "raise",
    skip_padding: bool = True,
    loss_only: bool = False,
) -> Model:
    """Make a model give each sample of a padded batch what it would give it alone, in place.

    The result is right, or the call raises. The model runs as a captured graph that is rewritten
    for the batch, or else on one sample at a time. Batch norm in training and a loss that the model
    returns take the whole batch. Parameters, state dict and class stay as they are, and without a
    mask the model runs as before. Outputs at padded positions are finite, but mean nothing.

    Args:
        model: Any module. Its submodules that take the mask by its name are masked as well, when
            they are called directly. An accelerator waits once for each mask to be read.
        mask: For each mask's argument name, the inputs that it covers and their padded axes, as in
            `{"mask": {"x": 1}}`. With one name only, the padded axes are those of the mask's
            lengths. A mask that `forward` does not take is added as a keyword.
        mask_means: How the masks read: "included" (true includes), "padding" (true excludes, as in
            torch's `key_padding_mask`), "lengths" (integers `[N]`), "fractions" (`[N]`, as
            shares of the padded width), or "documents" (0 is padding, and each run of another
            number is a sample).
        alone: Submodules to run on each sample with its padding cut off, by name or class. True is
            the whole model. A loss that they return is the mean of the samples' own, and a batch
            norm within them takes each sample as a batch of its own.
        if_unsure: What a call does that no route is right for: "raise" a `RuntimeError`, or return
            the model's own result, with one warning ("warn") or with none ("ignore").
        skip_padding: Whether a graph may pack the included rows, which leaves the padding out of
            the arithmetic. So it does with rows that no result reads, and with those of a prefix
            that samples share.
        loss_only: Whether a masked call in training mode that returns a loss gives None in place
            of each output that is no scalar. The positions without a label then skip the head.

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
        hint = " Pass its attribute model." if hasattr(model, "model") else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.{hint}")
    if not (isinstance(mask, Mapping) or is_name(mask)):
        raise TypeError(
            f"mask must be the name of an argument, or a declaration, got {type(mask).__name__} "
            f"{mask!r:.40}. The mask itself goes to the model's call."
        )
    check_choice("mask_means", mask_means, get_args(MaskMeans))
    check_choice("if_unsure", if_unsure, get_args(IfUnsure))
    check_flag("skip_padding", skip_padding)
    check_flag("loss_only", loss_only)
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
    forward.covered = None if isinstance(mask, str) else parse(mask, mask_means, None)
    forward.name = mask if isinstance(mask, str) else next(iter(mask))
    ways = [way for way in _ways_into(model, forward.names) if way not in chosen]
    if not (ways or isinstance(mask, str)):
        parse(mask, mask_means, forward.stock())
    if not ways and type(model).forward is nn.Module.forward and own is None:
        raise TypeError(
            f"No call of {type(model).__name__} could be masked: it has no forward, and none of "
            f"its submodules takes {forward.name}. Mask the modules that you call."
        )
    if isinstance(own, MaskedForward) and (dropped := {*own.names} - {*forward.names}):
        warnings.warn(
            f"This call of mask_model replaces an earlier one, so {sorted(dropped)} no longer "
            'masks anything. For several masks, declare them in one call: {"mask": {"x": 1}, ...}.',
            stacklevel=2,
        )
    _take_off(model, with_others=False)
    forward.mask_means, forward.is_alone = mask_means, model in chosen
    forward.settings = Settings(if_unsure, skip_padding, loss_only)
    for module in dict.fromkeys(chosen):
        if module is not model:
            module.forward = AloneForward(module)
    for module in ways:
        if not isinstance(inner := vars(module).get("forward"), MaskedForward):
            module.forward = way = MaskedForward(module, inner)
            vars(way).update(vars(forward), model=module, inner=inner, is_inner=True)
    model.forward = forward
    for module in (model, *ways):
        vars(module)["forward"].cover_generate()
    return model


def _ways_into(
    model: nn.Module, names: tuple[str, ...], is_taken: bool = False
) -> Iterator[nn.Module]:
    """The submodules that take a mask by its name.

    Below one that does, the layers of a stack are left out. They get its mask in some other form,
    and gradient checkpointing calls them again when their parent is not running.
    """
    is_taken = is_taken or _takes(model, names)
    for child in model.children():
        is_stack = isinstance(child, (nn.ModuleList, nn.Sequential))
        if not (isinstance(child, torch.jit.ScriptModule) or (is_taken and is_stack)):
            if _takes(child, names):
                yield child
            yield from _ways_into(child, names, is_taken)


def _takes(module: nn.Module, names: tuple[str, ...]) -> bool:
    """torch's layers mean something else by such names, and ours mask themselves."""
    forward = type(module).forward
    if (getattr(forward, "__module__", None) or "").startswith(("torch.", "masked_layers.")):
        return False
    return any(name in inspect.signature(forward).parameters for name in names)


def _take_off(model: nn.Module, with_others: bool) -> None:
    """`with_others` includes the submodules that were given to mask_model themselves."""
    for module in model.modules():
        while isinstance(own := vars(module).get("forward"), (AloneForward, MaskedForward)):
            is_others = isinstance(own, MaskedForward) and not own.is_inner and module is not model
            if is_others and not with_others:
                break
            if isinstance(generate := vars(module).get("generate"), MaskedGenerate):
                del module.generate
                if generate.inner is not None:
                    vars(module)["generate"] = generate.inner
            del module.forward
            if own.inner is not None:
                module.forward = own.inner


def _masked_forwards(model: Any) -> list[MaskedForward]:
    """Also one that a trainer has wrapped since, as accelerate does for autocast."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    own = [inspect.unwrap(vars(module).get("forward")) for module in model.modules()]  # type: ignore[arg-type]
    unbound = [inspect.unwrap(getattr(forward, "__func__", forward)) for forward in own]
    return [forward for forward in unbound if isinstance(forward, MaskedForward)]


def gives_losses_only(model: nn.Module) -> bool:
    return any(forward.settings.loss_only for forward in _masked_forwards(model))


def unmask_model(model: Model) -> Model:
    """Undo `mask_model`, in place, for the model and all of its submodules.

    Returns:
        The same model. One that is not masked stays as it is.

    Example:
        >>> model = mask_model(torch.nn.Conv1d(1, 1, 3))
        >>> "forward" in vars(unmask_model(model))
        False
    """
    if any(
        vars(own.model).get("forward") is not own
        and not isinstance(vars(own.model).get("forward"), AloneForward)
        for own in _masked_forwards(model)
    ):
        raise RuntimeError(
            "Something has wrapped the model's forward since mask_model. Undo that first, as with "
            "accelerator.unwrap_model(model, keep_fp32_wrapper=False)."
        )
    _take_off(model, with_others=True)
    return model


def explain_masking(model: nn.Module) -> Explanation:
    """What a masked model or a `masked_vmap` did at its last call with a mask, and why.

    Returns:
        An object that prints well. Its `route` is "graph", "loop", "plain" for the model
        as it is, or None before the first call. `reason` says why no faster route served, with the
        model's line. `graphs` is their number, and `captured_after` the change that caused the
        latest. `skipped` estimates the share of the padded batch's arithmetic that was left out.
        `error` is what the call has raised, if anything. Three totals cover all calls so far:
        `calls` by route, `captures` by cause, and the `seconds` spent on captures and on checks.

    Example:
        >>> model = mask_model(torch.nn.Conv1d(1, 1, 3))
        >>> y = model(torch.randn(2, 1, 9), mask=lengths_to_mask([9, 6]))
        >>> explain_masking(model).route
        'graph'
    """
    forwards = _masked_forwards(model)
    found = [own.settings.ledger for own in forwards]
    found += [module.ledger for module in model.modules() if isinstance(module, MaskedVmap)]
    if not found:
        raise ValueError(
            f"{type(model).__name__} is not masked. Call mask_model on it, or pass the module that "
            "masked_vmap has returned."
        )
    return next((ledger.explain() for ledger in found if ledger.calls), Explanation())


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
