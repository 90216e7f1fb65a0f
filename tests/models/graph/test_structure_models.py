"""The idioms of published structure models and potentials, each in one graph."""

import functools

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch._functorch import config as functorch_config
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from ...one_by_one import PACKINGS, assert_matches, packing, pad, routes
from .test_vmap_edges import X, assert_as_the_loop, sequences


def in_chunks(x):
    return torch.cat([x[:, i : i + 16].softmax(1) for i in range(0, x.shape[1], 16)], 1)


def by_type(tree):
    if type(tree) is list:
        return [by_type(own) for own in tree]
    assert type(tree) is torch.Tensor
    return tree.sin()


@functools.cache
def identities(shape, dtype):
    return torch.eye(4, dtype=dtype).repeat(*shape, 1, 1).requires_grad_()


TABLES = {}


def positions(shape):
    if (key := (shape[1:], "cpu")) not in TABLES:
        TABLES[key] = torch.arange(shape[1])[:, None] / shape[1]
    return TABLES[key]


def kernel_of(x):
    return (-torch.cdist(x, x.cos())).exp() + 2 * torch.eye(x.shape[1])


def by_a_factor(x):
    factor = torch.linalg.cholesky(x @ x.mT + torch.eye(x.shape[1]))
    return torch.cholesky_solve(x, factor), torch.linalg.solve_triangular(factor, x, upper=False)


def by_spectra(x):
    size, kernel = 2 * x.shape[1], (-torch.arange(x.shape[1]).double()).exp()
    return torch.fft.irfft(torch.fft.rfft(x.mT, n=size) * torch.fft.rfft(kernel, n=size), n=size)[
        ..., : x.shape[1]
    ]


def with_a_slope(x):
    def energy(points, scale):
        y = (points * scale).softmax(1).square()
        return y.sum(), y

    (slope, other), y = torch.func.grad(energy, (0, 1), has_aux=True)(x, x.mean(1))
    return slope + y + other


def resized(x):
    table = torch.linspace(0, 1, 25).double().view(1, 1, 5, 5)
    return x + F.interpolate(table, (x.shape[1], 4), mode="bicubic", antialias=True)[0]


IDIOMS = {
    "dict": lambda x: x + positions(x.shape),
    "func_grad": with_a_slope,
    "solve": lambda x: (
        torch.linalg.solve(kernel_of(x), x),
        torch.linalg.solve(kernel_of(x), x[..., 0]),
    ),
    "factor": by_a_factor,
    "inverse": lambda x: kernel_of(x).inverse() * torch.linalg.slogdet(kernel_of(x))[1],
    "eigenvalues": lambda x: torch.linalg.eigvalsh(kernel_of(x) + kernel_of(x).mT),
    "spectra": by_spectra,
    "fourier_mixing": lambda x: torch.fft.fftn(x, dim=(1, 2)).real,
    "centres": lambda x: torch.cat([x, torch.arange(0.5, x.shape[1]).expand(1, 4, -1).mT.to(x)], 1)[
        :, -x.shape[1] :
    ],
    "antialias": resized,
    "unused_draw": lambda x: -x if np.random.uniform(0, 1) < 0.0 else x,
    "chunks": in_chunks,
    "type": lambda x: by_type([x])[0],
    "cache": lambda x: (identities(x.shape[:-1], x.dtype) @ x[..., None])[..., 0],
    "one_hot": lambda x: F.one_hot(x[..., 0].argsort(), num_classes=x.shape[1]).to(x) @ x,
    "minimum": lambda x: x.topk(np.minimum(5, x.shape[1]), 1).values.mean(1),
    "arange": lambda x: x * torch.tensor(np.arange(x.shape[1]))[:, None],
    "from_numpy": lambda x: x * torch.from_numpy(np.arange(x.shape[1]))[:, None],
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_goes_into_one_graph(name):
    for x in sequences():  # or else the oracle would fill a cache between two calls
        IDIOMS[name](x)
    with routes() as taken:
        assert_as_the_loop(IDIOMS[name])
    assert taken == {"graphs": 1, "looped": 0}
    assert isinstance(np.minimum, np.ufunc)


def test_each_number_of_chunks_has_a_graph():
    with routes() as taken:
        assert_as_the_loop(in_chunks, sequences((40, 33, 9, 5, 48)))
    assert taken == {"graphs": 2, "looped": 0}


class Potential(nn.Module):
    """It returns a molecule's energy, and the force on each atom."""

    def __init__(self, creates_graph=True):
        super().__init__()
        self.creates_graph = creates_graph
        self.pair = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 8), nn.Softplus())
        self.atom = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        with torch.enable_grad():
            x.requires_grad_()
            distances = ((x[:, :, None] - x[:, None]).square().sum(-1, True) + 1e-3).sqrt()
            messages = self.pair(distances) * (-distances).softmax(2)
            energy = self.atom(messages.sum(2)).sum((1, 2))
            (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=self.creates_graph)
        return energy, -slope


