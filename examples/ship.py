"""Export a speech model or a text encoder to ONNX, so that padding costs no accuracy or time."""

import argparse
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import onnxruntime
import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn
from torch.export import Dim

import masked_layers as ml

# The lengths of the batch that is captured, and of the one that is served.
CLIPS, TEXTS = ((9000, 6100, 4330), (15010, 7000, 11110, 3020)), ((20, 9, 14), range(8, 129, 8))


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        return {self.name: self.model(inputs, attention_mask=mask)[0]}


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


def batch_of(lengths: Sequence[int], words: int | None) -> tuple[Tensor, Tensor]:
    samples = [torch.randint(words, [n]) if words else torch.randn(n) for n in lengths]
    inputs, mask = ml.pad_sequences(samples)
    return inputs, mask.long()


def shipped(
    module: nn.Module, names: list[str], example: tuple[Tensor, Tensor], path: Path
) -> onnxruntime.InferenceSession:
    axes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    torch.onnx.export(module, example, path, dynamic_shapes=axes, output_names=names, verbose=False)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # two take turns here
    return onnxruntime.InferenceSession(path, options)


@torch.no_grad()
def main(args: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", help="for speech, such as facebook/wav2vec2-base-960h")
    choice.add_argument(
        "--encoder", help="for text, such as sentence-transformers/all-MiniLM-L6-v2"
    )
    parser.add_argument("--folder", type=Path, default="runs/ship", help="for the ONNX files")
    options = parser.parse_args(args)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    if options.encoder:
        inner = transformers.AutoModel.from_pretrained(options.encoder)
        model, lengths, words = FirstOutput(inner, "states"), TEXTS, inner.config.vocab_size
    else:
        load = transformers.AutoModelForCTC.from_pretrained
        inner = load(options.model) if options.model else small_model()
        model, lengths, words = FirstOutput(inner, "logits"), CLIPS, None
    example, (inputs, mask) = (batch_of(own, words) for own in lengths)

    graph = ml.masked_vmap(model.eval(), {"mask": {"inputs": 1}}).capture(*example)

    folder = options.folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    sessions = {
        "masked_vmap": shipped(graph, graph.output_names, example, folder / "masked.onnx"),
        "stock export": shipped(model, [model.name], example, folder / "stock.onnx"),
    }
    wanted = [model(x[None])[model.name][0] for x in ml.unpad_sequences(inputs, mask)]
    results = dict.fromkeys(sessions, (0.0, math.inf))
    for name in [*sessions] * 7:
        start = time.perf_counter()
        (ys,) = sessions[name].run([model.name], {"inputs": inputs.numpy(), "mask": mask.numpy()})
        milliseconds = 1e3 * (time.perf_counter() - start)
        pairs = zip(torch.from_numpy(ys), wanted, strict=True)
        error = max(float((y[: len(own)] - own).abs().max()) for y, own in pairs)
        results[name] = error, min(milliseconds, results[name][1])
    print(f"A batch of {len(inputs)} in ONNX Runtime, against each sample by itself:")
    rows = [(name, *own) for name, own in results.items()]
    print(tabulate(rows, ["", "largest error", "ms"], floatfmt=("", ".1e", ".1f")))
    print(f"The graph serves lengths from {graph.shortest['mask']} on, and is in {folder}.")
    return results


if __name__ == "__main__":
    main()
