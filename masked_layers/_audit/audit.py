"""The audit's two entry points."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from .._core.checks import check_non_negative
from .batch import Batch, PaddedAxes
from .probes import Probes
from .report import PaddingReport
from .state import Randomness, isolated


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

    Each padded sample is run alone: without its padding, with other content in it, with NaN in
    it, with gradients, and in train mode. The model is left as it was.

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
    batch = Batch(inputs, mask, padded_axes or {}, [fixed] if isinstance(fixed, str) else fixed)
    samples = list(batch.samples())
    if not samples:
        return PaddingReport(skipped=["no sample has both padding and an included position."])

    randomness = Randomness(model, batch.device)
    probes = Probes(model, randomness, tolerance)
    with isolated(model, randomness):
        model.eval()
        if not probes.is_repeatable(samples[0]):
            return PaddingReport(
                skipped=["the model is not repeatable: two runs in eval mode on one input differ."]
            )
        for sample in samples:
            probes.run_in_eval_mode(sample)
        for sample in samples if train else ():
            probes.run_in_train_mode(sample)
    if probes.report.leaks:
        probes.report.nan_leaks.clear()  # NaN follows every leak, which says nothing new
    return probes.report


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