@pytest.mark.parametrize("creates_graph", [True, False])
def test_forces_go_into_the_graph_and_train(creates_graph):
    model = Potential(creates_graph).double()
    samples = [x.detach() for x in sequences(width=3)]
    wanted = [model(x.clone()) for x in samples]
    batched = ml.masked_vmap(model, X, fullgraph=True)
    for way in PACKINGS:
        with packing(way):
            found = batched(*pad(samples, [1], "both"))
        assert found[0][1].requires_grad == creates_graph
        learned = list(model.parameters()) if creates_graph else []
        assert_matches(found, wanted, learned)
    with torch.no_grad():
        assert_matches(batched(*pad(samples, [1])), wanted)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.full
@functorch_config.patch(donated_buffer=False)  # for two backward passes
def test_forces_compile_and_export():
    model, samples = Potential().double(), [x.detach() for x in sequences(width=3)]
    wanted, (x, mask) = [model(x.clone()) for x in samples], pad(samples, [1])
    graph = ml.masked_vmap(model, X).capture(x, mask)
    torch.compiler.reset()
    compiled = torch.compile(graph, backend="aot_eager", fullgraph=True)
    assert_matches(compiled(x, mask), wanted, list(model.parameters()))
    assert_matches(torch.export.export(graph, (x, mask)).module()(x, mask), wanted)


class Pairs(nn.Module):
    def __init__(self, reads_values):
        super().__init__()
        self.layer, self.reads_values = nn.Linear(4, 4).double(), reads_values

    def forward(self, single, pair, mask):
        count = float(mask.double().sum()) if self.reads_values else mask.sum()
        y = (self.layer(pair) * mask[:, None, :, None]).sum(2) / count + single.cumsum(1)
        return y, pair + y[:, None], y.sum(1)


@pytest.mark.filterwarnings("ignore:masked_vmap runs the model on each sample")
@pytest.mark.parametrize("reads_values", [False, True])
@pytest.mark.parametrize("rows", [["011010", "111111", "000110"], ["1011", "1101"]])
def test_a_missing_residue_reaches_a_model_that_takes_the_mask(rows, reads_values):
    mask = torch.tensor([[int(own) for own in row] for row in rows]).bool()
    model, pairs = Pairs(reads_values), ml.pair_mask(mask)
    single, pair = (torch.randn(*own.shape, 4).double().requires_grad_() for own in (mask, pairs))
    batched = ml.masked_vmap(model, {"mask": {"single": 1, "pair": (1, 2)}})
    inputs = [ml.fill_padding(*own, torch.nan) for own in ((single, mask), (pair, pairs))]
    ys, masks = batched(*inputs, mask)
    assert ml.explain_masking(batched).route == ("loop" if reads_values else "graph")
    assert_close(
        [masks[0][..., 0], masks[1][..., 0], masks[2].all()], [mask, pairs, torch.tensor(True)]
    )
    found, wanted = [], []
    for n, row in enumerate(rows):
        own = slice(row.index("1"), row.rindex("1") + 1)
        kept, both = mask[n, own], pairs[n, own, own]
        given = single[n, own] * kept[:, None], pair[n, own, own] * both[..., None], kept
        y, z, total = model(*[x[None] for x in given])
        found += [ys[0][n, mask[n]], ys[1][n, pairs[n]], ys[2][n]]
        wanted += [y[0, kept], z[0, both], total[0]]
    sources = [single, pair, *model.parameters()]
    grads = [
        torch.autograd.grad(sum(y.sin().sum() for y in own), sources) for own in (found, wanted)
    ]
    assert_close((found, grads[0]), (wanted, grads[1]))
    assert not ys[0][~mask].any()


def esmfold():
    module = {"sequence_dim": 16, "pairwise_dim": 8, "ipa_dim": 4, "resnet_dim": 8}
    module |= {"num_heads_ipa": 2, "num_blocks": 1, "dropout_rate": 0.0}
    trunk = {"num_blocks": 1, "sequence_state_dim": 16, "pairwise_state_dim": 8, "max_recycles": 1}
    trunk |= {"sequence_head_width": 8, "pairwise_head_width": 4, "structure_module": module}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 33}
    config = transformers.EsmConfig(
        **sizes,
        intermediate_size=16,
        pad_token_id=1,
        mask_token_id=32,
        is_folding_model=True,
        esmfold_config={"trunk": trunk, "fp16_esm": False},
    )
    model = transformers.EsmForProteinFolding(config).eval()
    for own in model.parameters():
        nn.init.normal_(own, std=0.2)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("front", ["mask_model", "masked_vmap"])
@torch.no_grad()
@pytest.mark.full
def test_esmfold_gives_each_protein_its_own_scores(front):
    model, proteins = esmfold(), [torch.randint(20, [n]) for n in (7, 4)]
    wanted, (ids, mask) = [model(x[None]) for x in proteins], ml.pad_sequences(proteins)
    if front == "mask_model":
        found = ml.mask_model(model, "attention_mask")(ids, attention_mask=mask.long())
        positions = found.positions[:, 1]
    else:
        batched = ml.masked_vmap(model, {"attention_mask": {"input_ids": 1}})
        found, _ = batched(ids, attention_mask=mask.long())
        positions = found.positions[1]
    assert_close(found.ptm, torch.stack([own.ptm for own in wanted]))
    assert_close(found.plddt[1, :4], wanted[1].plddt[0])
    assert_close(positions[:, :4].flatten(), wanted[1].positions.flatten(), rtol=1e-4, atol=1e-4)
