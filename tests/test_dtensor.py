"""A DTensor gives the right result, or a refusal that names it."""

import pytest
import torch

from .operations import OPERATIONS, batch, expected
from .ranks import run_ranks


def verdicts(rank, size):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, found = init_device_mesh("cpu", (size,)), {}
    for operation in OPERATIONS:
        x, mask, _ = batch()
        try:
            sharded = [distribute_tensor(tensor, mesh, [Shard(1)]) for tensor in (x, mask)]
            result = operation.build()(*sharded).full_tensor()
            is_right = torch.allclose(result.double(), expected(operation, x, mask).double())
            found[operation.name] = "right" if is_right else "wrong"
        except TypeError as error:
            found[operation.name] = "refused" if "full_tensor" in str(error) else str(error)
    return found


@pytest.mark.heavy
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its DTensor has no flip, which we test with")
def test_every_operation_on_a_sharded_length(tmp_path):
    found = run_ranks(verdicts, 2, tmp_path)[0]
    assert set(found.values()) == {"right", "refused"}, found
    for name in ("masked_mean", "masked_softmax", "masked_pool:position_weighted", "Tally"):
        assert found[name] == "right"
