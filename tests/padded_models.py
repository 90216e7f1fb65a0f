"""Whole models for mask_model: transformers' at a tiny size, and idioms of research code."""

import math
from dataclasses import dataclass, field

import einops
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import masked_layers as ml

from .architectures import SIZES, WAVE


@dataclass
class Case:
    build: object
    make: object  # (rows, *padded sizes) -> the input
    lengths: list
    axes: tuple = (1,)  # the input's padded ones
    input: str = "x"
    mask: str = "mask"
    takes_mask: bool = True
    dtype: torch.dtype = torch.float64
    extra: dict = field(default_factory=dict)  # other inputs, with a row for each sample

    def model(self):
        torch.manual_seed(0)
        model = self.build().to(self.dtype).eval()
        for name, parameter in model.named_parameters():  # zeros would hide leaks
            if name.endswith("bias") or not parameter.any():
                nn.init.normal_(parameter, std=0.3)
        return model

    def batch(self):
        masks = [ml.lengths_to_mask(own) for own in zip(*self.lengths, strict=True)]
        mask = masks[0] if len(masks) == 1 else ml.pair_mask(*masks)
        x = self.make(*mask.shape)
        return x.to(self.dtype) if x.is_floating_point() else x, mask

    def run(self, model, x, mask, rows=slice(None), is_masked=False):
        inputs = {self.input: x} | {name: value[rows] for name, value in self.extra.items()}
        if self.takes_mask or is_masked:
            inputs[self.mask] = mask.long() if self.mask == "attention_mask" else mask
        y = model(**inputs)
        return y if isinstance(y, torch.Tensor) else y[0]

    def alone(self, model, x, mask):
        outputs = []
        for row, lengths in enumerate(self.lengths):
            own = x[row : row + 1]
            for axis, length in zip(self.axes, lengths * len(self.axes), strict=False):
                own = own.narrow(axis, 0, length)
            flags = mask[(slice(row, row + 1), *map(slice, lengths))]
            outputs.append(self.run(model, own, flags, slice(row, row + 1)))
        return outputs


def is_as_alone(batched, alone, model):
    """In value, length and the parameters' gradients."""
    found = [batched[(slice(i, i + 1), *map(slice, y.shape[1:]))] for i, y in enumerate(alone)]
    # transformers takes some steps in float32.
    close = {"rtol": 1e-4, "atol": 1e-5}
    if not all(
        a.shape == b.shape and torch.allclose(a, b, **close)
        for a, b in zip(found, alone, strict=True)
    ):
        return False
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ours, wanted = (
        torch.autograd.grad(
            sum(y.sin().sum() for y in side), parameters, retain_graph=True, materialize_grads=True
        )
        for side in (found, alone)
    )
    scale = max(grad.abs().max() for grad in wanted)
    return all((a - b).abs().max() <= 1e-4 * scale for a, b in zip(ours, wanted, strict=True))


def _hub(name, options):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**options))

    return build


def text(name, is_seq2seq=False, **options):
    options = SIZES | {"vocab_size": 50, "pad_token_id": 0, "initializer_range": 0.2} | options
    extra = {"decoder_input_ids": torch.arange(4, 19).view(3, 5)} if is_seq2seq else {}
    given = (lambda *shape: torch.randint(4, 50, shape), [[21], [13], [6]], (1,))
    return Case(_hub(name, options), *given, "input_ids", "attention_mask", extra=extra)


def wave(name, **options):
    given = (torch.randn, [[900], [610], [433]], (1,), "input_values", "attention_mask")
    return Case(_hub(name, SIZES | WAVE | options), *given)


def image(name, lengths=((40, 28), (24, 44), (19, 21)), **options):
    def make(rows, *sizes):
        return torch.randn(rows, 3, *sizes)

    return Case(
        _hub(name, options), make, [*map(list, lengths)], (2, 3), "pixel_values", "mask", False
    )


def series(name, input, **options):
    given = (lambda *shape: torch.randn(*shape, 10), [[45], [31], [18]], (1,), input)
    return Case(_hub(name, options), *given, "attention_mask")


