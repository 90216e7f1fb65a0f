"""Random models as Python source, chained from idioms of real code.

Each idiom takes `x` `[N, L, 4]`, with `b, n = x.shape[:2]`, and leaves another such tensor.
"""

import linecache
import math
import random

import torch
from torch import nn
from torch.nn import functional as F

SIZES = """
x = x * (1.0 / n)
x = x / math.sqrt(n)
x = x * math.sqrt(2 / n)
x = x + math.log(n)
x = x * n ** -0.5
x = x / torch.sqrt(torch.tensor(n))
x = x + x[:, n // 2, None]
x = x + x[:, int(0.5 * n), None]
x = x - x.sum(1, keepdim=True) / n
x = x + (torch.arange(n) / n)[:, None]
x = x + torch.arange(n, 0, -1)[:, None].to(x) * 0.1
x = x + torch.linspace(-1, 1, n, dtype=x.dtype)[:, None]
x = x * torch.hann_window(n, dtype=x.dtype)[:, None]
x = x + torch.full((b, n, 1), n / 8, dtype=x.dtype)
x = x + self.table[:n]
x = x + self.table[torch.arange(n).flip(0)]
x = x * 2 if n > {k} + 3 else x - 1
x = x * [1.0, 0.5, 2.0][n % 3]
x = x[:, : max(n // 2, 1)]
x = x[:, : math.ceil(n / 3)]
x = x[:, : min(n, {k} + 4)]
x = x * (torch.arange(n) < n - {k})[:, None]
"""
WRITES = """
x = x.clone(); x[:, :-1] *= 2
x = x.clone(); x[:, -1].zero_()
x = x.clone(); x[:, 0] = x[:, -1]
x = x.clone(); x[:, 1::2] = 0.5
x = x.clone(); x[:, -{k}:] += 1
x = x.clone(); x[..., :2] = x[..., 2:].flip(1)
x = x.clone(); v = x.transpose(1, 2); v[:, 1, n // 2 :].neg_()
x = x.clone(); v = x[:, 1:]; x.mul_(0.5); x = torch.cat([x[:, :1], v + 1], 1)
x = x.contiguous() * 1; x.view(b, -1)[:, -3:] = 1
y = x.new_zeros(b, n + 1, 4); y[:, 1:] = x; y[:, :-1] += x; x = y
y = torch.zeros_like(x); y[:, 1:] = x[:, :-1]; x = x + y
x = x.clone(); x[x > 1] = 0
x = x.clone(); x[:, torch.arange(0, n, 2)] = 1
x = x.masked_fill(x.detach().sum(2, keepdim=True) > 1, 0.25)
x = torch.zeros_like(x).index_add(1, torch.arange(n) // 2, x)
x = x.scatter(1, x.argmax(1, keepdim=True), -1.0)
"""
SLICES = """
x = x[:, -{k}:]
x = x[:, :{k}]
x = x[:, ::2]
x = x[:, n // 3 :]
x = x - x[:, -1:]
x = x + x[:, torch.arange(n) - 1]
x = x + x[:, [0, -1]].mean(1, keepdim=True)
x = x + x.flip(1)
x = x + x.roll({k}, 1)
x = torch.cat([x, x.flip(1)], 1)
x = torch.cat([self.table[:1].expand(b, 1, 4), x, x[:, :1]], 1)
x = torch.cat([x[:, :1], x[:, 1:] - x[:, :-1]], 1)
x = F.pad(x, (0, 0, {k}, 1), value=0.5)
x = F.pad(x, (0, 0, 0, -n % 4))[:, :n]
x = F.pad(x.mT, ({k}, {k}), mode="replicate").mT
x = F.pad(x.mT, (1, 1), mode="circular").mT
x = x.repeat(1, 2, 1)
x = x.repeat_interleave(2, dim=1)
x = x.gather(1, x.argsort(1).flip(1))
x = x.sort(1, descending=True).values
x = x + x.topk(1, dim=1).values
"""
MERGES = """
x = F.pad(x, (0, 0, 0, -n % {k})).reshape(b, -1, {k}, 4).mean(2)
x = torch.cat([x, x.new_zeros(b, 4 - n % 4, 4)], 1).view(b, -1, 4, 4).amax(2)
x = self.linear(x.reshape(b * n, 4)).view(b, n, 4)
x = x.reshape(b, n * 2, 2).flip(1).reshape(b, n, 4)
x = x.mT.reshape(b, n, 4)
x = x.mT.flatten(1).cumsum(1).view(b, 4, n).mT * 0.2
x = x + x.flatten(1).argmax(1)[:, None, None] * 0.1
x = x + x.mT.flatten(1).argmax(1)[:, None, None] * 0.1
x = torch.stack([x, -x], 2).flatten(1, 2)
x = (x[:, :, None] * x[:, None]).tanh().mean(2)
x = (x[:, :, None] - x[:, None]).flatten(1, 2)[:, :n]
x = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, 1).amax(3)
"""
WINDOWS = """
x = self.conv(x.mT).mT
x = self.strided(x.mT).mT
x = self.conv(F.pad(x.mT, (2, 0)))[..., :n].mT
x = self.up(x.mT).mT
x = F.max_pool1d(x.mT, 3, 2, 1).mT
x = F.max_pool1d(x.mT, 2, ceil_mode=True).mT
x = F.avg_pool1d(x.mT, 3, 2, 1, ceil_mode=True, count_include_pad=False).mT
x = x + F.avg_pool1d(x.mT, n).mT
x = F.adaptive_avg_pool1d(x.mT, {k}).mT
x = x + F.adaptive_max_pool1d(x.mT, 1).mT
x = F.interpolate(x.mT, scale_factor=2).mT
x = F.interpolate(x.mT, size=n + {k}, mode="linear").mT
x = F.interpolate(x.mT, size=5, mode="linear", align_corners=True).mT
x = torch.stft(x.mT.reshape(b * 4, n), 4, 2, window=self.table[0], pad_mode="constant", \
    return_complex=True).real.sum(1).view(b, 4, -1).mT
"""
LAYERS = """
x = self.linear(x).relu()
x = self.norm(x)
x = self.group(x.mT).mT
x = self.rnn(x)[0]
x = x + self.rnn(x)[1][0].transpose(0, 1).reshape(b, 1, 4)
x = self.attention(x, x, x, need_weights=False)[0]
x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
x = (x @ x.mT).masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf).softmax(-1) @ x
x = torch.einsum("bic,bjc,bjd->bid", x, x, x).tanh()
x = x * x.softmax(1)
x = x - x.logsumexp(1, keepdim=True)
x = (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, correction=0) + 0.1).sqrt()
x = x.cumsum(1) / torch.arange(1, n + 1)[:, None]
x = x - x.median(1, keepdim=True).values
x = F.normalize(x + 3, dim=1)
x = x / (x.square().sum(2, keepdim=True) + 0.1).sqrt() * self.table[1]
x = (x.abs() + 0.1).log() * self.table[2]
x = x - x.cummax(1).values.detach()
"""
# Under mask_model and masked_vmap alike, each of these is a sample's own. `self.gate` starts at 0.
GATED = """
x = x + self.gate * x.max()
x = x + self.gate * x[0].mean(0)
x = x * (1 + self.gate / b)
x = x + self.gate * x.flatten(0, 1).cumsum(0).view(b, n, 4)
x = x + self.gate * x.roll(1, 0).flip(1)
x = x + self.gate * x.std()
x = x + self.gate * (x @ (x.reshape(-1, 4).T @ x.reshape(-1, 4))).tanh()
x = x + self.gate * x.numel() / 50
x = x + self.gate * x.softmax(0)
x = x + self.switch * x.mean()
x = x + self.switch * self.conv(x.mT).mT
x = x + (self.group(x.mT).mT if self.switch else 0)
x = x + (self.gate * x.mean(1, True) if isinstance(n, int) and n > 6 else 0)
x = x + (self.gate * x.amax(1, True) if len(x) == 1 else 0)
x = x + (x.mean(1, True) if self.gate > 0 else 0)
""".strip().splitlines()

