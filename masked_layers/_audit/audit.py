"""The audit's two entry points."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, get_args

from torch import Tensor, nn

from .._core.checks import check_choice, check_integers, check_non_negative
from .._models.calls.containers import opened
from .._models.calls.declaration import MaskMeans, Masks, names_in, parse, spelled
from .._models.calls.inputs import Padding
from .._models.forwards import MaskedForward
from .batch import Batch, PaddedAxes
from .isolation import Isolation
from .probes import run_probes
from .remedy import Trials
from .report import PaddingReport, merged


def audit_padding(
    model: nn.Module,
    inputs: Mapping[str, Any],
    mask: str | Tensor | Masks | None,
    *,
    padded_axes: PaddedAxes | None = None,
    fixed: Collection[str] = (),
    train: bool = True,
    tolerance: float | None = None,
    mask_means: MaskMeans = "included",
    segments: str | Tensor | None = None,
) -> PaddingReport:
    """Find the modules through which padding reaches a model's valid outputs.

    Each sample is run in the batch and alone: without its padding, with other content in it, with
    NaN in it, with gradients, and in train mode. The model is left as it was.

    Args:
        model: Any module, called as `model(**inputs)`.
        inputs: The keyword arguments for one padded batch.
        mask: `[batch, length, ...]` with true included: the name of one of the inputs, or a
            tensor if the model takes no such mask. Or a declaration as in `mask_model`, whose
            masks are among the inputs, and are audited in turn.
        padded_axes: The padded axes of an input, by its name, where shapes leave that open:
            `{"pair": (1, 2)}`, or `()` for none. By default it is the axis of the mask's length.
        fixed: Names of inputs whose padding must keep its content, such as ids from which the
            model makes its own mask.
        train: Whether to probe in train mode too.
        tolerance: The relative error that counts as rounding. By default it suits the coarsest
            dtype among the activations.
        mask_means: How the mask reads, as in `mask_model`.
        segments: For packed rows, each position's document `[batch, length]`, or the name of the
            input that holds it. The documents must not see each other. `mask` may then be None.

    Returns:
        A report. It is not `ok` if nothing could be checked.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 1), torch.nn.GroupNorm(2, 4))
        >>> report = audit_padding(model, {"input": torch.randn(2, 3, 6)}, lengths_to_mask([6, 4]))
        >>> [(leak.module, leak.module_type) for leak in report.leaks]
        [('1', 'GroupNorm')]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError(
            "model has lazy modules that the audit would initialise. Run it once first."
        )
    if tolerance is not None:
        check_non_negative("tolerance", tolerance)
    fixed = [fixed] if isinstance(fixed, str) else fixed
    check_choice("mask_means", mask_means, [n for n in get_args(MaskMeans) if n != "documents"])
    if isinstance(segments, str):
        fixed = [*fixed, segments]
    ids = _segment_ids(segments, inputs)
    if ids is not None:
        fixed = [*fixed, *{"position_ids"} & {*inputs}]
    if mask is None:
        if ids is None:
            raise TypeError(
                "mask may be None only with segments=: without padding there is nothing to audit."
            )
        mask, mask_means = ids >= 0, "included"
    taken = inspect.signature(type(model).forward).parameters
    declared = parse(mask, mask_means, None) if isinstance(mask, Mapping) else None
    if declared and padded_axes:
        raise ValueError("A declaration says which axes are padded, so leave padded_axes out.")
    if isinstance(inputs, Mapping) and not isinstance(mask, Tensor):
        inputs = opened(inputs, names_in(declared) if declared else [str(mask)])
        if declared:
            Padding(inputs, declared, mask_means).check_containers(inputs)

    def batches(given: Mapping[str, Any], own: Any) -> dict[str, Batch]:
        if declared is None:
            return {"": Batch(given, own, padded_axes or {}, fixed, mask_means, taken)}
        return {
            name: Batch(given, name, _axes_under(name, declared, given), fixed, mask_means)
            for name in [name for name in declared if given.get(name) is not None] or declared
        }

    def audit(each: dict[str, Batch], title: str) -> PaddingReport:
        return merged(
            {n: run_probes(state, b, train, tolerance, ids, title) for n, b in each.items()}
        )

    first = next(iter((found := batches(inputs, mask)).values()))
    if ids is not None and ids.shape != first.shape:
        raise ValueError(
            f"segments must have the mask's shape {[*first.shape]}, got {[*ids.shape]}."
        )
    name = mask if isinstance(mask, str) else _free_keyword(model, inputs)
    state = Isolation(model, first.device)
    # A mask that the model does not take is only the audit's to read.
    with (
        state.isolated(),
        _ignoring(model, [own for own in declared or () if own not in taken and "." not in own]),
    ):
        report = audit(found, "Auditing")
    if report.leaks:
        report.nan_leaks.clear()  # NaN follows every leak, which says nothing new
    report.skipped += [
        f"the padding of {own}, which has the mask's length but is taken for another sequence's. "
        f"To say what is padded, pass a declaration such as {spelled({name: first.covered(name)})}."
        for own in first.passed_over
    ]
    if any(leak.probe != "segments" for leak in report.leaks):
        given = {**inputs, name: mask} if isinstance(mask, Tensor) else inputs
        again = partial(audit, batches(given, name), "Trying mask_model")
        spelled_out = declared or {name: {n: tuple(a) for n, a in first.covered(name).items() if a}}
        ways = [spelled_out] if declared or padded_axes else [name, spelled_out]
        added = name if isinstance(mask, Tensor) else None
        with state.isolated():
            Trials(state, report, again, ways, added, mask_means).advise()
    return report