_SEQ = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}
_SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_GQA = {"num_key_value_heads": 1}
_TWO = {"hidden_sizes": [4, 8], "depths": [1, 1]}
TRANSFORMERS = {
    "gpt2": text("GPT2LMHeadModel"),
    "gpt2_eager": text("GPT2Model", attn_implementation="eager"),
    "gpt_neox": text("GPTNeoXModel"),
    "gptj": text("GPTJModel", rotary_dim=4),
    "opt": text("OPTModel", ffn_dim=8, word_embed_proj_dim=16),
    "bloom": text("BloomModel"),
    "mistral": text("MistralModel", **_GQA, sliding_window=8),
    "qwen2_classifier": text("Qwen2ForSequenceClassification", **_GQA),
    "gemma2": text("Gemma2Model", **_GQA, head_dim=8),
    "phi": text("PhiModel"),
    "falcon": text("FalconModel"),
    "distilbert": text("DistilBertModel", hidden_dim=8),
    "electra": text("ElectraModel", embedding_size=8),
    "roformer": text("RoFormerModel"),
    "modernbert": text("ModernBertModel", local_attention=8),
    "deberta": text("DebertaModel"),
    "xlm": text("XLMModel"),
    "longformer": text("LongformerModel", attention_window=4),
    "fnet": Case(
        _hub("FNetModel", SIZES | {"vocab_size": 50}),
        text("").make,
        [[21], [13], [6]],
        input="input_ids",
        takes_mask=False,
    ),
    "canine": text(
        "CanineModel",
        num_hash_buckets=64,
        num_hash_functions=2,
        local_transformer_stride=4,
        downsampling_rate=2,
    ),
    "t5_seq2seq": text("T5Model", True, d_kv=8, d_ff=24),
    "bart": text("BartModel", True, **_SEQ),
    "clip_text": text("CLIPTextModel"),
    "unispeech_sat": wave("UniSpeechSatModel"),
    "sew_d": wave("SEWDModel", position_buckets=8),
    "hubert_ctc": wave("HubertForCTC", vocab_size=7),
    "wavlm_xvector": wave(
        "WavLMForXVector",
        tdnn_dim=[8, 8],
        tdnn_kernel=[3, 1],
        tdnn_dilation=[2, 1],
        xvector_output_dim=4,
    ),
    "wav2vec2_frames": wave("Wav2Vec2ForAudioFrameClassification", use_weighted_layer_sum=True),
    "speech_to_text": Case(
        lambda: (
            _hub(
                "Speech2TextModel",
                _SEQ | {"input_feat_per_channel": 10, "conv_channels": 8, "vocab_size": 9},
            )().encoder
        ),
        series("", "").make,
        [[45], [31], [18]],
        (1,),
        "input_features",
        "attention_mask",
    ),
    "encodec": Case(
        lambda: (
            _hub(
                "EncodecModel", {"num_filters": 2, "hidden_size": 4, "upsampling_ratios": [3, 2]}
            )().encoder
        ),
        lambda rows, size: torch.randn(rows, 1, size),
        [[90], [61], [43]],
        (2,),
        "hidden_states",
        takes_mask=False,
    ),
    "bit": image(
        "BitModel",
        embedding_size=4,
        num_groups=2,
        hidden_sizes=[32, 64],
        depths=[1, 1],
        global_padding="same",
    ),
    "convnext_v2": image("ConvNextV2Model", num_stages=2, **_TWO),
    "mobilenet_v1": image("MobileNetV1Model", depth_multiplier=0.05),
    "poolformer": image(
        "PoolFormerModel",
        num_encoder_blocks=2,
        patch_sizes=[7, 3],
        strides=[4, 2],
        padding=[2, 1],
        **_TWO,
    ),
    "segformer": image(
        "SegformerModel",
        num_encoder_blocks=2,
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[1, 1],
        **_TWO,
    ),
    "dinov2": image("Dinov2Model", **SIZES, patch_size=4, image_size=32),
    "swin": image("SwinModel", embed_dim=4, depths=[2], num_heads=[1], window_size=3),
    "focalnet": image(
        "FocalNetModel", embed_dim=4, **_TWO, focal_levels=[2, 2], focal_windows=[3, 3]
    ),
}
for _name in ("canine", "longformer"):  # which give NaN in float64, also alone
    TRANSFORMERS[_name].dtype = torch.float32


