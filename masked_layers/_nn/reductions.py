"""Reductions as layers."""

from torch import Tensor, nn

from .._core.checks import Dim, check_dim, check_flag, check_non_negative
from .._functional.patterns import Reduction, check_pattern, reduce_by_pattern
from .._functional.reductions import masked_mean, masked_sum


class _Reduction(nn.Module):
    def __init__(self, dim: Dim = -1, keepdim: bool = False) -> None:
        super().__init__()
        axes = check_dim(dim)
        check_flag("keepdim", keepdim)
        self.dim = dim if isinstance(dim, int) else axes
        self.keepdim = keepdim

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}"


class MaskedSum(_Reduction):
    """`masked_sum` as a layer, called as `layer(x, mask, weights=None)`.

    Example:
        >>> MaskedSum()(torch.tensor([2.0, 4.0, 9.0]), torch.tensor([1, 1, 0]))
        tensor(6.)
    """

    def forward(self, x: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
        return masked_sum(x, mask, self.dim, self.keepdim, weights=weights)


class MaskedMean(_Reduction):
    """`masked_mean` as a layer, called as `layer(x, mask, weights=None)`.

    Example:
        >>> MaskedMean()(torch.tensor([2.0, 4.0, 9.0]), torch.tensor([1, 1, 0]))
        tensor(3.)
    """

    def __init__(self, dim: Dim = -1, keepdim: bool = False, eps: float = 1e-8) -> None:
        super().__init__(dim, keepdim)
        check_non_negative("eps", eps)
        self.eps = eps

    def forward(self, x: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
        return masked_mean(x, mask, self.dim, self.keepdim, weights=weights, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, eps={self.eps}"


class MaskedReduce(nn.Module):
    """`masked_reduce` as a layer, called as `layer(x, mask, weights=None)`.

    Example:
        >>> pool_pairs = MaskedReduce("b i j c, b i j -> b c", "mean")
        >>> pool_pairs(torch.ones(2, 5, 5, 8), pair_mask(lengths_to_mask([5, 3]))).shape
        torch.Size([2, 8])
    """

    def __init__(self, pattern: str, reduction: Reduction, **axes_lengths: int) -> None:
        super().__init__()
        axes_lengths = check_pattern(pattern, reduction, axes_lengths)
        self.pattern, self.reduction, self.axes_lengths = pattern, reduction, axes_lengths

    def forward(self, x: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
        return reduce_by_pattern(x, mask, self.pattern, self.reduction, weights, self.axes_lengths)

    def extra_repr(self) -> str:
        lengths = "".join(f", {name}={length}" for name, length in self.axes_lengths.items())
        return f"{self.pattern!r}, {self.reduction!r}{lengths}"
