"""A model of one sample, as a module for padded batches."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._core import runtime
from .._core.checks import check_flag
from .shared.declaration import Arguments, MaskMeans, Masks, parse
from .shared.samples import Samples

if TYPE_CHECKING:
    from .graph.runner import Runner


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
            "lengths" (integers `[N]`), or "fractions" (`[N]`, as shares of the padded width).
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
        self._prepared: tuple[Any, Arguments, Runner] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None}

    def extra_repr(self) -> str:
        return f"masks={self.masks}"

    def _forward(self) -> Callable[..., Any]:
        return self.model.forward if isinstance(self.model, nn.Module) else self.model

    def _parts(self) -> tuple[Any, Arguments, "Runner"]:
        model = self.model
        if self._prepared is None or self._prepared[0] is not model:
            from .graph.runner import Runner  # with its tables, which most programs never need

            self._prepared = model, Arguments(self._forward(), self.masks), Runner(self.fullgraph)
        return self._prepared

    def _samples(self, args: Any, kwargs: Any) -> Samples:
        arguments = self._parts()[1]
        given = arguments.bind(args, kwargs)
        if runtime.is_exporting() or any(getattr(x, "is_meta", 0) for x in given.values()):
            raise RuntimeError(
                "masked_vmap reads the masks to choose a graph. For export and the meta device, "
                "use the module that its method capture returns for a real batch."
            )
        return Samples(given, len(args), self.masks, self.mask_means, arguments.added)

    def _prepare(self, args: Any, kwargs: Any, is_compiled: bool) -> Callable[[], tuple[Any, Any]]:
        model, _, runner = self._parts()
        return runner.prepare(model, self._samples(args, kwargs), is_compiled)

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
        return capture_portable(self.model, call, dict(self._samples(args, kwargs).given))
