"""Norm layers with the arguments and state of their `torch.nn` twins."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import as_size, check_flag, check_non_negative
from .._core.collectives import ProcessGroup
from .._core.runtime import InstanceNorm, load_own_state
from .._functional.normalization import (
    align_channels_first,
    batch_norm_of,
    group_norm,
    instance_norm_of,
)

Device = torch.device | str | None


_STARTS = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


class _AffineNorm(nn.Module):
    """A per-channel weight and bias after normalising."""

    weight: Any
    bias: Any

    def __init__(
        self,
        channels: int,
        eps: float,
        affine: bool,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)  # a twin of torch's may come next, with other arguments
        check_non_negative("eps", eps)
        check_flag("affine", affine)
        check_flag("bias", bias)
        self.eps, self.affine = eps, affine
        ones = torch.ones(channels, device=device, dtype=dtype)
        self.register_parameter("weight", nn.Parameter(ones) if affine else None)
        self.register_parameter("bias", nn.Parameter(ones * 0) if affine and bias else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        """Initialise what `from_pretrained` leaves as bare memory in a layer that it does not know.

        It builds on the meta device, assigns each tensor, flags those that it has loaded, and
        flags the layer once it has initialised the rest.
        """
        if name in _STARTS and getattr(getattr(self, name, None), "is_meta", False):
            vars(self).setdefault("_assigned", set()).add(name)
        elif name == "_is_hf_initialized":
            for assigned in vars(self).pop("_assigned", ()):
                tensor = getattr(self, assigned)
                if tensor is not None and not getattr(tensor, "_is_hf_initialized", False):
                    tensor.detach().fill_(_STARTS[assigned])
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        load_own_state(self, *arguments)
        vars(self).pop("_assigned", None)


class _RunningNorm(_AffineNorm):
    """Adds running statistics."""

    _version = 2  # as torch's layers, whose version 1 had no num_batches_tracked
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        track_running_stats: bool,
        device: Device,
        dtype: torch.dtype | None,
        bias: bool,
    ) -> None:
        num_features = as_size("num_features", num_features)
        check_flag("track_running_stats", track_running_stats)
        if momentum is not None:
            check_non_negative("momentum", momentum)
            if momentum > 1:
                raise ValueError(f"momentum must lie in [0, 1] or be None, got {momentum}.")
        super().__init__(num_features, eps, affine, bias, device, dtype)
        self.num_features, self.momentum = num_features, momentum
        self.track_running_stats = track_running_stats
        buffers = {
            "running_mean": torch.zeros(num_features, device=device, dtype=dtype),
            "running_var": torch.ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": torch.zeros((), device=device, dtype=torch.int64),
        }
        for name, start in buffers.items():
            self.register_buffer(name, start if track_running_stats else None)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        if self.track_running_stats and metadata.get("version", 1) < 2:
            own = self.num_batches_tracked
            state_dict.setdefault(
                f"{prefix}num_batches_tracked", torch.tensor(0) if own.is_meta else own
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={self.affine}, track_running_stats={self.track_running_stats}"
        )


class MaskedBatchNorm(_RunningNorm):
    """Batch norm over the included positions: `layer(x, mask)` for `[N, C, *]` and `[N, *]`.

    It has the arguments and state dict of `nn.BatchNorm1d`, `2d` and `3d`. Excluded positions
    come out as 0. A batch with fewer than two included positions leaves the running statistics
    and `num_batches_tracked` alone. A mask of `x`'s shape gives each channel its own positions.

    It does not derive from torch's batch norm, which `convert_sync_batchnorm` would swap for a
    layer that takes no mask. For tools that look for that class, such as `update_bn`, use
    `MaskedSequential(nn.BatchNorm1d(...))`.

    Args:
        sync: Whether training takes its statistics over all ranks, each weighed by its count.
            Every rank must then run forward and backward, even with nothing included.
        process_group: The ranks to synchronise. None means all.

    Example:
        >>> x, mask = torch.tensor([[[2.0, 4.0, 0.0, 0.0]]]), torch.tensor([[1, 1, 0, 0]])
        >>> MaskedBatchNorm(1)(x, mask).detach()
        tensor([[[-1.0000,  1.0000,  0.0000,  0.0000]]])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = False,
        process_group: ProcessGroup = None,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        )
        check_flag("sync", sync)
        if process_group is not None and not sync:
            raise ValueError("process_group has no effect with sync=False. Pass sync=True too.")
        self.sync, self.process_group = sync, process_group

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        mask = align_channels_first(x, mask, self.num_features, min_rank=2)
        return batch_norm_of(self, x, mask, self.sync)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sync={self.sync}"


class MaskedInstanceNorm(_RunningNorm, InstanceNorm):
    """Instance norm over the included positions: `layer(x, mask)` for `[N, C, *]` and `[N, *]`.

    It has the arguments and state dict of `nn.InstanceNorm1d`, `2d` and `3d`. Excluded positions
    come out as 0. Running statistics average the samples with two or more included positions.

    Example:
        >>> x, mask = torch.tensor([[[2.0, 4.0, 0.0]]]), torch.tensor([[1, 1, 0]])
        >>> MaskedInstanceNorm(1)(x, mask)
        tensor([[[-1.0000,  1.0000,  0.0000]]])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        )

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        mask = align_channels_first(x, mask, self.num_features, min_rank=3)
        return instance_norm_of(self, x, mask)


class MaskedGroupNorm(_AffineNorm, nn.GroupNorm):
    """Group norm over the included positions: `layer(x, mask)` for `[N, C, *]` and `[N, *]`.

    It has the arguments and state dict of `nn.GroupNorm`. Excluded positions come out as 0.

    Example:
        >>> x, mask = torch.tensor([[[2.0, 4.0, 0.0]]]), torch.tensor([[1, 1, 0]])
        >>> MaskedGroupNorm(1, 1)(x, mask).detach()
        tensor([[[-1.0000,  1.0000,  0.0000]]])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        num_groups = as_size("num_groups", num_groups)
        num_channels = as_size("num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"num_groups must divide num_channels, got {num_groups} and {num_channels}."
            )
        super().__init__(num_channels, eps, affine, bias, device, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        mask = align_channels_first(x, mask, self.num_channels, min_rank=2)
        return group_norm(x, mask, self.num_groups, (self.weight, self.bias), self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
