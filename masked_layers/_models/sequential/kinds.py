"""The kinds of torch's layers."""

from typing import Any

from torch import nn


def of_each_rank(name: str) -> tuple[type[nn.Module], ...]:
    return tuple(getattr(nn, f"{name}{rank}d") for rank in (1, 2, 3))


CONVOLUTIONS = (*of_each_rank("Conv"), *of_each_rank("ConvTranspose"))
MAX_POOLS, AVERAGE_POOLS = of_each_rank("MaxPool"), of_each_rank("AvgPool")
POWER_POOLS, ADAPTIVE_MAX_POOLS = of_each_rank("LPPool"), of_each_rank("AdaptiveMaxPool")
ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
# They treat each position by itself, but look for the channels on axis 1.
BY_CHANNEL = (nn.PReLU, nn.FeatureAlphaDropout, nn.ChannelShuffle, *of_each_rank("Dropout"))
_POINTWISE = (
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Hardswish, nn.Hardtanh),
)


def is_stock(layer: nn.Module, kind: Any) -> bool:
    """Whether it is of that kind, with torch's own forward."""
    return (
        isinstance(layer, kind)
        and type(layer).forward.__module__.startswith("torch.nn.")
        and "forward" not in layer.__dict__
    )


def is_pointwise(layer: nn.Module) -> bool:
    return is_stock(layer, _POINTWISE)