ENDS = ["x", "x", "x.mean(1)", "x[:, -1]", "x.amax(1)", "x.mT"]
FAMILIES = [own.strip().splitlines() for own in (SIZES, WRITES, SLICES, MERGES, WINDOWS, LAYERS)]
IDIOMS = [line for family in FAMILIES for line in family]


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gate", torch.zeros(()))
        self.switch = 0.0
        self.table = nn.Parameter(torch.randn(400, 4))
        self.linear, self.norm, self.group = nn.Linear(4, 4), nn.LayerNorm(4), nn.GroupNorm(2, 4)
        self.conv, self.strided = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 5, 2, 2)
        self.up = nn.ConvTranspose1d(4, 4, 4, 2, 1)
        self.rnn = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)


def model_of(lines, end="x", k=2):
    body = [own for line in lines for own in ("b, n = x.shape[:2]", line.format(k=k))]
    source = "\n    ".join(["def forward(self, x):", *body, f"return {end}\n"])
    name, members = f"<program {hash(source):x}>", {"torch": torch, "F": F, "math": math}
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), members)
    return (
        type("Program", (Parts,), {"forward": members["forward"], "source": source})()
        .double()
        .eval()
    )


def random_program(seed):
    """A model, and samples `[1, L, 4]` of which one may be empty."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lines = [rng.choice(rng.choice(FAMILIES)) for _ in range(rng.randint(2, 4))]
    model = model_of(lines, rng.choice(ENDS), rng.randint(2, 3))
    return model, random_samples(rng)


def gated_program(seed):
    """A model whose branches are shut until `open_gates`."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lines = [rng.choice(rng.choice(FAMILIES)) for _ in range(rng.randint(1, 3))]
    for _ in range(2):
        behind = rng.choice(rng.choice(FAMILIES[-2:])).replace("x = ", "x = x + self.gate * (", 1)
        line = rng.choice([rng.choice(GATED), f"{behind}).mean(1, True)"])
        lines.insert(rng.randint(0, len(lines)), line)
    return model_of(lines, rng.choice(ENDS), rng.randint(2, 3))


def open_gates(*models):
    for model in models:
        model.gate.fill_(0.5)
        model.switch = 0.75


def random_samples(rng):
    lengths = [rng.randint(6, 13), *rng.sample(range(10), rng.randint(1, 3))]
    rng.shuffle(lengths)
    return [torch.randn(1, n, 4, dtype=torch.float64, requires_grad=True) for n in lengths]