class Idiom(nn.Module):
    """Layers of width 6, and a forward given as a function of (self, x [N, L, 6], mask)."""

    def __init__(self, run):
        super().__init__()
        self.run, self.token = run, nn.Parameter(torch.randn(1, 1, 6))
        self.a, self.b, self.one = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)
        self.same, self.down = nn.Conv1d(6, 6, 3, padding=1), nn.Conv1d(6, 6, 3, 2)
        self.up, self.flat = nn.ConvTranspose1d(6, 6, 4, 2, 1), nn.Conv2d(6, 6, 3, padding=1)
        self.gru, self.cell = nn.GRU(6, 6, batch_first=True), nn.GRUCell(6, 6)
        self.block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        self.table = nn.Parameter(torch.randn(64, 6))

    def forward(self, x, mask):
        return self.run(self, x, mask)


def _unet(s, x, _):
    h = x.mT
    if h.size(2) % 4:
        h = F.pad(h, (0, 4 - h.size(2) % 4))
    low = s.up(F.avg_pool1d(s.same(h), 2))
    return (low + h)[..., : x.size(1)].mT


def _cell_loop(s, x, _):
    h = x.new_zeros(len(x), 6)
    for t in range(x.shape[1]):
        h = s.cell(x[:, t], h)
    return h


def _regulator(s, x, _):
    durations = (x[..., 0] > 0).long() + 1
    rows = [row.repeat_interleave(n, 0) for row, n in zip(s.a(x), durations, strict=True)]
    return nn.utils.rnn.pad_sequence(rows, True).sum(1)


def _autoformer(s, x, _):
    ends = [x[:, :1].repeat(1, 2, 1), x, x[:, -1:].repeat(1, 2, 1)]
    return s.a(x - F.avg_pool1d(torch.cat(ends, 1).mT, 5, 1).mT)


def _patches(s, x, _):
    x = (x - x.mean(1, True)) / (x.var(1, keepdim=True, unbiased=False) + 1e-5).sqrt()
    return s.a(F.pad(x.mT, (0, 3), "replicate").unfold(2, 6, 3)).mean(2)


def _graph(s, x, _):
    edges = (torch.cdist(x[..., :3], x[..., :3]) < 2).double() + torch.eye(x.shape[1])
    degree = edges.sum(2).rsqrt()
    return (degree[..., None] * edges * degree[:, None]) @ s.a(x)


def _neighbours(s, x, _):
    nearest = (-torch.cdist(x, x)).topk(3, dim=-1).indices
    h = s.a(x)[torch.arange(len(x))[:, None, None], nearest]
    return (h - s.b(x)[:, :, None]).amax(2)


def _equivariant(s, x, _):
    offsets = x[:, :, None, :3] - x[:, None, :, :3]
    messages = s.one(
        (s.a(x)[:, :, None] + s.b(x)[:, None]) * offsets.square().sum(-1, True).neg().exp()
    )
    return x[..., :3] + (offsets * messages).sum(2) / (x.shape[1] - 1)


def _triangle(s, x, _):
    pair = s.a(x)[:, :, None] * s.b(x)[:, None]
    pair = torch.einsum("bikc,bjkc->bijc", pair, pair.sigmoid())
    return s.flat(pair.permute(0, 3, 1, 2)).mean(3).mT


def _relative(s, x, _):
    steps = torch.arange(x.size(1))
    bias = s.table[(steps[None] - steps[:, None]).clamp(-5, 5) + 5, 0]
    return (s.a(x) @ s.b(x).mT / math.sqrt(x.size(-1)) + bias).softmax(-1) @ x


def _sinusoids(s, x, _):
    table = torch.zeros(x.size(1), 6, dtype=x.dtype)
    angles = torch.arange(x.size(1))[:, None] * torch.tensor([1, 0.1, 0.01])
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return s.block(x + table)


def _long_convolution(s, x, _):
    n = x.shape[1]
    spectrum = torch.fft.rfft(x, 2 * n, 1) * torch.fft.rfft(s.table[:n], 2 * n, 0)
    return torch.fft.irfft(spectrum, 2 * n, 1)[:, :n]


def _spectrogram(s, x, _):
    window = torch.hann_window(10, dtype=x.dtype)
    power = torch.stft(x[..., 0], 10, 2, window=window, return_complex=True).abs().square()
    return s.same((power + 1).log()).mean(2)


