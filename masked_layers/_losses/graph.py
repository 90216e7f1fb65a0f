"""Looking at a loss's autograd graph."""

from torch import Tensor


def reaches_leaves_only_through(loss: Tensor, gate: Tensor) -> bool:
    """Whether every gradient of `loss` passes through `gate`.

    The walk stops at `gate`, so it visits only the few operations that were applied after it.
    """
    pending, seen = [loss.grad_fn], {None, gate.grad_fn}
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        inputs = [source for source, _ in node.next_functions]
        if not inputs:
            return False
        # DDP passes all of a step's outputs through one node, which does not mix them.
        if not ("DDPSink" in node.name() and gate.grad_fn in inputs):
            pending.extend(inputs)
    return True
