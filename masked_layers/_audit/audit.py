"""The audit's two entry points."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._core.checks import check_non_negative
from .._stock.model import mask_model
from .advice import with_mask_model
from .batch import Batch, PaddedAxes
from .probes import Probes
from .report import Leak, PaddingReport
from .state import State


def audit_padding(
    model: nn.Module,
    inputs: Mapping[str, Any],
    mask: str | Tensor,
    *,
    padded_axes: PaddedAxes | None = None,
    fixed: Collection[str] = (),
    train: bool = True,
    tolerance: float | None = None,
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
    batch = Batch(inputs, mask, padded_axes or {}, fixed)
    state = State(model, batch.device)
    with state.isolated():
        report = _run_probes(state, batch, train, tolerance)
        if report.leaks:
            report.nan_leaks.clear()  # NaN follows every leak, which says nothing new
            # Advice is given only once it has been tried. The state is put back afterwards.
            name = mask if isinstance(mask, str) else "mask"
            with suppress(Exception):
                if name not in inputs:
                    batch = Batch({**inputs, name: mask}, name, padded_axes or {}, fixed)
                mask_model(model, name)
                after = _run_probes(state, batch, train, tolerance)
                report.leaks = [
                    _advised(leak, report, after, name, name not in inputs) for leak in report.leaks
                ]
    return report


def _run_probes(state: State, batch: Batch, train: bool, tolerance: float | None) -> PaddingReport:
    probes = Probes(state, batch, tolerance)
    probes.run(train)
    return probes.findings.report


def _advised(
    leak: Leak, before: PaddingReport, after: PaddingReport, name: str, is_added: bool
) -> Leak:
    """The leak, with mask_model as its fix if the probe that found it no longer does."""
    is_mended = (
        leak.probe in after.checked
        and len(after.skipped) <= len(before.skipped)
        and all(other.module != leak.module for other in after.leaks)
    )
    fix = with_mask_model(leak.fix, name, is_added, [other.module for other in after.leaks])
    return replace(leak, fix=fix) if is_mended else leak


def assert_padding_invariant(
    model: nn.Module,
    inputs: Mapping[str, Any],
    mask: str | Tensor,
    *,
    padded_axes: PaddedAxes | None = None,
    fixed: Collection[str] = (),
    train: bool = True,
    tolerance: float | None = None,
    nan_safe: bool = False,
) -> None:
    """Run `audit_padding`, and raise an `AssertionError` with its report unless that is `ok`.

    With `nan_safe`, a model that only NaN padding disturbs fails too.

    Example:
        >>> inputs = {"input": torch.randn(2, 6, 3)}
        >>> assert_padding_invariant(torch.nn.Linear(3, 4), inputs, lengths_to_mask([6, 4]))
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = audit_padding(
        model, inputs, mask, padded_axes=padded_axes, fixed=fixed, train=train, tolerance=tolerance
    )
    if not report.ok or (nan_safe and report.nan_leaks):
        raise AssertionError(str(report))
