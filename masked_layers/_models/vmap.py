"""A model of one sample, as a module for padded batches."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._core import runtime
from .._core.checks import check_flag
from .calls import holes
from .calls.containers import closed, opened
from .calls.declaration import Arguments, MaskMeans, Masks, names_in, parse
from .calls.documents import numbers_in
from .calls.samples import Samples, Terms, of_documents
from .explanation import Ledger, Route
from .trust import ranks
from .trust.norms import has_batch_statistics
from .trust.rehearsal import ModelError

if TYPE_CHECKING:
    from .graph.learning import Graphs
    from .graph.plans import Plan


def masked_vmap(
    model: Callable[..., Any],
    masks: Masks,
    *,
    mask_means: MaskMeans = "included",
    fullgraph: bool = False,
) -> "MaskedVmap":
    """A module that gives each sample of a padded batch what `model` gives it without padding.

    Its meaning is a loop: cut each sample's padding off, call `model` on it as a batch of one, and
    pad the results. To be fast, it captures the model once with symbolic lengths, and rewrites that
    graph for the batch. Batch norm in training uses the included positions of the whole batch.

    Args:
        model: A module or a function. Its parameters are shared, not copied.
        masks: For each mask's argument name, the inputs that it covers and their padded axis or
            axes, as in `{"mask": {"x": 1}}`. Other tensors are cut along their first axis, or
            shared if that has size 1. A mask that `model` does not take is added as a keyword.
        mask_means: How the masks read: "included" (true includes), "padding" (true excludes),
            "lengths" (integers `[N]`), "fractions" (`[N]`, as shares of the padded width), or
            "documents" (0 is padding, and each run of another number is a sample).
        fullgraph: Whether a model that cannot be captured is an error. Otherwise it runs in the
            loop, with one warning that gives the cause.

    Returns:
        A module that returns `(outputs, output_masks)`. Excluded outputs are 0, and each mask is
        bool and broadcasts to its output. Its method `capture` gives a module that exports.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv1d(1, 2, 3, stride=2), nn.GroupNorm(1, 2))
        >>> x = torch.randn(2, 1, 9)
        >>> y, mask = masked_vmap(model, {"mask": {"input": 2}})(x, mask=lengths_to_mask([9, 6]))
        >>> mask.sum(2).flatten(), torch.allclose(y[1:, :, :2], model(x[1:, :, :6]), atol=1e-5)
        (tensor([4, 2]), True)
    """
    return MaskedVmap(model, masks, mask_means, fullgraph)


_without_holes = runtime.uncompiled(holes.without_holes)


@dataclass
class _Prepared:
    model: Any
    arguments: Arguments
    graphs: "Graphs"
    ledger: Ledger
    warned: set[str] = field(default_factory=set)


class MaskedVmap(nn.Module):
    """Pickles name this class. They hold no graph."""

    def __init__(self, model: Any, masks: Masks, means: MaskMeans, fullgraph: bool) -> None:
        super().__init__()
        if not callable(model) or isinstance(model, type):
            raise TypeError(f"model must be a module or a function, got {model!r:.60}.")
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(
            model, "_orig_mod"
        ):
            raise TypeError(
                f"Call masked_vmap before wrapping the model in {type(model).__name__}."
            )
        check_flag("fullgraph", fullgraph)
        self.model, self.mask_means, self.fullgraph = model, means, fullgraph
        self.masks = parse(masks, means, self._forward())
        if isinstance(owner := getattr(model, "__self__", None), nn.Module):
            self.owner = owner  # so that a method's parameters are this module's
        self.training = getattr(model if owner is None else owner, "training", True)
        self._prepared: _Prepared | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None}

    def extra_repr(self) -> str:
        return f"masks={self.masks}"

    def _forward(self) -> Callable[..., Any]:
        return self.model.forward if isinstance(self.model, nn.Module) else self.model

    @property
    def ledger(self) -> Ledger:
        return self._prepared.ledger if self._prepared else Ledger()

    def _parts(self) -> _Prepared:
        if self._prepared is None or self._prepared.model is not self.model:
            from .graph.building import Purpose  # with its tables, which most programs never need
            from .graph.learning import Graphs

            graphs = Graphs(self.model, Purpose(), ledger := Ledger(), is_insistent=self.fullgraph)
            arguments = Arguments(self._forward(), self.masks)
            self._prepared = _Prepared(self.model, arguments, graphs, ledger)
        return self._prepared

    def _samples(self, args: Any, kwargs: Any, is_for_capture: bool = False) -> Samples:
        arguments = self._parts().arguments
        given = opened(arguments.bind(args, kwargs), names_in(self.masks))
        if runtime.is_exporting() or any(getattr(x, "is_meta", 0) for x in given.values()):
            raise RuntimeError(
                "masked_vmap reads the masks to choose a graph. For export and the meta device, "
                "use the module that its method capture returns for a real batch."
            )
        _check_names(given, self.masks)
        terms, name = (
            Terms(self.masks, self.mask_means, len(args), arguments.added),
            next(iter(self.masks)),
        )
        if self.mask_means != "documents" or given.get(name) is None:
            samples = Samples(given, terms)
        elif is_for_capture:
            raise ValueError('capture does not take mask_means="documents". Pad the documents.')
        else:
            samples = of_documents(given, terms, numbers_in(name, given[name]))
        _check_objects(samples)
        holes.check_holes(samples, may_pass=not is_for_capture)
        return samples

    def _prepare(self, args: Any, kwargs: Any, is_compiled: bool) -> Callable[[], tuple[Any, Any]]:
        with self._parts().ledger.call():
            samples = self._samples(args, kwargs)
            if not samples.holed():
                return self._prepare_route(samples, is_compiled and not samples.terms.documents)
            run = self._prepare_route(holes.with_masks_as_inputs(samples), is_compiled)
        return lambda: _without_holes(samples, *run())

    def _prepare_route(self, samples: Samples, is_compiled: bool) -> Callable[[], tuple[Any, Any]]:
        from .graph.results import prepare_with_masks
        from .graph.running import with_values_read

        parts = self._parts()
        try:
            plan = with_values_read(parts.graphs, parts.graphs.plan(samples, is_compiled), samples)
        except ModelError as error:
            raise error.cause from None
        if plan.refusal or len(plan.parts) > 1 or parts.graphs.records.keeps_changing:
            self._allow(plan, samples)
        route: Route = "graph" if plan.refusal is None else "loop"
        parts.ledger.report(route, plan.refusal, samples, plan, parts.graphs.records)
        run = prepare_with_masks(parts.model, samples, plan, is_compiled)
        return runtime.uncompiled(run) if samples.terms.documents else run

    def _allow(self, plan: "Plan", samples: Samples) -> None:
        """For anything but one steady graph."""
        refusal, reach, graphs = plan.refusal, plan.known.reach, self._parts().graphs.records
        if plan.looped and reach.is_sharded():
            raise RuntimeError(ranks.NO_LOOP)
        is_mixing = any(part.graph.mixes_samples for part in plan.parts)
        is_mixing |= bool(plan.looped) and has_batch_statistics(
            part for module in reach.called for part in module.modules()
        )
        if is_mixing and len(samples.alive()) > 1 and (plan.looped or len(plan.parts) > 1):
            raise RuntimeError(
                "Batch norm in training needs all samples in one graph, but masked_vmap has none "
                f"for this batch: {refusal or plan.why_several(samples)}. Put the norms in eval "
                "mode, or use mask_model."
            )
        if refusal is not None and self.fullgraph:
            raise RuntimeError(
                f"masked_vmap cannot capture the model: {refusal}. Without fullgraph=True it runs "
                "on each sample in turn."
            )
        if refusal is not None:
            message = "masked_vmap runs the model on each sample in turn, which is right but slower"
            self._warn(refusal.line or refusal.reason, f"{message}: {refusal}.")
        elif graphs.keeps_changing:
            message = "masked_vmap has to capture the model again and again, which is slow"
            self._warn(
                message, f"{message}: {graphs.keeps_changing} keeps changing. Make it a tensor."
            )

    def _warn(self, key: str, message: str) -> None:
        if key not in (warned := self._parts().warned):
            warned.add(key)
            warnings.warn(message, stacklevel=2)

    _prepare_uncompiled = runtime.uncompiled(_prepare)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if torch.compiler.is_compiling():  # the compiler gets the graph, and not the choice of it
            return self._prepare_uncompiled(args, kwargs, True)()
        return self._prepare(args, kwargs, False)()

    def capture(self, *args: Any, **kwargs: Any) -> nn.Module:
        """A module of plain torch calls for this form of call, at any batch size and length.

        It runs under `torch.compile(fullgraph=True)`, `torch.export` and ONNX, and shares the
        model's parameters. Its `shortest` and `longest` give the lengths that it serves, by mask. A
        model that has no single graph raises a `RuntimeError` with the cause and its line.
        """
        from .graph.export.portable import Call, capture_portable

        call = Call(self.masks, self.mask_means, len(args))
        return capture_portable(
            self.model, call, dict(closed(self._samples(args, kwargs, is_for_capture=True).given))
        )


def _check_names(given: Mapping[str, Any], masks: Masks) -> None:
    for name, covered in masks.items():
        present = [own for own in covered if given.get(own) is not None]
        if present and name not in given:
            raise TypeError(
                f"The call has {present[0]}, but not its mask {name}. Pass {name}=None if "
                "nothing is padded."
            )
        if given.get(name) is not None and not present:
            raise TypeError(
                f"masks says that {name} covers {list(covered)}, but the call has only "
                f"{list(given)}. Correct the names in masks."
            )


def _check_objects(samples: Samples) -> None:
    for name, value in samples.objects.items():
        raise TypeError(
            f"masked_vmap cannot cut {name}, which holds a {type(value).__name__}, into samples. "
            "Pass tensors, name its entries with dots, or give it to the model inside a function "
            "of your own."
        )