def _axes_under(mask: str, declared: Masks, inputs: Mapping[str, Any]) -> PaddedAxes:
    if inputs.get(mask) is not None and not declared[mask].keys() & inputs.keys():
        raise ValueError(f"{mask} covers {[*declared[mask]]}, but the inputs are {[*inputs]}.")
    return {name: declared[mask].get(name, ()) for name in inputs if name != mask}


def _ignoring(model: nn.Module, names: list[str]) -> AbstractContextManager[Any]:
    if not names or isinstance(vars(model).get("forward"), MaskedForward):
        return nullcontext()
    return model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {n: x for n, x in kwargs.items() if n not in names}),
        with_kwargs=True,
    )


def _segment_ids(segments: str | Tensor | None, inputs: Mapping[str, Any]) -> Tensor | None:
    if isinstance(segments, str) and segments not in inputs:
        raise ValueError(f"{segments!r} must be one of the inputs, which are {list(inputs)}.")
    ids = inputs[segments] if isinstance(segments, str) else segments
    if ids is None:
        return None
    check_integers("segments", ids)
    return ids.cpu()


def _free_keyword(model: nn.Module, inputs: Mapping[str, Any]) -> str:
    """A model's own `mask`, such as nn.TransformerEncoder's, may be another kind of mask."""
    own = vars(model).get("forward")
    taken = {*inputs, *inspect.signature(type(model).forward).parameters}
    if isinstance(own, MaskedForward) and own.name not in taken:
        return own.name
    return next(name for name in ("mask", "included", "included_positions") if name not in taken)


def assert_padding_invariant(
    model: nn.Module,
    inputs: Mapping[str, Any],
    mask: str | Tensor | Masks | None,
    *,
    padded_axes: PaddedAxes | None = None,
    fixed: Collection[str] = (),
    train: bool = True,
    tolerance: float | None = None,
    nan_safe: bool = False,
    mask_means: MaskMeans = "included",
    segments: str | Tensor | None = None,
) -> None:
    """Run `audit_padding`, and raise an `AssertionError` with its report unless that is `ok`.

    With `nan_safe`, a model that only NaN padding disturbs fails too. If no sample could be run
    without its padding, a warning says what was not checked.

    Example:
        >>> inputs = {"input": torch.randn(2, 6, 3)}
        >>> assert_padding_invariant(torch.nn.Linear(3, 4), inputs, lengths_to_mask([6, 4]))
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = audit_padding(
        model,
        inputs,
        mask,
        padded_axes=padded_axes,
        fixed=fixed,
        train=train,
        tolerance=tolerance,
        mask_means=mask_means,
        segments=segments,
    )
    if not report.ok or (nan_safe and report.nan_leaks):
        raise AssertionError(str(report))
    if report._unchecked_amounts():
        warnings.warn(str(report), stacklevel=2)
