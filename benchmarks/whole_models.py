"""Whole models that skip their padding, against the stock model and a loop over the samples."""

from collections.abc import Callable, Iterator
from copy import deepcopy

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import masked_layers as ml

from .measure import Job

Forward = Callable[[], list[Tensor]]
Race = tuple[str, dict[str, Job]]
_SIZES = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}


def _lengths(longest: int, count: int, is_full: bool, shortest: int = 1) -> list[int]:
    return torch.linspace(longest if is_full else shortest, longest, count).long().tolist()


def _races(name: str, forwards: dict[str, Forward], learned: list[Tensor]) -> Iterator[Race]:
    """Each forward gives the outputs that a loss would use."""

    def infer(forward: Forward) -> Job:
        return torch.no_grad()(forward)

    def train(forward: Forward) -> Job:
        return torch.enable_grad()(
            lambda: torch.autograd.grad(
                sum(y.square().sum() for y in forward()), learned, allow_unused=True
            )
        )

    yield f"{name}, inference", {peer: infer(job) for peer, job in forwards.items()}
    yield (
        f"{name}, training",
        {peer: train(job) for peer, job in forwards.items() if peer != "nested"},
    )


def _sharing(stock: nn.Module, **options: object) -> nn.Module:
    twin = deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    return ml.mask_model(twin, **options, skip_padding=True)


def _with_a_mask(name: str, stock: nn.Module, x: Tensor, lengths: list[int]) -> Iterator[Race]:
    stock, mask = stock.to(x.device).eval(), ml.lengths_to_mask(lengths).long().to(x.device)
    ours = _sharing(stock, mask="attention_mask")
    forwards = {
        "ours": lambda: [ours(x, attention_mask=mask)[0]],
        "stock": lambda: [stock(x, attention_mask=mask)[0]],
        "loop": lambda: [stock(x[i : i + 1, :n])[0] for i, n in enumerate(lengths)],
    }
    yield from _races(name, forwards, list(stock.parameters()))


def _text(device: torch.device, is_full: bool) -> Iterator[Race]:
    ids, lengths = torch.randint(1, 999, (16, 128), device=device), _lengths(128, 16, is_full)
    bert = transformers.BertConfig(**_SIZES, intermediate_size=1536, vocab_size=999)
    llama = transformers.LlamaConfig(
        **_SIZES, intermediate_size=1024, vocab_size=999, use_cache=False
    )
    yield from _with_a_mask("BERT, `[16,128]`", transformers.BertModel(bert), ids, lengths)
    yield from _with_a_mask("Llama, `[16,128]`", transformers.LlamaModel(llama), ids, lengths)


def _speech(device: torch.device, is_full: bool) -> Iterator[Race]:
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config())
    x, lengths = torch.randn(6, 32000, device=device), _lengths(32000, 6, is_full, 6400)
    yield from _with_a_mask("wav2vec2-base, six clips", model, x, lengths)


def _encoder(device: torch.device, is_full: bool) -> Iterator[Race]:
    layer = nn.TransformerEncoderLayer(384, 6, 1536, dropout=0.0, batch_first=True)
    stock = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(device)
    nested = nn.TransformerEncoder(layer, 4).to(device).eval()
    ours, lengths = ml.MaskedSequential(stock, channels_last=True), _lengths(128, 16, is_full)
    x, mask = torch.randn(16, 128, 384, device=device), ml.lengths_to_mask(lengths).to(device)
    forwards = {
        "ours": lambda: [ours(x, mask)[0]],
        "stock": lambda: [stock(x, src_key_padding_mask=~mask)],
        "loop": lambda: [stock(x[i : i + 1, :n]) for i, n in enumerate(lengths)],
        "nested": lambda: [nested(x, src_key_padding_mask=~mask)],
    }
    yield from _races("`nn.TransformerEncoder`, `[16,128]`", forwards, list(stock.parameters()))


def _convolutions(device: torch.device, is_full: bool) -> Iterator[Race]:
    layers = [part for _ in range(4) for part in (nn.Conv1d(96, 96, 5, padding=2), nn.GELU())]
    stock, ours = nn.Sequential(*layers).to(device), ml.MaskedSequential(*layers)
    x, lengths = torch.randn(16, 96, 600, device=device), _lengths(600, 16, is_full)
    mask = ml.lengths_to_mask(lengths).to(device)
    forwards = {
        "ours": lambda: [ours(x, mask)[0]],
        "stock": lambda: [stock(x)],
        "loop": lambda: [stock(x[i : i + 1, :, :n]) for i, n in enumerate(lengths)],
    }
    yield from _races("four convolutions, `[16,96,600]`", forwards, list(stock.parameters()))


def _images(device: torch.device, is_full: bool) -> Iterator[Race]:
    stock = transformers.ResNetModel(transformers.ResNetConfig()).to(device).eval()
    heights = _lengths(256, 4, is_full, 96)
    sizes, ours = list(zip(heights, heights[::-1], strict=True)), _sharing(stock)
    x = torch.randn(4, 3, 256, 256, device=device)
    mask = ml.pair_mask(ml.lengths_to_mask(heights), ml.lengths_to_mask(heights[::-1])).to(device)
    forwards = {
        "ours": lambda: [ours(x, mask=mask)[1]],
        "stock": lambda: [stock(x)[1]],
        "loop": lambda: [stock(x[i : i + 1, :, :h, :w])[1] for i, (h, w) in enumerate(sizes)],
    }
    yield next(_races("ResNet-50, four images", forwards, []))


def _attention(device: torch.device, is_full: bool) -> Iterator[Race]:
    inputs = [
        torch.randn(16, 600, 4, 64, device=device).transpose(1, 2).requires_grad_()
        for _ in range(3)
    ]
    lengths = _lengths(600, 16, is_full)
    mask = ml.lengths_to_mask(lengths).to(device)
    forwards = {
        "ours": lambda: [ml.masked_attention(*inputs, mask)],
        "stock": lambda: [F.scaled_dot_product_attention(*inputs, mask[:, None, None])],
        "loop": lambda: [
            F.scaled_dot_product_attention(*[x[:, :, :n] for x in own])
            for n, *own in zip(lengths, *[x.split(1) for x in inputs], strict=True)
        ],
    }
    yield from _races("`masked_attention`, `[16,4,600,64]`", forwards, inputs)


def pretrained(device: torch.device, is_full: bool) -> Iterator[Race]:
    """These download."""
    load, ids = (
        transformers.AutoModel.from_pretrained,
        torch.randint(1000, 9999, (16, 128), device=device),
    )
    minilm = load("sentence-transformers/all-MiniLM-L6-v2")
    yield next(
        _with_a_mask("pretrained MiniLM, `[16,128]`", minilm, ids, _lengths(128, 16, is_full))
    )
    x, lengths = torch.randn(6, 32000, device=device), _lengths(32000, 6, is_full, 6400)
    yield next(
        _with_a_mask(
            "pretrained wav2vec2, six clips", load("facebook/wav2vec2-base-960h"), x, lengths
        )
    )


FAMILIES = (_text, _speech, _encoder, _convolutions, _images, _attention)
