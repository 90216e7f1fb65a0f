"""Export a wav2vec2 with a group norm to ONNX, so that each clip of a batch gets its own result."""

import argparse
import logging
from pathlib import Path

import onnxruntime
import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn
from torch.export import Dim

import masked_layers as ml

CAPTURED, SERVED = (9000, 6100, 4330), (15010, 7000, 11110, 3020)  # the clips' samples


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, waves: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(waves, attention_mask=mask).logits


def small_model() -> nn.Module:
    config = transformers.Wav2Vec2Config(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=[16] * 3,
        conv_kernel=[10, 8, 4],
        conv_stride=[5, 4, 2],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.2,
    )
    return transformers.Wav2Vec2ForCTC(config)


def batch_of(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    waves, mask = ml.pad_sequences([torch.randn(length) for length in lengths])
    return waves, mask.long()


def shipped(
    module: nn.Module, example: tuple[Tensor, Tensor], path: Path, batch: tuple[Tensor, Tensor]
) -> Tensor:
    """Write the module to `path`, and return its first output in ONNX Runtime."""
    any_size = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    torch.onnx.export(module.eval(), example, path, dynamic_shapes=[any_size] * 2, verbose=False)
    session = onnxruntime.InferenceSession(path)
    feed = {own.name: x.numpy() for own, x in zip(session.get_inputs(), batch, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


@torch.no_grad()
def main(args: list[str] | None = None) -> list[tuple[int, float, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained one, such as facebook/wav2vec2-base-960h")
    parser.add_argument("--folder", type=Path, default="runs/ship", help="for the ONNX files")
    options = parser.parse_args(args)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    load = transformers.AutoModelForCTC.from_pretrained
    model = Logits(load(options.model) if options.model else small_model()).eval()
    example, (waves, mask) = batch_of(CAPTURED), batch_of(SERVED)

    graph = ml.masked_vmap(model, {"mask": {"waves": 1}}).capture(*example)

    folder = options.folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    results = [
        shipped(module, example, folder / f"{name}.onnx", (waves, mask))
        for name, module in (("masked", graph), ("stock", model))
    ]
    rows = []
    for row, length in enumerate(SERVED):
        wanted = model(waves[row : row + 1, :length])[0]
        rows.append(
            (length, *[float((y[row, : len(wanted)] - wanted).abs().max()) for y in results])
        )
    print("The largest error of each clip's logits in ONNX Runtime, against the clip by itself:")
    print(tabulate(rows, ["Samples", "masked_vmap", "stock export"], floatfmt=".1e"))
    print(
        f"The graph serves clips of {graph.shortest['mask']} samples or more, and is in {folder}."
    )
    return rows


if __name__ == "__main__":
    main()
