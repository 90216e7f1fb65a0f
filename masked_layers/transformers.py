"""Exact averaging for the transformers `Trainer`. Only this module imports transformers."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from ._core.collectives import sum_over_ranks, world_size
from ._core.runtime import without_the_compiler
from ._losses.counted import counted_windows
from ._losses.cross_entropy import masked_cross_entropy
from ._losses.graph import count_terms
from ._losses.labels import IGNORED, Targets, routing, targets_of
from ._losses.tally import Tally
from ._models.in_place import gives_losses_only

__all__ = ["ExactLossMixin"]

Batch = Mapping[str, Any]


class ExactLossMixin:
    """Makes a `Trainer`'s gradients, logged loss and `eval_loss` those of the uncut batch.

    Put it before `Trainer` or a subclass of it. It serves models whose loss is a cross-entropy on
    integer `labels`, with the load-balancing loss of a mixture of experts if there is one. It
    checks that against the model's own loss at each batch, and raises an error for any other.

    Example:
        >>> import transformers
        >>> from masked_layers.transformers import ExactLossMixin
        >>> class ExactTrainer(ExactLossMixin, transformers.Seq2SeqTrainer): ...
    """

    # The Trainer's.
    accelerator: Any
    args: Any
    model: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(ExactLossMixin)]:
            raise TypeError(f"In the bases of {cls.__name__}, put ExactLossMixin before Trainer.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        order, parallel = type(self).__mro__, getattr(self.accelerator, "parallelism_config", None)
        own = next(c for c in order[order.index(ExactLossMixin) + 1 :] if "compute_loss" in vars(c))
        refused = {
            "DeepSpeed. Use DDP or FSDP": getattr(self, "is_deepspeed_enabled", False),
            "nn.DataParallel. Start one process for each GPU": self.args.n_gpu > 1,
            "a sequence that is split over ranks": any(
                getattr(parallel, f"{kind}_enabled", False) for kind in ("cp", "sp")
            ),
            "compute_loss_func. Use counted_windows": getattr(self, "compute_loss_func", None),
            f"the compute_loss of {own.__name__}, which it would replace": own
            is not transformers.Trainer,
        }
        for cause in (cause for cause, applies in refused.items() if applies):
            raise ValueError(f"ExactLossMixin cannot be exact with {cause}.")
        self._evaluated: list[Tensor] = []
        self._given: Tensor | None = None  # the loss that compute_loss has last returned
        self._knows_the_loss = False  # of a model that returns no logits in training
        self._narrow_losses = 0  # how many the model has returned in half precision, for training
        if type(self).compute_loss is not ExactLossMixin.compute_loss:
            vars(self)["compute_loss"] = self._by_the_subclass

    def _by_the_subclass(self, *args: Any, **kwargs: Any) -> Any:
        """It may look at the loss, but nothing could count the terms of another."""
        result = type(self).compute_loss(self, *args, **kwargs)
        if (result[0] if isinstance(result, tuple) else result) is not self._given:
            raise ValueError(
                f"ExactLossMixin cannot be exact with the compute_loss of {type(self).__name__}, "
                "unless that returns the loss of super().compute_loss as it is. For a loss of your "
                "own, use counted_windows."
            )
        return result

    def _targets(self, batch: Batch) -> Targets:
        labels = batch.get("labels")
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            raise ValueError(
                "ExactLossMixin needs integer labels for a cross-entropy, got a batch with "
                f"{list(batch)} and labels of {getattr(labels, 'dtype', None)}."
            )
        model = self.accelerator.unwrap_model(self.model)
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        is_causal = not is_seq2seq and getattr(model, "can_generate", bool)()
        peft = getattr(model, "active_peft_config", None)
        has_prompt = getattr(peft, "is_prompt_learning", False) and "PREFIX" not in peft.peft_type  # type: ignore[union-attr]
        mask = batch.get("decoder_attention_mask" if is_seq2seq else "attention_mask")
        return targets_of(labels, mask, is_causal, has_prompt, batch.get("shift_labels"))

    def _balance_weight(self) -> float:
        config = getattr(self.accelerator.unwrap_model(self.model), "config", None)
        is_on = getattr(config, "output_router_logits", False)
        return getattr(config, "router_aux_loss_coef", 0) if is_on else 0

    def _routing(self, outputs: Any, batch: Batch) -> Tensor:
        chosen = self.accelerator.unwrap_model(self.model).config.num_experts_per_tok
        return routing(
            outputs["router_logits"], batch.get("attention_mask"), len(batch["labels"]), chosen
        )

    def _count(self, batch: Batch) -> dict[str, Any]:
        counts = {"loss": (self._targets(batch).scored != IGNORED).sum()}
        if self._balance_weight():
            counts["balance"] = batch.get("attention_mask", torch.ones_like(batch["labels"])).sum()
        return counts

    def get_batch_samples(self, batches: Iterator[Batch], *args: Any, **kwargs: Any) -> Any:
        """Count the window first, since the Trainer clips before a callback could rescale."""
        found = super().get_batch_samples(batches, *args, **kwargs)[0]  # type: ignore[misc]
        size = max(len(found), 1)
        divided_by = 1 if getattr(self, "loss_is_scaled_for_ga", None) else size
        self._window = next(counted_windows(found, size, self._count, divided_by=divided_by), None)
        self._load = None
        if found and self._balance_weight() and size * world_size(None) > 1:
            self._load = self._load_of_window(found)
        return found, None

    @torch.no_grad()
    def _load_of_window(self, batches: list[Batch]) -> Tensor:
        """The balancing loss is linear in the router's probabilities once the load is known."""
        total: Any = 0
        for batch in map(self._prepare_inputs, batches):  # type: ignore[attr-defined]
            with self.compute_loss_context_manager():  # type: ignore[attr-defined]
                outputs = self.model.train()(**{k: v for k, v in batch.items() if k != "labels"})
            total = total + self._routing(outputs, batch).sum(0)
        return sum_over_ranks(total, None)

    def _balance(self, own: Tensor, window: Tensor | None) -> Tally:
        """For the sums of `routing`."""
        load, probabilities = (own if window is None else window)[0].detach(), own[1]
        tokens = (own if window is None else window)[2, 0].detach().clamp_min(1)
        total = self._balance_weight() * len(load) * (load / tokens * probabilities).sum()
        return Tally(total, own[2, 0].detach())

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """The terms of a compiled loss cannot be counted, so one step shows them in eager mode."""
        with without_the_compiler() if self._narrow_losses == 1 else nullcontext():
            return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        targets = self._targets(inputs)
        has_no_logits = model.training and gives_losses_only(model)
        if has_no_logits and not self._knows_the_loss:
            self._check_in_eval_mode(model, inputs)
        outputs = model(**{**inputs, "labels": targets.for_the_model})
        if has_no_logits and isinstance(outputs, Mapping) and "logits" not in outputs:
            self._given = self._of_the_stated_loss(outputs, targets)
            return (self._given, outputs) if return_outputs else self._given
        logits, smoothing = self._logits_in(outputs, targets), self.args.label_smoothing_factor
        losses = masked_cross_entropy(
            logits, targets.scored, label_smoothing=smoothing, reduction="none"
        )
        tallies = {"loss": Tally.of(losses, targets.scored != IGNORED)}
        routed = self._routing(outputs, inputs) if self._balance_weight() else None
        with torch.no_grad():
            self._check(outputs, logits, targets, None if smoothing else losses, routed)
        if routed is not None:
            tallies["balance"] = self._balance(
                routed.sum(0), self._load if model.training else None
            )
        if model.training:
            # The Trainer logs the sum of these.
            loss = self._window._scale(tallies, is_a_share=True)  # type: ignore[union-attr]
        else:  # by sample, since those that were repeated to even out the ranks are dropped
            parts = [losses, (targets.scored != IGNORED).to(losses)]
            each = [own.reshape(len(own), -1).sum(1, keepdim=True) for own in parts]
            each += [] if routed is None else [routed.flatten(1).to(losses)]
            # As objects, since the ranks' batches may differ in size.
            rows = torch.cat(each, 1).detach().tolist()
            gathered = self.accelerator.gather_for_metrics(rows, use_gather_object=True)
            self._evaluated.append(torch.tensor(gathered, dtype=torch.float64).sum(0))
            loss = sum(tally.mean() for tally in tallies.values())
        self._given = loss
        return (loss, outputs) if return_outputs else loss

    @torch.no_grad()
    def _check_in_eval_mode(self, model: Any, inputs: Batch) -> None:
        """With `loss_only`, only that mode shows by which count the model divides its loss."""
        if self.args.label_smoothing_factor or self._balance_weight():
            raise ValueError(
                "ExactLossMixin needs the logits for label smoothing and for the balancing loss. "
                "Call mask_model without loss_only."
            )
        rows, modes = inputs["labels"].shape[:1], {part: part.training for part in model.modules()}
        few = {k: v[:2] if getattr(v, "shape", ())[:1] == rows else v for k, v in inputs.items()}
        targets = self._targets(few)
        try:
            outputs = model.eval()(**{**few, "labels": targets.for_the_model})
        finally:
            for part, is_training in modes.items():
                part.train(is_training)
        self._check(outputs, self._logits_in(outputs, targets), targets, None, None)
        self._knows_the_loss = True

    def _of_the_stated_loss(self, outputs: Any, targets: Targets) -> Tensor:
        if count_terms(outputs["loss"]) > 1:
            raise self._refusal(outputs, "it adds a term to the cross-entropy of its logits")
        count = targets.are_the_models.sum()
        tally = Tally(outputs["loss"].float().where(count > 0, 0) * count, count)
        return self._window._scale({"loss": tally}, is_a_share=True)  # type: ignore[union-attr]

    def _logits_in(self, outputs: Any, targets: Targets) -> Tensor:
        if (logits := outputs.get("logits") if isinstance(outputs, Mapping) else None) is None:
            raise ValueError("ExactLossMixin needs the model to return its logits by that name.")
        if logits.ndim == 2 and targets.scored.shape == (len(logits), 1):  # one class for each
            logits = logits[:, None]
        return targets.own_part(logits)

    def _as_the_model_rounds(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean of the rounded losses: as torch sums them, and as a captured graph does."""
        labels = labels.flatten()
        with self.accelerator.autocast():
            if torch.is_autocast_enabled(logits.device.type):  # accelerate has made them float32
                logits = logits.to(torch.get_autocast_dtype(logits.device.type))
            each = F.cross_entropy(logits.flatten(0, -2), labels, reduction="none")
        by_torch = F.nll_loss(-each[:, None], labels.clamp_max(0))
        return torch.stack([by_torch, Tally.of(each, labels != IGNORED).mean()])

    def _check(
        self,
        outputs: Any,
        logits: Tensor,
        targets: Targets,
        losses: Tensor | None,
        routed: Tensor | None,
    ) -> None:
        """A model takes its cross-entropy in float32, or in the arithmetic of its logits.

        In half precision a small term rounds away in the value, but not in the gradient.
        """
        if (stated := outputs.get("loss")) is None:
            return
        if stated.dtype.itemsize < 4 and stated.requires_grad:
            if count_terms(stated) > 1 + (routed is not None):
                raise self._refusal(outputs, "it adds a term to the cross-entropy of its logits")
            self._narrow_losses += 1
        if losses is None:
            losses = masked_cross_entropy(logits, targets.scored, reduction="none")
        tally, stated = Tally.of(losses, targets.are_the_models), stated.mean()
        balance = 0 if routed is None else self._balance(routed.sum(0), None).mean()
        ours = tally.mean() + balance
        slack = max(2e-5, torch.finfo(stated.dtype).eps / 2) * stated.abs().clamp_min(1)
        if routed is not None:
            slack = slack + 4 * torch.finfo(outputs["router_logits"][0].dtype).eps * balance
        is_other = ((stated - ours).abs() > slack) & (tally.weight > 0) & stated.isfinite()
        if logits.dtype.itemsize < 4 or self.accelerator.native_amp:
            labels = targets.scored.where(targets.are_the_models, IGNORED)
            rounded = self._as_the_model_rounds(logits, labels) + balance
            is_other &= ((stated - rounded).abs() > slack).all()
        if is_other:  # the one wait
            raise self._refusal(
                outputs,
                f"it is {float(stated):.6g}, where the cross-entropy of its logits gives "
                f"{float(ours):.6g}",
            )

    def _refusal(self, outputs: Any, cause: str) -> ValueError:
        others = [name for name in outputs if name.endswith("_loss")]
        return ValueError(
            f"ExactLossMixin cannot average the loss of {type(self.model).__name__}: {cause}. "
            f"Its other losses are {others}. Use counted_windows, with one term for each."
        )

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        before = len(self._evaluated)
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        if loss is not None and len(self._evaluated) == before:  # as with predict_with_generate
            with torch.no_grad(), self.compute_loss_context_manager():  # type: ignore[attr-defined]
                loss = self.compute_loss(model, self._prepare_inputs(inputs))  # type: ignore[attr-defined]
        return loss, *rest

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._evaluated = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)  # type: ignore[misc]
        if self._evaluated:
            sums = torch.stack(self._evaluated).sum(0)
            loss = sums[0] / sums[1]  # which is NaN without a label, as the Trainer's own is
            loss += self._balance(sums[2:].view(3, -1), None).mean() if len(sums) > 2 else 0
            output.metrics[f"{metric_key_prefix}_loss"] = float(loss)
        return output
