"""Graphs that skip their padding, against the stock model under the same compiler or runtime."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

import masked_layers as ml

from .measure import Job
from .whole_models import text_models

Jobs = Callable[[Tensor, Tensor], dict[str, Job]]  # for a batch and its mask
_MASKS: Any = {"mask": {"ids": 1}}


class _States(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(ids, attention_mask=mask)[0]


def batch(device: torch.device, is_full: bool) -> tuple[Tensor, Tensor]:
    mask = ml.lengths_to_mask(torch.linspace(128 if is_full else 1, 128, 16).long()).long()
    return torch.randint(1, 999, mask.shape, device=device), mask.to(device)


@torch.no_grad()
def _in_onnxruntime(stock: nn.Module, example: tuple[Tensor, Tensor]) -> Jobs:
    import onnxruntime

    options, sessions = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # for the other's sake
    if cores := ";".join(map(str, range(2, torch.get_num_threads() + 1))):
        # Its threads would otherwise share the one core that OpenMP has bound this one to.
        options.add_session_config_entry("session.intra_op_thread_affinities", cores)
    for name, module in {
        "ours": ml.masked_vmap(stock, _MASKS).capture(*example),
        "stock": stock,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            axes, path = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2, Path(folder) / "model.onnx"
            torch.onnx.export(module, example, path, dynamic_shapes=axes, verbose=False)
            sessions[name] = onnxruntime.InferenceSession(path, options)
    return lambda ids, mask: {
        name: partial(own.run, None, {"ids": ids.numpy(), "mask": mask.numpy()})
        for name, own in sessions.items()
    }


def _compiled(stock: nn.Module, example: tuple[Tensor, Tensor], trains: bool, front: bool) -> Jobs:
    torch.compiler.reset()
    ours: Any = ml.masked_vmap(stock, _MASKS)
    if not front:
        ours = ours.capture(*example)
        ours.skip_padding = True
    modules = {
        "ours": torch.compile(ours, fullgraph=not front, dynamic=True),
        "stock": torch.compile(stock, fullgraph=True, dynamic=True),
    }

    @torch.set_grad_enabled(trains)
    def run(module: Any, *given: Tensor) -> None:
        y = module(*given)
        if trains:
            loss = (y if isinstance(y, Tensor) else y[0]).square().sum()
            torch.autograd.grad(loss, list(stock.parameters()), allow_unused=True)

    return lambda *given: {name: partial(run, own, *given) for name, own in modules.items()}


def all_races(device: torch.device) -> Iterator[tuple[str, Callable[[], Jobs]]]:
    """Each takes up to minutes to prepare."""
    for name, model in text_models():
        given = _States(model).to(device).eval(), batch(device, is_full=False)
        if device.type == "cpu":
            yield f"{name}, ONNX Runtime", partial(_in_onnxruntime, *given)
        yield f"{name}, `capture` compiled, inference", partial(_compiled, *given, False, False)
        yield f"{name}, `capture` compiled, training", partial(_compiled, *given, True, False)
        yield f"{name}, `masked_vmap` compiled, inference", partial(_compiled, *given, False, True)
