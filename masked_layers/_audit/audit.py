"""The audit's two entry points."""

import inspect
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, get_args

from torch import Tensor, nn

from .._core.checks import check_choice, check_integers, check_non_negative
from .._samples.state import State
from .._tracking.inputs import MaskMeans
from .._tracking.model import MaskedForward
from .batch import Batch, PaddedAxes
from .probes import run_probes
from .remedy import Trials
from .report import PaddingReport


def audit_padding(
    model: nn.Module,
    inputs: Mapping[str, Any],
    mask: str | Tensor | None,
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
            tensor if the model takes no such mask.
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
    check_choice("mask_means", mask_means, get_args(MaskMeans))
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
    batch = Batch(inputs, mask, padded_axes or {}, fixed, mask_means)
    if ids is not None and ids.shape != batch.shape:
        raise ValueError(
            f"segments must have the mask's shape {[*batch.shape]}, got {[*ids.shape]}."
        )
    state = State(model, batch.device)
    with state.isolated():
        report = run_probes(state, batch, train, tolerance, ids, "Auditing")
        if report.leaks:
            report.nan_leaks.clear()  # NaN follows every leak, which says nothing new
        if any(leak.probe != "segments" for leak in report.leaks):
            name = mask if isinstance(mask, str) else _free_keyword(model, inputs)
            given = inputs if isinstance(mask, str) else {**inputs, name: mask}
            batch = Batch(given, name, padded_axes or {}, fixed, mask_means)
            again = partial(run_probes, state, batch, train, tolerance, ids, "Trying mask_model")
            Trials(state, report, again, name, name not in inputs, mask_means).advise()
    return report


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
    mask: str | Tensor | None,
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

    With `nan_safe`, a model that only NaN padding disturbs fails too.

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
