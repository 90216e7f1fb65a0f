"""Whatever reads ahead, or counts a batch that gave no gradient, is right or says so."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.tuner import Tuner

import masked_layers as ml
from masked_layers.lightning import ExactLossAveraging

pytestmark = pytest.mark.every_case


def refilling(kind):
    """Batches of 1s and of 9s, and how to get the tensor from one."""
    tensor, array, box, holder = torch.zeros(4), np.zeros(4, "f"), {}, SimpleNamespace()

    def through_numpy(value):
        array[:] = value
        return array

    make, take = {
        "tensor": (lambda v: (tensor.fill_(v)[: 2 + v % 2],), lambda batch: batch[0]),
        "numpy": (through_numpy, torch.from_numpy),
        "shared": (lambda v: torch.from_numpy(through_numpy(v)), lambda batch: batch),
        "dict": (lambda v: box.update(x=tensor + v) or box, lambda batch: batch["x"]),
        "object": (lambda v: setattr(holder, "x", tensor + v) or holder, lambda batch: batch.x),
    }[kind]
    return map(make, (1, 9)), take


def gradient(batches, take=lambda batch: batch, backward=lambda loss: loss.backward()):
    w = torch.ones((), requires_grad=True)
    for window in ml.counted_windows(batches, 2, lambda batch: {"x": len(take(batch))}):
        for batch in window:
            backward(window.scale({"x": ml.Tally.of(w * take(batch), None)}))
    return w.grad


@pytest.mark.parametrize("kind", ["tensor", "numpy", "shared", "dict", "object"])
def test_a_refilled_buffer_is_an_error(kind):
    with pytest.raises(RuntimeError, match="refills one"):
        gradient(*refilling(kind))


def test_shared_memory_that_is_not_overwritten_is_fine():
    ring, constant = torch.zeros(2, 3), torch.full((3,), torch.nan)
    batches = ((ring[i].fill_(value), constant) for i, value in enumerate((1, 9)))
    assert gradient(batches, lambda batch: batch[0]) == 5
    assert gradient([torch.ones(3)] * 2) == 1


@pytest.mark.parametrize("values", [(torch.nan, 1.0), (1.0, torch.nan), (-1.0, 1.0)])
def test_a_skipped_backward_is_an_error_before_the_step(values):
    with pytest.raises(RuntimeError, match="never backpropagated"):
        gradient(torch.tensor(values)[:, None], backward=lambda x: x > 0 and x.backward())


def test_a_skipped_backward_that_might_have_come_later_warns():
    with pytest.warns(UserWarning, match="never backpropagated"):
        gradient(
            torch.tensor([[1.0], [-1]]),
            backward=lambda x, held=[]: held.append(x) or (x > 0 and x.backward()),
        )


def test_late_backward_passes_and_skipped_empty_batches_are_fine():
    w = torch.ones((), requires_grad=True)
    batches = [torch.tensor([8.0]), torch.zeros(0), torch.full((3,), 2.0)]
    for window in ml.counted_windows(batches, 3, lambda x: {"x": len(x)}):
        for x in window:
            loss = window.scale({"x": ml.Tally.of(w * x, None)})
            if len(x) == 1:
                loss.backward()
        loss.backward()
    assert w.grad == 3.5


def test_a_batch_under_no_grad_is_not_counted_into_a_gradient():
    w = torch.ones((), requires_grad=True)
    averager = ml.GradientAverager([w])
    evaluate = torch.no_grad()(lambda: averager.scale(ml.Tally.of(w * torch.ones(3), None)))
    evaluate()
    averager.scale(ml.Tally.of(w * torch.tensor([8.0]), None)).backward()
    evaluate()
    assert (averager.finish().mean(), w.grad) == (8, 8)
    evaluate()
    assert averager.finish().weight == 3


class Linear(LightningModule):
    def __init__(self, count=None):
        super().__init__()
        self.w, self.count = torch.nn.Parameter(torch.ones(())), count
        self.averaging = ExactLossAveraging(count)

    def configure_callbacks(self):
        return self.averaging

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        tally = ml.Tally.of(self.w * batch, None)
        return self.averaging.scale({"x": tally} if self.count else tally)


def trainer(folder):
    return Trainer(
        accelerator="cpu",
        accumulate_grad_batches=2,
        max_epochs=1,
        barebones=True,
        default_root_dir=folder,
    )


def test_lightning_does_not_read_ahead_over_a_refilled_buffer(tmp_path):
    class Refilling:
        def __len__(self):
            return 2

        def __iter__(self):
            return refilling("shared")[0]

    with pytest.raises(RuntimeError, match="refills one"):
        trainer(tmp_path).fit(Linear(lambda x: {"x": len(x)}), Refilling())


def test_the_learning_rate_finder_warns_that_it_sets_the_callback_aside(tmp_path):
    loader = torch.utils.data.DataLoader([torch.tensor([8.0]), torch.full((3,), 2.0)], None)
    with pytest.warns(UserWarning, match="set ExactLossAveraging aside"):
        Tuner(trainer(tmp_path)).lr_find(Linear(), loader, num_training=2, update_attr=False)
