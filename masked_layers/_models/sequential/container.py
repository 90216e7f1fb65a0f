"""A container that carries a mask through torch's own layers."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.alignment import (
    as_bool,
    check_device,
    including_all,
    is_known_to_include_all,
    starts_alike,
    with_rank,
)
from ..._core.checks import check_flag, check_values
from ..._core.runtime import (
    BatchNorm,
    InstanceNorm,
    at_trace_time,
    has_forward_hooks,
    has_hooks,
    has_values,
    is_compiling,
    is_eager_in_reverse_mode,
    is_exporting,
    is_free_to_read,
    may_pass_modules_at_trace_time,
)
from ..._functional import normalization
from ..._functional.costs import costs_on
from ..._nn.normalization import MaskedBatchNorm, MaskedGroupNorm, MaskedInstanceNorm
from ..._nn.pooling import MaskedAttentionPool, MaskedPool
from ..._nn.reductions import MaskedMean, MaskedReduce, MaskedSum
from ..sliding import placement, resizing
from ..sliding.cropped import convolve_each
from ..sliding.recurrent import recur, recur_layer_in_steps
from ..sliding.spans import fill, find_holes, find_spans, starts_at_zero
from ..sliding.windows import Window, per_axis, transposed, windows_of
from . import other_layers
from .kinds import (
    ADAPTIVE_MAX_POOLS,
    ATTENTION,
    AVERAGE_POOLS,
    BY_CHANNEL,
    CONVOLUTIONS,
    MAX_POOLS,
    POWER_POOLS,
    is_pointwise,
    is_stock,
    of_each_rank,
)
from .positionwise import is_positionwise
from .rowwise import is_rowwise, run_rowwise
from .unpadded import run_unpadded, takes_samples

Masked = tuple[Tensor, Tensor]


class MaskedSequential(nn.Sequential):
    """`nn.Sequential` for padded input: each sample gets what it would get without its padding.

    It masks torch's convolutions, padding layers, pools, norms, RNNs, upsampling and transformer
    encoders, and passes the mask to layers whose `forward` takes a `mask`. On the CPU it leaves the
    padding out of the arithmetic where that saves time.

    Call it with `x` `[N, C, *]` and a mask `[N, *]`, which may cover only the first of those axes.
    It returns the output, which is 0 where excluded, and its bool mask.

    Args:
        channels_last: Whether `x` and the output are `[N, *, C]`. Linear, LayerNorm, RMSNorm, a
            first Embedding and your own layers then get that order, and the others are turned.

    Example:
        >>> block = MaskedSequential(torch.nn.Conv1d(3, 8, 3, stride=2), torch.nn.BatchNorm1d(8))
        >>> y, mask = block(torch.randn(2, 3, 40), lengths_to_mask([40, 21]))
        >>> y.shape, mask.sum(1)
        (torch.Size([2, 8, 19]), tensor([19, 10]))
    """

    channels_last = False  # for a pickle that was made before there was the option

    def __init__(self, *layers: Any, channels_last: bool = False) -> None:
        check_flag("channels_last", channels_last)
        super().__init__(*layers)
        self.channels_last = channels_last

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if isinstance(index, slice):
            part.channels_last = self.channels_last  # type: ignore[assignment]
        return part

    def extra_repr(self) -> str:
        return "channels_last=True" if self.channels_last else ""

    def forward(self, x: Tensor, mask: Tensor | None) -> Masked:  # type: ignore[override]
        check_values("x", x, min_rank=2)
        given = x.shape
        if self.channels_last:
            takes_ids = any(is_stock(layer, nn.Embedding) for layer in _flattened(self)[:1])
            x = x.unsqueeze(1) if takes_ids else x.movedim(-1, 1)
        if mask is None:  # of size 1, so that no layer has anything to mask
            y, kept = _run_all(self, x, including_all(x), True)
            returned = kept.squeeze(1).expand(y.shape[0], *y.shape[2:])
        else:
            y, kept = _run_all(self, x, self._lined_up(mask, x, given), False)
            returned = kept.squeeze(1)
            for _ in range(returned.ndim - mask.ndim):
                returned = returned.any(-1)
        return y.movedim(1, -1) if self.channels_last else y, returned

    def _lined_up(self, mask: Tensor, x: Tensor, given: torch.Size) -> Tensor:
        check_values("mask", mask)
        check_device("mask", mask, x)
        wanted = (x.shape[0], *x.shape[2:])
        if mask.ndim > len(wanted) or not starts_alike(mask.shape, wanted):
            form, other = ("[N, *, C]", False) if self.channels_last else ("[N, C, *]", True)
            raise ValueError(
                f"mask must be [N, *] = {list(wanted)}, or its leading axes, for x {form} of "
                f"shape {list(given)}, got {list(mask.shape)}. For the other order of axes, pass "
                f"channels_last={other}. For a mask over the last of two axes, pass mask[:, None]."
            )
        if mask.dtype != torch.bool and has_values(mask) and _reads_the_mask(self):
            as_bool(mask.cpu())  # which raises, where an accelerator's assertion would be fatal
        return with_rank(as_bool(mask).expand(x.shape[0], *mask.shape[1:]).unsqueeze(1), x.ndim)


def _reads_the_mask(block: nn.Sequential) -> bool:
    """Whether a layer copies the mask to the host in any case."""
    return any(_find_rule(layer) in (_recur, _by_a_route) for layer in _flattened(block))


def _flattened(layers: Iterable[nn.Module]) -> list[nn.Module]:
    flat: list[nn.Module] = []
    for layer in layers:
        is_container = is_stock(layer, nn.Sequential) and not has_forward_hooks(layer)
        flat += _flattened(layer) if is_container else [layer]  # type: ignore[arg-type]
    return flat


def _leading(layers: list[nn.Module], belongs: Callable[[nn.Module], bool]) -> list[nn.Module]:
    run: list[nn.Module] = []
    for layer in layers:
        if not belongs(layer):
            break
        run.append(layer)
    return run


def _run_all(block: "MaskedSequential", x: Tensor, mask: Tensor, is_clean: bool) -> Masked:
    """On `[N, C, *]`. `is_clean` says that `x` is 0 where excluded, which spares a pass."""
    layers, is_finite, is_last = _flattened(block), is_clean, block.channels_last
    can_look = has_values(mask) and not is_known_to_include_all(mask)
    while layers:
        run, y = layers[:1], None
        if is_rowwise(layers[0], is_last):
            run = _leading(layers, lambda layer: is_rowwise(layer, is_last) or is_pointwise(layer))
            y = run_rowwise(run, x.movedim(1, -1), mask[:, 0]).movedim(-1, 1)
        elif can_look and is_stock(layers[0], nn.Conv1d) and takes_samples(layers[0]):
            run = _leading(layers, takes_samples)
            y, mask = run_unpadded(run, x, mask) or (None, mask)
        if y is not None:
            x, is_clean = y, True
        else:
            for layer in run:
                x, mask, is_clean = _run_one(layer, x, mask, is_clean, is_finite, is_last)
                is_finite = True
        layers, is_finite = layers[len(run) :], True
    return x if is_clean else fill(x, mask), mask


def _run_one(
    layer: nn.Module, x: Tensor, mask: Tensor, is_clean: bool, is_finite: bool, is_last: bool
) -> tuple[Tensor, Tensor, bool]:
    if is_stock(layer, CONVOLUTIONS):
        return *_convolve(layer, x, mask, is_clean), False
    if is_last and is_stock(layer, nn.Embedding):
        return layer(fill(x, mask)[:, 0]).movedim(-1, 1), mask, False
    rule, is_turned = _find_rule(layer), is_last and not isinstance(layer, BY_CHANNEL)
    may_try = rule is _by_a_route and not has_values(mask) and may_pass_modules_at_trace_time()
    if may_try and _needs_no_mask(layer, x, mask, is_turned):
        rule = None
    if rule is _by_a_route or rule is _with_mask or rule is _ours or rule is _reduce:
        return *rule(layer, x, mask, is_last), True
    if rule is not None:
        return *rule(layer, x, mask), True
    # NaN would reach its parameters' gradients.
    return *_as_it_is(layer, x if is_finite else fill(x, mask), mask, is_turned), False


@at_trace_time
def _needs_no_mask(layer: nn.Module, x: Tensor, mask: Tensor, is_turned: bool) -> bool:
    if any(isinstance(part, _MIXING) for part in layer.modules()):
        return False
    return is_positionwise(partial(_as_it_is, is_turned=is_turned), layer, x, mask)


def _turned(run: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
    """Something that takes and gives `[N, *, C]`, as if it took and gave `[N, C, *]`."""

    def back(y: Any) -> Any:
        return y.movedim(-1, 1) if isinstance(y, Tensor) and y.ndim > 2 else y

    def turned(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = run(x.movedim(1, -1), *args, **kwargs)
        return (back(result[0]), *result[1:]) if isinstance(result, tuple) else back(result)

    return turned if is_last else run


def _rank(layer: nn.Module, x: Tensor) -> int:
    """The number of window axes, which a layer named for fewer would take from the end."""
    for rank in (1, 2, 3):
        # All but `object`, whose name torch 2.6 cannot compile.
        if any(kind.__name__.endswith(f"{rank}d") for kind in type(layer).__mro__[:-1]):
            if rank > x.ndim - 2:
                raise ValueError(
                    f"{type(layer).__name__} needs x [N, C, *] with {rank} more axes after C, got "
                    f"shape {list(x.shape)}."
                )
            return rank
    return x.ndim - 2


def _convolve(layer: Any, x: Tensor, mask: Tensor, is_clean: bool) -> Masked:
    options = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    windows = windows_of(_rank(layer, x), *options)
    windows = transposed(windows, layer.output_padding) if layer.transposed else windows
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    if (skipped := _convolve_each(layer, x, mask, windows, mode)) is not None:
        return skipped
    return placement.convolve(layer, x, mask, windows, mode, is_clean)


def _convolve_each(
    layer: Any, x: Tensor, mask: Tensor, windows: list[Window], mode: str
) -> Masked | None:
    """Sample by sample, for right padding, where that saves time."""
    if not (is_free_to_read(mask) and is_eager_in_reverse_mode()) or has_hooks(layer):
        return None
    is_plain = mode == "constant" and not layer.transposed and x.ndim == len(windows) + 2
    weights = layer.weight.numel()
    if (
        not is_plain
        or mask.shape[2:] != x.shape[2:]
        or weights * mask[0].numel() < 8 * costs_on(x.device).call
    ):
        return None
    spans = find_spans(mask, x.shape, range(2, x.ndim))
    if not all(map(starts_at_zero, spans.values())) or find_holes(mask, spans) is not None:
        return None
    sizes = torch.stack([span.length.flatten() for span in spans.values()], 1).tolist()
    y = convolve_each(x, sizes, layer.weight, layer.bias, windows, layer.groups)
    return None if y is None else (y, placement.Placement(mask, x.shape, windows).mask)


def _pool(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    _refuse_indices(layer)
    options = (getattr(layer, "padding", 0), getattr(layer, "dilation", 1), layer.ceil_mode)
    windows = windows_of(_rank(layer, x), layer.kernel_size, layer.stride, *options)
    if isinstance(layer, nn.MaxPool1d) and is_compiling() and not has_forward_hooks(layer):
        # torch's kernel for one axis would fix the length in the graph.
        kernel, stride, padding, dilation = (
            [first, *per_axis(own, 1)]
            for first, own in zip(
                (1, 1, 0, 1), (layer.kernel_size, layer.stride, *options), strict=False
            )
        )

        def run(x: Tensor) -> Tensor:
            y = nn.functional.max_pool2d(
                x.unsqueeze(-2), kernel, stride, padding, dilation, layer.ceil_mode
            )
            return y.squeeze(-2)

        return placement.max_pool(run, x, mask, windows)
    if isinstance(layer, MAX_POOLS):
        return placement.max_pool(layer, x, mask, windows)
    if isinstance(layer, AVERAGE_POOLS) and not getattr(layer, "divisor_override", None):
        return placement.average_pool(layer, x, mask, windows, layer.count_include_pad)
    if isinstance(layer, POWER_POOLS) and layer.ceil_mode:
        raise ValueError(f"{layer} cannot be masked with ceil_mode=True.")
    y, mask = placement.convolve(layer, x, mask, windows, "constant", False)
    return fill(y, mask), mask


def _refuse_indices(layer: nn.Module) -> None:
    if getattr(layer, "return_indices", False):
        raise ValueError(f"{layer} must not return indices: the next layer takes one tensor.")


def _adaptive_pool(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    _refuse_indices(layer)
    sizes = per_axis(layer.output_size, _rank(layer, x))
    return resizing.adaptive_pool(x, mask, sizes, isinstance(layer, ADAPTIVE_MAX_POOLS))


def _pad(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    mode = next(mode for kind, mode in _PAD_MODES if isinstance(layer, kind))
    y, mask = resizing.pad(x, mask, layer.padding, mode, getattr(layer, "value", None))
    return fill(y, mask), mask


def _upsample(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    options = (layer.scale_factor, layer.mode, layer.align_corners)
    if not (factors := resizing.upsampling_factors(x.ndim - 2, *options)):
        raise ValueError(
            f"{layer} can be masked only with a whole scale_factor and no align_corners."
        )
    y, mask = resizing.upsample(layer, x, mask, factors)
    return fill(y, mask), mask


def _normalise(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    if isinstance(layer, nn.GroupNorm):
        affine = (layer.weight, layer.bias)
        return normalization.group_norm(x, mask, layer.num_groups, affine, layer.eps), mask
    if isinstance(layer, InstanceNorm):
        return normalization.instance_norm_of(layer, x, mask), mask
    is_synced = isinstance(layer, nn.SyncBatchNorm)
    return normalization.batch_norm_of(layer, x, mask, is_synced), mask


def _recur(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    if x.ndim != 3 or x.shape[1] != layer.input_size:
        raise ValueError(
            f"{layer} needs x [N, {layer.input_size}, L] here, whatever its batch_first, got "
            f"{list(x.shape)}. For its own layout and its final states, use mask_model."
        )
    steps = mask[:, 0].expand(-1, x.shape[2])
    if is_exporting() and not has_forward_hooks(layer):
        return recur_layer_in_steps(layer, x.mT, steps).mT, mask
    return recur(layer, x.mT, steps)[0].mT, mask


def _pool_away(layer: Any, x: Tensor, mask: Tensor) -> Masked:
    """Our pools take channels last, and leave `[N, C]`."""
    flat = mask.expand(-1, -1, *x.shape[2:]).flatten(1)
    return layer(x.flatten(2).mT, flat), flat.any(1, keepdim=True)


def _reduce(layer: Any, x: Tensor, mask: Tensor, is_last: bool) -> Masked:
    """Our reductions by `dim`. An output is included if its slice holds something."""
    axes = tuple(per_axis(layer.dim, 1)) if layer.dim is not None else (0,)
    if is_last:  # where the layer's axes lie here
        axes = tuple((0, *range(2, x.ndim), 1)[axis] for axis in axes)
    if any(axis % x.ndim < 2 for axis in axes):
        raise ValueError(f"{layer} must keep the batch and the channels of x [N, C, *] here.")
    return _turned(layer, is_last)(x, mask.movedim(1, -1) if is_last else mask), mask.long().sum(
        axes, layer.keepdim
    ) > 0


def _with_mask(layer: Any, x: Tensor, mask: Tensor, is_last: bool) -> Masked:
    result = _turned(layer, is_last)(fill(x, mask), mask=mask.squeeze(1))
    y, new = (result, mask.squeeze(1)) if isinstance(result, Tensor) else result
    y, mask = _checked(layer, y, with_rank(as_bool(new).unsqueeze(1), y.ndim))
    return fill(y, mask), mask


def _ours(layer: Any, x: Tensor, mask: Tensor, _: bool) -> Masked:
    result = _turned(layer, getattr(layer, "channels_last", False))(x, mask.squeeze(1))
    return (result, mask) if isinstance(result, Tensor) else (result[0], result[1].unsqueeze(1))


def _by_a_route(layer: nn.Module, x: Tensor, mask: Tensor, is_last: bool) -> Masked:
    run = _turned(layer, is_last and not isinstance(layer, _MIXING))
    y, new = other_layers.run_layer(layer, run, is_last, fill(x, mask), mask)
    y, mask = _checked(layer, y, mask if new is None else new)
    return fill(y, mask), mask


def _as_it_is(layer: nn.Module, x: Tensor, mask: Tensor, is_turned: bool) -> Masked:
    y = _turned(layer, is_turned)(x)
    if isinstance(y, Tensor) and y.ndim != x.ndim and all(size == 1 for size in mask.shape[1:]):
        return y, with_rank(mask.flatten(), y.ndim)  # such as Flatten after a global pool
    if isinstance(layer, nn.Flatten) and y.ndim == 2:  # a fixed length, after an adaptive pool
        return _turned(layer, is_turned)(fill(x, mask)), mask.flatten(1).any(1, keepdim=True)
    is_folded = isinstance(y, Tensor) and y.ndim == x.ndim - 1 and x.ndim == 4
    if is_folded and (mask.shape[2] == 1 or mask.shape[3] == 1):  # frequencies into channels
        return _checked(layer, y, mask.flatten(2))
    return _checked(layer, y, mask)


def _checked(layer: nn.Module, y: Any, mask: Tensor) -> Masked:
    if not (isinstance(y, Tensor) and y.ndim == mask.ndim and starts_alike(mask.shape, y.shape)):
        got = f"shape {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise ValueError(
            f"{type(layer).__name__} returned {got}, which a mask of shape "
            f"{list(mask.squeeze(1).shape)} does not fit as [N, C, *]. Give its forward a `mask` "
            "argument and return (y, mask), or end the MaskedSequential before it."
        )
    return y, mask


_PAD_MODES = (
    (of_each_rank("ConstantPad"), "constant"),
    (of_each_rank("ReflectionPad"), "reflect"),
    (of_each_rank("ReplicationPad"), "replicate"),
    (of_each_rank("CircularPad"), "circular"),
)
Rule = Callable[..., Masked]
_OURS: tuple[tuple[Any, Rule], ...] = (
    ((MaskedBatchNorm, MaskedGroupNorm, MaskedInstanceNorm, MaskedSequential), _ours),
    ((MaskedPool, MaskedAttentionPool), _pool_away),
    ((MaskedMean, MaskedSum), _reduce),
)
_CALLED: tuple[tuple[Any, Rule], ...] = (
    ((*MAX_POOLS, *AVERAGE_POOLS, *POWER_POOLS), _pool),
    ((nn.RNNBase,), _recur),
    ((nn.Upsample,), _upsample),
)
# These are computed from the layer's attributes, so one with hooks takes a route instead.
_REPLACED: tuple[tuple[Any, Rule], ...] = (
    ((BatchNorm, InstanceNorm, nn.GroupNorm), _normalise),
    ((*of_each_rank("AdaptiveAvgPool"), *ADAPTIVE_MAX_POOLS), _adaptive_pool),
    (tuple(kind for kinds, _ in _PAD_MODES for kind in kinds), _pad),
)
_MIXING = (*CONVOLUTIONS, *(kind for kinds, _ in _CALLED + _REPLACED for kind in kinds))
_ALONG_AN_AXIS = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Sequential)
_UNMASKABLE = (
    *(MaskedReduce, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d, *of_each_rank("MaxUnpool")),
    *ATTENTION,  # with a forward of their own
)


def _find_rule(layer: nn.Module) -> Rule | None:
    if isinstance(layer, _UNMASKABLE):
        raise TypeError(
            f"MaskedSequential cannot mask a {type(layer).__name__}. Call it afterwards, with the "
            "mask that MaskedSequential returns."
        )
    for kinds, rule in _OURS:
        if isinstance(layer, kinds):
            return rule
    for kinds, rule in _CALLED + (() if has_forward_hooks(layer) else _REPLACED):
        if is_stock(layer, kinds):
            return rule
    forward = type(layer).forward
    if not is_stock(layer, nn.Module) and "mask" in inspect.signature(forward).parameters:
        return _with_mask
    if any(isinstance(part, _MIXING) for part in layer.modules()):
        return _by_a_route
    is_harmless = is_stock(layer, nn.Module) and not isinstance(layer, _ALONG_AN_AXIS)
    return None if is_harmless else _by_a_route


def masked_by_rule(model: nn.Module) -> list[nn.Module]:
    """torch's layers that stand in a `MaskedSequential` of the model, and are masked by it."""
    found: list[nn.Module] = []
    waiting: list[Any] = [part for part in model.modules() if isinstance(part, MaskedSequential)]
    while waiting:
        for layer in waiting.pop():
            if is_stock(layer, (nn.Sequential, *_MIXING)):
                found.append(layer)
            if is_stock(layer, nn.Sequential):
                waiting.append(layer)
    return found