def _statistics_pool(s, x, _):
    h = s.same(x.mT)
    context = h.mean(2, keepdim=True).expand_as(h) + h.std(2, keepdim=True).repeat(1, 1, h.size(2))
    weights = (h + context).tanh().softmax(2)
    mean = (h * weights).sum(2)
    return torch.cat([mean, ((h**2 * weights).sum(2) - mean**2).clamp(min=1e-4).sqrt()], 1)


def _own_lengths(s, x, mask):
    lengths = (mask.sum(1) - 1) // 2
    h = s.down(x.mT).mT
    return s.block(
        h, src_key_padding_mask=torch.arange(int(lengths.max()))[None] >= lengths[:, None]
    )


def _sliced_mask(s, x, mask):
    h = s.down(x.mT).mT
    return s.block(h, src_key_padding_mask=~mask[:, ::2][:, : h.size(1)])


def _stacked_frames(s, x, _):
    x = x[:, : x.size(1) - x.size(1) % 2]
    return s.a(x.reshape(len(x), -1, 2, 6).sum(2))


def _linear_attention(s, x, _):
    q, k = F.elu(s.a(x)) + 1, F.elu(s.b(x)) + 1
    return q @ (k.mT @ x) / (q @ k.sum(1)[..., None])


def _heads_by_einops(s, x, _):
    q = einops.rearrange(s.a(x), "b n (h d) -> (b h) n d", h=2)
    y = torch.bmm(torch.bmm(q, q.mT).softmax(-1), q)
    return einops.reduce(y, "(b h) n d -> b (h d)", "mean", h=2)


def _shifted_scores(s, x, _):
    scores = s.a(x) @ s.table[: x.size(1)].T
    n, t, _ = scores.shape
    shifted = torch.cat([scores.new_zeros(n, t, 1), scores], 2).view(n, t + 1, t)[:, 1:]
    return shifted.softmax(-1) @ x


IDIOMS = {
    "unet_padded_if_needed": _unet,
    "cell_loop": _cell_loop,
    "length_regulator": _regulator,
    "trend_and_season": _autoformer,
    "patches": _patches,
    "graph_convolution": _graph,
    "edge_convolution": _neighbours,
    "equivariant": _equivariant,
    "triangle_update": _triangle,
    "relative_bias": _relative,
    "sinusoids": _sinusoids,
    "long_convolution": _long_convolution,
    "spectrogram": _spectrogram,
    "statistics_pool": _statistics_pool,
    "own_lengths": _own_lengths,
    "sliced_mask": _sliced_mask,
    "stacked_frames": _stacked_frames,
    "linear_attention": _linear_attention,
    "heads_by_einops": _heads_by_einops,
    "shifted_scores": _shifted_scores,
    "token_appended": lambda s, x, _: s.block(torch.cat([x, s.token.expand(len(x), -1, -1)], 1))[
        :, -1
    ],
    "last_state": lambda s, x, _: s.gru(x)[0][:, -1] + s.gru(x.flip(1))[1][0],
    "root_of_length": lambda s, x, _: s.a(x).sum(1) / math.sqrt(x.size(1)),
    "first_half": lambda s, x, _: s.a(x)[:, : int(x.size(1) * 0.5)].mean(1),
    "pyramid": lambda s, x, _: x + F.interpolate(s.down(x.mT), size=x.size(1), mode="linear").mT,
    "running_mean": lambda s, x, _: s.a(x).cumsum(1) / torch.arange(1, x.size(1) + 1)[:, None],
    "relative_time": lambda s, x, _: s.a(x) * torch.linspace(0, 1, x.shape[1])[:, None],
    "top_instances": lambda s, x, _: s.one(x).topk(max(1, x.size(1) // 4), 1).values.mean(1),
    "peak_normalised": lambda s, x, _: s.a(x / x.abs().max()),
    "robust_scaling": lambda s, x, _: (
        s.a(x - x.median(1, True).values) / x.norm(dim=1, keepdim=True)
    ),
    "chomped": lambda s, x, _: s.same(F.pad(x.mT, (2, 2)))[..., :-2].logsumexp(2),
    "sorted_pool": lambda s, x, _: s.a(x).sort(1, descending=True).values[:, :3].flatten(1),
}
MODELS = TRANSFORMERS | {
    name: Case(lambda run=run: Idiom(run), lambda *shape: torch.randn(*shape, 6), [[20], [13], [9]])
    for name, run in IDIOMS.items()
}
