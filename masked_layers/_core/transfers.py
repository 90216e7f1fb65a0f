"""Moving tensors between the host and an accelerator."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, without making the host wait where that is safe.

    A copy to the host has to end before it is read. So does one to an Apple GPU, which reads its
    source late, when that may have been freed. CUDA takes its source at once.
    """
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")
