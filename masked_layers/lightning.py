"""Exact loss averaging and logging under Lightning. This module needs the `lightning` extra."""

import warnings
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torchmetrics import Metric

from ._core.collectives import world_size
from ._core.dtypes import widest_float
from ._losses import lookahead
from ._losses.counts import Count, TermCounts, check_late_windows, check_terms
from ._losses.graph import Route, check_proportional, mark_gate
from ._losses.reported import reported
from ._losses.tally import Tally
from ._losses.window import Window

__all__ = ["ExactLossAveraging", "MaskedMeanMetric"]


class ExactLossAveraging(Callback):
    """Make the gradient over `accumulate_grad_batches` and ranks that of the uncut batch.

    Attach it through `configure_callbacks` or `Trainer(callbacks=...)`, and return
    `averaging.scale(tally)` from `training_step`. It moves itself ahead of the other callbacks,
    so they and gradient clipping see the corrected gradients.

    It raises an error for what it cannot make exact: DeepSpeed, LBFGS, manual optimisation, and
    a loss that skips `scale`, adds another term to it or is not proportional to it.

    Args:
        count: For several terms with their own denominators. It maps a batch, as the loader
            yields it, to `{term: weight}`, and `scale` then takes `{term: tally}`. The callback
            reads one window ahead, and raises an error if a count differs from the weights.

    Attributes:
        last_window: The tally of the latest optimizer step over all ranks, or None before it.
            With `count` it is a dict, with a tally for each term.

    Example:
        >>> from lightning.pytorch import LightningModule
        >>> from masked_layers.lightning import ExactLossAveraging
        >>> class Tagger(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.model, self.averaging = torch.nn.Embedding(9, 3), ExactLossAveraging()
        ...
        ...     def configure_callbacks(self):
        ...         return self.averaging
        ...
        ...     def training_step(self, batch):
        ...         tokens, labels = batch
        ...         tally = masked_cross_entropy(self.model(tokens), labels, reduction="tally")
        ...         return self.averaging.scale(tally)
        >>> Tagger().averaging.last_window is None
        True
    """

    # Defaults on the class, for callbacks that were pickled without them.
    _count: Count | None = None
    _fit: "_Fit | None" = None
    _trainer: Trainer | None = None

    def __init__(self, count: Count | None = None) -> None:
        if not (count is None or callable(count)):
            raise TypeError(f"count must be a function of one batch, got {type(count).__name__}.")
        self.last_window: Any = None
        self._count, self._window = count, Window()
        self._is_attached = False
        self._in_training_step = False
        self._staged: tuple[Mapping[str, Tally], Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # SWA copies the model while it trains.
        return vars(self) | {"_fit": None, "_staged": None, "_trainer": None}

    @torch.compiler.disable
    def scale(self, tally: Tally | Mapping[str, Tally]) -> Tensor:
        """Returns the batch's own loss, for `training_step` to return.

        That is the mean, or the sum of the terms' means. In training its gradient is the batch's
        share of the step's.
        """
        if not self._is_attached:
            raise RuntimeError(
                "This ExactLossAveraging is not attached to a running Trainer. Return this very "
                "instance from configure_callbacks, or pass it in Trainer(callbacks=[...])."
            )
        if self._count is None and isinstance(tally, Mapping):
            raise TypeError(
                "scale takes several terms only if it can count them first. "
                "Build the callback as ExactLossAveraging(count=...)."
            )
        terms: Any = {"loss": tally} if self._count is None else tally
        if self._count is not None:
            check_terms(terms)
        if not self._in_training_step or self._fit is None:
            self._warn_if_set_aside()
            return sum((term.mean() for term in terms.values()), torch.zeros(()))
        if self._staged is not None:
            raise RuntimeError(
                "scale was called twice in one training_step. Add tallies that share a "
                "denominator, scale(a + b). For terms with their own, use count=."
            )
        if self._fit.counts is None:
            scaled = self._window.scale(terms["loss"], self._fit.parameters, self._fit.steps)
        else:
            scaled = self._fit.counts.scale(terms)
        scaled = reported(scaled, terms.values())
        mark_gate(scaled, None)
        self._staged = ({name: term.detach() for name, term in terms.items()}, scaled)
        return scaled

    def _warn_if_set_aside(self) -> None:
        trainer: Any = self._trainer
        if trainer is None or not trainer.training or self in trainer.callbacks:
            return
        if trainer.accumulate_grad_batches * trainer.world_size > 1:
            warnings.warn(
                "Lightning has set ExactLossAveraging aside, as its Tuner does with all callbacks, "
                "so these steps average the means of the micro-batches. A learning rate that is "
                "found here is for that loss. Training itself will be exact.",
                stacklevel=2,
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        others = [callback for callback in callbacks if callback is not self]
        if stage == TrainerFn.FITTING:
            if any(isinstance(callback, ExactLossAveraging) for callback in others):
                raise RuntimeError("Attach one ExactLossAveraging: two would both rescale.")
            if not pl_module.automatic_optimization:
                raise RuntimeError(
                    "ExactLossAveraging needs automatic optimisation. With manual optimisation, "
                    "use GradientAverager or counted_windows in training_step."
                )
            if trainer.strategy.handles_gradient_accumulation:
                raise RuntimeError(
                    f"ExactLossAveraging cannot rescale gradients that "
                    f"{type(trainer.strategy).__name__} accumulates itself, as DeepSpeed does. "
                    "Use DDP or FSDP, or count first with window_scales."
                )
            if trainer.world_size not in (1, world_size(None)):
                raise RuntimeError(
                    f"ExactLossAveraging counts over torch.distributed, which does not join the "
                    f"{trainer.world_size} replicas of {type(trainer.strategy).__name__}, so each "
                    "would get its own factor. Use DDP or FSDP."
                )
            self._window = Window(is_alone=trainer.world_size == 1)
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._is_attached, self._in_training_step, self._trainer = True, False, trainer

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_attached = self._in_training_step = False
        self._staged = self._fit = self._trainer = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
            raise RuntimeError(
                "ExactLossAveraging does not work with LBFGS, which reads the loss and the "
                "gradients several times in a step. Count first with window_scales."
            )
        self._fit = _Fit(self._count, is_alone=trainer.world_size == 1)
        self.on_train_epoch_start(trainer, pl_module)  # which a resumed epoch skips

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and (counts := self._fit.counts) is not None:
            # Lightning divides every loss by accumulate_grad_batches, in a short window too.
            lookahead.look_ahead(
                trainer, lambda batches: counts.open(batches, trainer.accumulate_grad_batches)
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_late_windows()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._in_training_step, self._staged = not lookahead.is_skipping_backward(trainer), None
        if self._fit is not None:
            self._fit.steps = trainer.accumulate_grad_batches
            groups = trainer.optimizers[0].param_groups
            self._fit.parameters = dict.fromkeys(p for group in groups for p in group["params"])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._in_training_step and self._fit is not None and "loss" in (outputs or ()):
            outputs["loss"] = self._fit.usual_loss()  # for callbacks such as SpikeDetection
        self._in_training_step, self._staged = False, None

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._in_training_step = False  # a hook may have ended the epoch within a batch

    def on_before_zero_grad(self, *_: Any, **__: Any) -> None:
        # The count lives exactly as long as the gradients that it belongs to.
        self._window.tally = None

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._staged is None or self._fit is None:
            raise RuntimeError(
                "training_step returned a loss without calling averaging.scale(tally), so "
                "ExactLossAveraging does not know its weight. Return averaging.scale(tally)."
            )
        (terms, scaled), self._staged = self._staged, None
        route = Route.of(loss)
        if route.other_leaves:
            raise RuntimeError(
                "training_step must return averaging.scale(tally) with no other term, which "
                "would be rescaled by the wrong factor. Make it a term of its own with count=, "
                "or scale Tally(tally.total + penalty * tally.weight, tally.weight)."
            )
        route.check_linear()
        if any(arrival.is_opaque for arrival in route.arrivals):
            check_proportional(loss, scaled)
        self._fit.latest = terms
        if self._fit.counts is None:
            self._window.add(terms["loss"])
        else:
            self._fit.counts.add(terms)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Optimizer, **__: Optimizer
    ) -> None:
        if (fit := self._fit) is None or lookahead.is_skipping_backward(trainer):
            return
        if fit.counts is None:
            self.last_window = self._window.finish(fit.parameters, pl_module.device, fit.steps)
        else:
            self.last_window = fit.counts.close()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        lookahead.rewind_in_checkpoint(trainer, checkpoint)

    def state_dict(self) -> dict[str, Any]:
        return self._window.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._window.load_state_dict(state_dict)


class _Fit:
    """What the callback knows only while a trainer fits."""

    def __init__(self, count: Count | None, is_alone: bool) -> None:
        self.counts = None if count is None else TermCounts(count, is_alone=is_alone)
        self.parameters: dict[Tensor, None] = {}
        self.steps = 1  # accumulate_grad_batches
        self.latest: Mapping[str, Tally] = {}
        self._means: dict[str, Tensor] = {}

    def usual_loss(self) -> Tensor:
        """What Lightning would report of the means. An empty term keeps its last value."""
        for name, tally in self.latest.items():
            self._means[name] = torch.where(
                tally.weight == 0, self._means.get(name, 0), tally.mean()
            )
        return sum(self._means.values(), torch.zeros(())) / self.steps


class MaskedMeanMetric(Metric):
    """The exact mean over batches and ranks, for `self.log`, which would weigh by batch size.

    `update(tally)` adds a `Tally`. `update(values, mask, weights=None)` adds `Tally.of` them.
    `compute()` is 0 if nothing was included. Keyword arguments go to `torchmetrics.Metric`.

    Example:
        >>> from masked_layers.lightning import MaskedMeanMetric
        >>> metric = MaskedMeanMetric()
        >>> metric.update(torch.tensor([1.0, 1.0, 1.0]), torch.tensor([1, 1, 1]))
        >>> metric.update(torch.tensor([5.0, 0.0, 0.0]), torch.tensor([1, 0, 0]))
        >>> metric.compute()
        tensor(2.)
    """

    is_differentiable = False
    full_state_update = False
    total: Tensor
    weight: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("weight", torch.zeros(()), dist_reduce_fx="sum")
        self._mean_dtype = torch.float32

    def update(
        self,
        values: Tally | Tensor,
        mask: Tensor | EllipsisType | None = ...,
        weights: Tensor | None = None,
    ) -> None:
        if isinstance(values, Tally) and not isinstance(mask, Tensor) and weights is None:
            tally = values.detach()
        elif isinstance(values, Tensor) and mask is not ...:  # None includes all, but must be said
            tally = Tally.of(values, mask, weights=weights).detach()
        else:
            raise TypeError(
                "update takes a Tally alone, or a tensor and its mask, got "
                f"{type(values).__name__} with {'no' if mask is ... else 'a'} mask."
            )
        self._widen()
        self.total, self.weight = self.total + tally.total, self.weight + tally.weight
        self._mean_dtype = tally._dtype

    def compute(self) -> Tensor:
        return Tally(self.total, self.weight).mean().to(self._mean_dtype)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        self._widen()  # a rank with no update must send the same dtype as the others
        super().sync(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow the model to its device, which may lack float64, but not to its dtype."""
        states = (self.total, self.weight)
        self.total, self.weight, self._computed = self.total.float(), self.weight.float(), None
        super()._apply(fn, *args, **kwargs)
        if not states[0].is_meta:
            device = self.total.device
            self.total, self.weight = (s.cpu().to(widest_float(device)).to(device) for s in states)
        return self

    def _widen(self) -> None:
        wide = widest_float(self.total.device)
        self.total, self.weight = self.total.to(wide), self.weight.to(wide)
