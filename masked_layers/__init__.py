"""Masked reductions, pooling, norms and losses that depend on the included entries only."""

from . import _stored, structure, tensor_utils
from ._audit.audit import assert_padding_invariant, audit_padding
from ._audit.report import PaddingReport
from ._batching import LengthBatchSampler
from ._functional.attention import masked_attention
from ._functional.masks import lengths_to_mask, pair_mask, segment_ids
from ._functional.order import masked_amax, masked_amin, masked_argmax, masked_argmin, masked_median
from ._functional.packing import fill_padding, pad_sequences, repad, unpad, unpad_sequences
from ._functional.patterns import masked_reduce
from ._functional.pooling import masked_pool
from ._functional.products import masked_norm, masked_prod
from ._functional.ranks import masked_quantile, masked_topk
from ._functional.reductions import masked_mean, masked_reductions, masked_sum
from ._functional.scans import fill_forward, masked_cumsum
from ._functional.segments import masked_segment_pool
from ._functional.softmax import masked_log_softmax, masked_logsumexp, masked_softmax
from ._functional.statistics import masked_center, masked_standardize, masked_std, masked_var
from ._kernels.config import show_config, use_kernels
from ._losses.averaging import GradientAverager
from ._losses.counted import counted_windows, window_scales
from ._losses.cross_entropy import masked_cross_entropy, masked_linear_cross_entropy
from ._losses.elementwise import (
    masked_binary_cross_entropy_with_logits,
    masked_huber_loss,
    masked_l1_loss,
    masked_mse_loss,
)
from ._losses.tally import Tally, average_loss
from ._models.in_place import explain_masking, mask_model, unmask_model
from ._models.sequential.container import MaskedSequential
from ._models.sliding.placement import window_mask
from ._models.vmap import masked_vmap
from ._nn.normalization import MaskedBatchNorm, MaskedGroupNorm, MaskedInstanceNorm
from ._nn.pooling import MaskedAttentionPool, MaskedPool
from ._nn.reductions import MaskedMean, MaskedReduce, MaskedSum

__version__ = "0.6.0"

_stored.register_old_paths()

__all__ = [
    "GradientAverager",
    "LengthBatchSampler",
    "MaskedAttentionPool",
    "MaskedBatchNorm",
    "MaskedGroupNorm",
    "MaskedInstanceNorm",
    "MaskedMean",
    "MaskedPool",
    "MaskedReduce",
    "MaskedSequential",
    "MaskedSum",
    "PaddingReport",
    "Tally",
    "assert_padding_invariant",
    "audit_padding",
    "average_loss",
    "counted_windows",
    "explain_masking",
    "fill_forward",
    "fill_padding",
    "lengths_to_mask",
    "mask_model",
    "masked_amax",
    "masked_amin",
    "masked_argmax",
    "masked_argmin",
    "masked_attention",
    "masked_binary_cross_entropy_with_logits",
    "masked_center",
    "masked_cross_entropy",
    "masked_cumsum",
    "masked_huber_loss",
    "masked_l1_loss",
    "masked_linear_cross_entropy",
    "masked_log_softmax",
    "masked_logsumexp",
    "masked_mean",
    "masked_median",
    "masked_mse_loss",
    "masked_norm",
    "masked_pool",
    "masked_prod",
    "masked_quantile",
    "masked_reduce",
    "masked_reductions",
    "masked_segment_pool",
    "masked_softmax",
    "masked_standardize",
    "masked_std",
    "masked_sum",
    "masked_topk",
    "masked_var",
    "masked_vmap",
    "pad_sequences",
    "pair_mask",
    "repad",
    "segment_ids",
    "show_config",
    "structure",
    "tensor_utils",
    "unmask_model",
    "unpad",
    "unpad_sequences",
    "use_kernels",
    "window_mask",
    "window_scales",
]
