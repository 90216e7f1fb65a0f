"""Whole models that skip their padding, against the stock model, a loop and groups by length."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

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


def races(name: str, forwards: dict[str, Forward], learned: list[Tensor]) -> Iterator[Race]:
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
    return ml.mask_model(twin, **options)


def _by_hand(run: Callable[[slice, int], Tensor], lengths: list[int]) -> dict[str, Forward]:
    """`run(rows, length)`. The lengths are sorted already, and the results stay in a list."""

    def in_groups(size: int) -> Forward:
        groups = [slice(start, start + size) for start in range(0, len(lengths), size)]
        return lambda: [run(rows, max(lengths[rows])) for rows in groups]

    return {"loop": in_groups(1), "four groups": in_groups(-(-len(lengths) // 4))}


def _with_a_mask(name: str, stock: nn.Module, x: Tensor, lengths: list[int]) -> Iterator[Race]:
    stock, mask = stock.to(x.device).eval(), ml.lengths_to_mask(lengths).long().to(x.device)
    tracked = _sharing(stock, mask="attention_mask")
    batched = ml.masked_vmap(stock, {"attention_mask": {stock.main_input_name: 1}}, fullgraph=True)

    def part(rows: slice, length: int) -> Tensor:
        own = mask[rows, :length] if min(lengths[rows]) < length else None
        return stock(x[rows, :length], attention_mask=own)[0]

    forwards = {
        "ours": lambda: [batched(x, attention_mask=mask)[0][0]],
        "`mask_model`": lambda: [tracked(x, attention_mask=mask)[0]],
        "stock": lambda: [stock(x, attention_mask=mask)[0]],
        **_by_hand(part, lengths),
    }
    yield from races(name, forwards, list(stock.parameters()))


def text_models() -> Iterator[tuple[str, nn.Module]]:
    bert = transformers.BertConfig(**_SIZES, intermediate_size=1536, vocab_size=999)
    llama = transformers.LlamaConfig(
        **_SIZES, intermediate_size=1024, vocab_size=999, use_cache=False
    )
    for name, config in ("BERT", bert), ("Llama", llama):
        yield name, transformers.AutoModel.from_config(config)


def _text(
    device: torch.device, is_full: bool, shape: tuple[int, int] = (16, 128)
) -> Iterator[Race]:
    ids, lengths = torch.randint(1, 999, shape, device=device), _lengths(*shape[::-1], is_full)
    for name, model in text_models():
        yield from _with_a_mask(f"{name}, `[{shape[0]},{shape[1]}]`", model, ids, lengths)


def _tiny(device: torch.device, is_full: bool) -> Iterator[Race]:
    """Nearly all of its time is Python."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(**_SIZES | sizes, vocab_size=999))
    ids = torch.randint(1, 999, (4, 16), device=device)
    yield next(_with_a_mask("BERT of width 32, `[4,16]`", model, ids, _lengths(16, 4, is_full)))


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
        **_by_hand(
            lambda rows, n: stock(
                x[rows, :n],
                src_key_padding_mask=~mask[rows, :n] if min(lengths[rows]) < n else None,
            ),
            lengths,
        ),
        "nested": lambda: [nested(x, src_key_padding_mask=~mask)],
    }
    yield from races("`nn.TransformerEncoder`, `[16,128]`", forwards, list(stock.parameters()))


def _convolutions(device: torch.device, is_full: bool) -> Iterator[Race]:
    x, lengths = torch.randn(16, 96, 600, device=device), _lengths(600, 16, is_full, 3)
    mask = ml.lengths_to_mask(lengths).to(device)

    def of_layers(name: str, *layers: nn.Module) -> Iterator[Race]:
        stock, ours = nn.Sequential(*layers).to(device), ml.MaskedSequential(*layers)
        forwards = {
            "ours": lambda: [ours(x, mask)[0]],
            "stock": lambda: [stock(x)],
            "loop": lambda: [stock(x[i : i + 1, :, :n]) for i, n in enumerate(lengths)],
        }
        return races(f"{name}, `[16,96,600]`", forwards, list(stock.parameters()))

    strided = nn.Conv1d(96, 160, 5, padding=2), nn.GELU(), nn.Conv1d(160, 160, 3, 2)
    yield from of_layers("two convolutions, one strided", *strided)
    layers = [part for _ in range(4) for part in (nn.Conv1d(96, 96, 5, padding=2), nn.GELU())]
    yield from of_layers("four convolutions", *layers)


def _images(device: torch.device, is_full: bool) -> Iterator[Race]:
    stock = transformers.ResNetModel(transformers.ResNetConfig()).to(device).eval()
    heights = _lengths(256, 4, is_full, 96)
    sizes, ours = list(zip(heights, heights[::-1], strict=True)), _sharing(stock)
    batched = ml.masked_vmap(stock, {"mask": {"pixel_values": (2, 3)}}, fullgraph=True)
    x = torch.randn(4, 3, 256, 256, device=device)
    mask = ml.pair_mask(ml.lengths_to_mask(heights), ml.lengths_to_mask(heights[::-1])).to(device)
    forwards = {
        "ours": lambda: [batched(x, mask=mask)[0][1]],
        "`mask_model`": lambda: [ours(x, mask=mask)[1]],
        "stock": lambda: [stock(x)[1]],
        "loop": lambda: [stock(x[i : i + 1, :, :h, :w])[1] for i, (h, w) in enumerate(sizes)],
    }
    yield next(races("ResNet-50, four images", forwards, []))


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
    yield from races("`masked_attention`, `[16,4,600,64]`", forwards, inputs)


FAMILIES = (
    _text,
    partial(_text, shape=(4, 16)),
    _tiny,
    _speech,
    _images,
    _encoder,
    _convolutions,
    _attention,
)
