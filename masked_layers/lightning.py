"""Exact loss averaging and logging under Lightning. This module needs the `lightning` extra."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torchmetrics import Metric

from ._core.dtypes import widest_float
from ._losses.graph import reaches_leaves_only_through
from ._losses.tally import Tally
from ._losses.window import Window

__all__ = ["ExactLossAveraging", "MaskedMeanMetric"]


class ExactLossAveraging(Callback):
    """Make the gradient over `accumulate_grad_batches` and ranks that of the uncut batch.

    Attach it through `configure_callbacks` or `Trainer(callbacks=...)`, and return
    `averaging.scale(tally)` from `training_step`. It moves itself ahead of the other callbacks,
    so they and gradient clipping see the corrected gradients.

    It raises an error for what it cannot make exact: DeepSpeed, LBFGS, manual optimisation, and
    a loss that skips `scale` or adds another term to it.

    Attributes:
        last_window: The tally of the latest optimizer step over all ranks, or None before it.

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

    def __init__(self) -> None:
        self.last_window: Tally | None = None
        self._window = Window()
        self._is_attached = False
        self._in_training_step = False
        self._staged: tuple[Tally, Tensor] | None = None

    @torch.compiler.disable
    def scale(self, tally: Tally) -> Tensor:
        """What `training_step` returns. It is not the loss to log.

        In a validation, test or predict step it is simply the tally's mean.
        """
        if not self._is_attached:
            raise RuntimeError(
                "This ExactLossAveraging is not attached to a running Trainer. Return this very "
                "instance from configure_callbacks, or pass it in Trainer(callbacks=[...])."
            )
        if not self._in_training_step:
            return tally.mean()
        if self._staged is not None:
            raise RuntimeError(
                "scale was called twice in one training_step. Add tallies that share a "
                "denominator, scale(a + b). For terms with their own, use window_scales."
            )
        scaled = self._window.scale(tally)
        self._staged = (tally.detach(), scaled)
        return scaled

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        others = [callback for callback in callbacks if callback is not self]
        if stage == TrainerFn.FITTING:
            if any(isinstance(callback, ExactLossAveraging) for callback in others):
                raise RuntimeError("Attach one ExactLossAveraging: two would both rescale.")
            if not pl_module.automatic_optimization:
                raise RuntimeError(
                    "ExactLossAveraging needs automatic optimisation. With manual optimisation, "
                    "use GradientAverager or window_scales in training_step."
                )
            if trainer.strategy.handles_gradient_accumulation:
                raise RuntimeError(
                    f"ExactLossAveraging cannot rescale gradients that "
                    f"{type(trainer.strategy).__name__} accumulates itself, as DeepSpeed does. "
                    "Use DDP or FSDP, or count first with window_scales."
                )
            self._window = Window(is_alone=trainer.world_size == 1)
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._is_attached, self._in_training_step = True, False

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_attached = self._in_training_step = False
        self._staged = None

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

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._in_training_step, self._staged = True, None

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._in_training_step, self._staged = False, None

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self.on_train_batch_end()  # which Lightning skips if a hook ends the epoch early

    def on_before_zero_grad(self, *_: Any, **__: Any) -> None:
        # The count lives exactly as long as the gradients that it belongs to.
        self._window.tally = None

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._staged is None:
            raise RuntimeError(
                "training_step returned a loss without calling averaging.scale(tally), so "
                "ExactLossAveraging does not know its weight. Return averaging.scale(tally)."
            )
        (tally, scaled), self._staged = self._staged, None
        if not reaches_leaves_only_through(loss, scaled):
            raise RuntimeError(
                "training_step must return averaging.scale(tally) with no other term, which "
                "would be rescaled by the wrong factor. To add a regulariser, scale "
                "Tally(tally.total + penalty * tally.weight, tally.weight), or use window_scales."
            )
        self._window.add(tally)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        parameters = dict.fromkeys(p for group in optimizer.param_groups for p in group["params"])
        # Lightning has divided every loss by accumulate_grad_batches, in a short window too.
        self.last_window = self._window.finish(
            parameters, pl_module.device, extra=trainer.accumulate_grad_batches
        )

    def state_dict(self) -> dict[str, Any]:
        return self._window.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._window.load_state_dict(state_dict)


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
        self, values: Tally | Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> None:
        if isinstance(values, Tally) and mask is None and weights is None:
            tally = values.detach()
        elif isinstance(values, Tensor) and mask is not None:
            tally = Tally.of(values, mask, weights=weights).detach()
        else:
            raise TypeError(
                "update takes a Tally alone, or a tensor and its mask, got "
                f"{type(values).__name__} with mask {type(mask).__name__}."
            )
        self._widen()
        self.total, self.weight = self.total + tally.total, self.weight + tally.weight
        self._mean_dtype = tally._dtype

    def compute(self) -> Tensor:
        return Tally(self.total, self.weight).mean().to(self._mean_dtype)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        self._widen()  # a rank with no update must send the same dtype as the others
        super().sync(*args, **kwargs)

    def _widen(self) -> None:
        # Done late, because moving the model to half precision also converts the states.
        wide = widest_float(self.total.device)
        self.total, self.weight = self.total.to(wide), self.weight.to(wide)
