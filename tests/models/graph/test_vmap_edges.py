"""Operators at the edges of their arguments: memory, precision, gradients and errors."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from benchmarks.measure import peak_bytes

from ...one_by_one import PACKINGS, assert_matches, packing, pad

X = {"mask": {"x": 1}}


def sequences(lengths=(9, 4, 6), width=4, dtype=torch.float64, scale=1):
    return [(torch.randn(1, n, width, dtype=dtype) * scale).requires_grad_() for n in lengths]


def assert_as_the_loop(run, samples=None, others=(), tolerance=1e-7, ways=PACKINGS):
    """In one graph, and in each of its variants."""
    samples, batched = samples or sequences(), ml.masked_vmap(lambda x: run(x), X, fullgraph=True)
    sources = [x for x in (*samples, *others) if x.requires_grad]
    for way in ways:
        with packing(way):
            found = batched(*pad(samples, [1], "both"))
        assert_matches(found, [*map(run, samples)], sources, tolerance, tolerance)


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(1280, ceil_mode=True),
        nn.AvgPool2d((640, 3), (640, 2), (2, 1), ceil_mode=True),
        nn.AvgPool2d(640, padding=2, ceil_mode=True, count_include_pad=False),
        nn.MaxPool2d(1280, ceil_mode=True),
    ],
)
def test_a_pool_does_not_pad_the_input_to_a_huge_window(pool):
    images = [torch.randn(1, 2, *size).double().requires_grad_() for size in ((7, 7), (3, 5))]
    batched = ml.masked_vmap(pool, {"mask": {"input": (2, 3)}}, fullgraph=True)
    x, mask = pad(images, [2, 3])
    assert_matches(batched(x, mask), [*map(pool, images)], images)
    assert peak_bytes(lambda: batched(x, mask), x.device) < 20 * x.nbytes


@pytest.mark.parametrize("order", [1, 2, 3.5])
def test_distances_take_no_room_for_each_difference(order):
    def run(x):
        return torch.cdist(x, x[:, 1:].sin(), order)

    assert_as_the_loop(run, sequences(width=6))
    x, mask = pad(sequences((60, 50), width=100), [1])
    y, _ = (batched := ml.masked_vmap(run, X))(x, mask)
    assert peak_bytes(lambda: batched(x, mask), x.device) < 8 * (x.nbytes + y.nbytes)


@pytest.mark.parametrize("outputs", [1, 2])
def test_an_adaptive_pool_sums_in_float32(outputs):
    x, mask = torch.full((2, 1, 900), 200.0).half(), ml.lengths_to_mask([900, 800])
    batched = ml.masked_vmap(nn.AdaptiveAvgPool1d(outputs), {"mask": {"input": 2}}, fullgraph=True)
    assert batched(x, mask)[0].unique().tolist() == [200]


@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.float64])
@pytest.mark.parametrize("steps", [1, 7, 32])
def test_linspace_rounds_as_torch_does(dtype, steps):
    def run(x):
        return torch.linspace(0, x.shape[1] - 1, steps, dtype=dtype)[None].long()

    lengths = range(2, 200)
    batched = ml.masked_vmap(run, X, fullgraph=True)
    found, _ = batched(torch.zeros(len(lengths), 199), ml.lengths_to_mask([*lengths]))
    wanted = torch.cat([run(torch.zeros(1, n)) for n in lengths])
    assert torch.equal(found, wanted)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, own: torch.empty_like(x).normal_(generator=own),
        lambda x, own: torch.randn(x.shape, generator=own),
        lambda x, own: torch.full_like(x, 0.5).bernoulli_(0.5, generator=own),
    ],
)
def test_a_generator_of_the_models_own_gives_the_loops_draws(draw):
    generator, samples = torch.Generator().manual_seed(0), sequences()
    wanted = [x + draw(x, generator) for x in samples]
    generator.manual_seed(0)
    with pytest.warns(UserWarning, match="generator of its own"):
        found = ml.masked_vmap(lambda x: x + draw(x, generator), X)(*pad(samples, [1]))
    assert_matches(found, wanted)


@pytest.mark.parametrize("way", PACKINGS)
def test_a_sparse_gradient_has_no_row_for_the_padding(way):
    table, ids = nn.Embedding(9, 2, sparse=True), torch.tensor([[3, 4, 5], [7, 0, 0]])
    batched = ml.masked_vmap(table, {"mask": {"input": 1}}, fullgraph=True)
    with packing(way):
        batched(ids, ids > 0)[0].sum().backward()
    gradient = table.weight.grad.coalesce()
    assert gradient.indices().tolist() == [[3, 4, 5, 7]]
    assert gradient.values().eq(1).all()


READERS = {
    "index": lambda x, i: x[:, i[0]],
    "from_the_end": lambda x, i: x[:, -1 - i[0]],
    "gather": lambda x, i: x.gather(1, i),
    "index_select": lambda x, i: x.index_select(1, i[0]),
    "scatter": lambda x, i: x.scatter(1, i, 5.0),
    "index_put": lambda x, i: x[0].index_put((i[0],), x.new_ones(()))[None],
    "one_hot": lambda x, i: F.one_hot(i, x.shape[1]),
}


@pytest.mark.parametrize("name", READERS)
def test_an_index_beyond_its_sample_raises_as_it_does_in_the_loop(name):
    batched = ml.masked_vmap(READERS[name], X, fullgraph=True)
    x, mask = torch.randn(2, 6), ml.lengths_to_mask([6, 3])
    found = batched(x, torch.tensor([[5], [2]]), mask)
    assert_matches(
        found,
        [READERS[name](x[n : n + 1, : i + 1], torch.tensor([[i]])) for n, i in enumerate([5, 2])],
    )
    with pytest.raises((IndexError, RuntimeError), match="out of (bounds|range)"):
        batched(x, torch.tensor([[5], [3]]), mask)


def test_the_gradient_of_a_cosine_below_eps():
    other = torch.randn(4).double()
    assert_as_the_loop(lambda x: F.cosine_similarity(x, other, -1, eps=0.5), sequences(scale=0.2))


def test_a_repeated_index_is_filled_once():
    value, index = torch.tensor(2.0).double().requires_grad_(), torch.tensor([1, 1, 3])
    assert_as_the_loop(lambda x: x.index_fill(1, index, value), others=[value])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_renorm(dtype):
    tolerance = 4 * torch.finfo(dtype).eps if dtype == torch.bfloat16 else 1e-7
    assert_as_the_loop(lambda x: x.renorm(2, 2, 2.0), sequences(dtype=dtype), tolerance=tolerance)


def test_padding_whole_numbers_and_a_constant_range_of_floats_keep_the_graph():
    assert_as_the_loop(lambda x: F.pad((x[..., 0] * 9).long(), (1, 1), value=-100))
    assert_as_the_loop(lambda x: x * torch.arange(4.0))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_an_rnn_under_autocast_keeps_the_graph(kind, monkeypatch):
    # Without AVX-512, torch hands a bfloat16 LSTM to oneDNN, which has none.
    monkeypatch.setattr(
        torch.backends.mkldnn, "enabled", torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    rnn, samples = kind(4, 3, batch_first=True), sequences(dtype=torch.float32)
    with torch.autocast("cpu"):
        assert_as_the_loop(lambda x: rnn(x)[0], samples, tolerance=0.03, ways=[None])


def flexibly(x):
    from torch.nn.attention.flex_attention import flex_attention

    heads = x.detach()[:, None]
    return flex_attention(heads, heads, heads)[:, 0]


def conditionally(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x.detach(),))


def from_the_lower_right(x):
    from torch.nn.attention.bias import causal_lower_right

    heads, bias = x[:, None], causal_lower_right(2, x.shape[1])
    return F.scaled_dot_product_attention(heads[:, :, -2:], heads, heads, bias)[:, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("run", [flexibly, conditionally, from_the_lower_right])
def test_what_runs_alone_at_worst_runs_in_the_loop(run):
    class Model(nn.Module):
        def forward(self, x):
            return run(x)

    samples = sequences((5, 3), dtype=torch.float32)
    wanted, (x, mask) = [*map(run, samples)], pad(samples, [1], more=0)
    assert_matches(ml.masked_vmap(run, X)(x, mask), wanted, rtol=1e-5, atol=1e-5)
    found = ml.mask_model(Model(), X)(x, mask=mask)
    assert_close([found[n : n + 1, : y.shape[1]] for n, y in enumerate(wanted)], wanted)


@pytest.mark.parametrize("front", ["masked_vmap", "mask_model"])
def test_a_frozen_batch_norm_has_its_gradient_in_the_loop(front):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(4).double().eval()

        def forward(self, x, normalise=None):
            y = (normalise or self.norm)(x.mT[:, :, None].contiguous())
            return y.permute(0, 3, 1, 2).contiguous()[..., 0] * len(range(x.shape[1]))

    def by_hand(x):
        return x / (1 + 1e-5) ** 0.5 * model.norm.weight[:, None, None]

    model, samples = Model(), sequences()
    wanted, (x, mask) = [model(own, by_hand) for own in samples], pad(samples, [1], more=0)
    if front == "masked_vmap":
        with pytest.warns(UserWarning, match="each sample in turn"):
            found = ml.masked_vmap(model, X)(x, mask=mask)
    else:
        found = ml.mask_model(model, X)(x, mask=mask), mask[..., None]
    assert_matches(found, wanted, [*samples, model.norm.weight])


def test_capture_refuses_a_graph_that_would_serve_one_length():
    batched = ml.masked_vmap(nn.Sequential(nn.Flatten(), nn.Linear(20, 2)), {"mask": {"input": 1}})
    with pytest.raises(RuntimeError, match="would hold only where"):
        batched.capture(torch.randn(2, 5, 4), ml.lengths_to_mask([5, 5]))


def test_a_batch_of_no_samples_gives_no_rows():
    batched = ml.masked_vmap(nn.Linear(4, 3), {"mask": {"input": 1}})
    y, mask = batched(torch.ones(0, 5, 4), torch.ones(0, 5))
    assert (len(y), y.shape[2], len(mask), y.requires_grad) == (0, 3, 0, True)


def test_outputs_share_no_memory_unless_the_models_do():
    batched = ml.masked_vmap(lambda x: (x * 2, x * 2, (x * 2).mT, x.clone(), x.to(x)), X)
    x = torch.ones(2, 3, 3)
    for mask in (torch.ones(2, 3), ml.lengths_to_mask([3, 2])):
        outputs, _ = batched(x, mask)
        assert len({y.untyped_storage().data_ptr() for y in (x, *outputs[:4])}) == 5


def untamed(x):
    """Its padding is not finite, since no gradient passes through it."""
    return x.detach().abs().log()


def without_gradient(x, layer):
    hidden = layer(x)
    with torch.no_grad():
        scale = hidden.sin()
    return hidden * scale


def with_untamed_keys(x, layer):
    heads = layer(x)[:, None]
    return F.scaled_dot_product_attention(heads, untamed(x)[:, None], heads)


GUARDED = {
    "no_grad": without_gradient,
    "layer_norm": lambda x, layer: F.layer_norm(untamed(x), [4], layer.bias),
    "einsum_over_the_padding": lambda x, layer: torch.einsum("bld,ble->bde", layer(x), x.cos()),
    "einsum_beside_it": lambda x, layer: torch.einsum("bld,de->ble", untamed(x), layer.weight),
    "attention": with_untamed_keys,
    "transposed": lambda x, layer: F.conv_transpose1d(x.mT, layer.weight.view(4, 2, 2), stride=2),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", GUARDED)
def test_what_a_rule_does_about_the_padding_is_needed_in_each_variant(name):
    layer = nn.Linear(4, 4).double()
    assert_as_the_loop(lambda x: GUARDED[name](x, layer), others=list(layer.parameters()))


@pytest.mark.every_case
@pytest.mark.parametrize("way", PACKINGS)
def test_batch_norm_over_two_padded_axes_takes_the_whole_batch_in_each_variant(way):
    images = [torch.randn(1, 2, *size).double() for size in ((5, 3), (2, 4))]
    wanted = F.batch_norm(torch.cat([x.flatten(2) for x in images], 2), None, None, training=True)
    norm = nn.BatchNorm2d(2).double()
    with packing(way):
        y, kept = ml.masked_vmap(norm, {"mask": {"input": (2, 3)}})(*pad(images, [2, 3]))
    assert_close(y.movedim(1, -1)[kept[:, 0]], wanted[0].T)


def test_an_infinite_factor_makes_no_nan_of_the_padding():
    def run(x):
        y = x * x.new_full([4], torch.inf)
        return y, y.abs().sum(1)

    samples = sequences()
    assert_matches(ml.masked_vmap(run, X, fullgraph=True)(*pad(samples, [1])), [*map(run, samples)])
