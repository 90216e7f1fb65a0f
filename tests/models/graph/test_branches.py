"""A model that pads only if it has to has one graph. Any other branch keeps its graphs apart."""

import math
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml
from masked_layers._models.graph.capture.branches import merging

from ...one_by_one import PACKINGS, assert_matches, packing, pad

pytestmark = pytest.mark.every_case
X = {"mask": {"x": 2}}


def blocks(x, size=4):
    """It fails unless `size` divides the length, and tells where the padding went."""
    y = x.unflatten(2, (-1, size))
    return (y + y.mean(3, keepdim=True).sin() + x.shape[2]).flatten(2)


def up_to_a_multiple(x):
    if x.shape[2] % 4 != 0:
        x = F.pad(x, (0, 4 - x.shape[2] % 4), value=0.5)
    return blocks(x)


def cropped_again(x):
    more, rest = 0, x.size(2) % 4
    if rest > 0:
        more += 4 - rest
        x = F.pad(x, (0, more))
    y = blocks(x)
    if more:
        y = y[..., :-more].contiguous()
    return y


def centred(x):
    x = x[..., ::2]
    if x.shape[2] % 4:
        more = 4 - x.shape[2] % 4
        x = F.pad(x, (more // 2, more - more // 2), "replicate")
    return blocks(x)


def by_a_flag(x):
    length = x.shape[2]
    is_odd = length % 2 == 1
    if is_odd:
        x = nn.ConstantPad1d((1, 0), 2.0)(x)
    y = blocks(x, 2)
    return y[:, :, 1:] if is_odd else y


def with_zeros_joined(x):
    length = x.shape[2]
    if length % 3 != 0:
        total = (length // 3 + 1) * 3
        y = torch.cat([x, torch.zeros(x.shape[0], 2, total - length, dtype=x.dtype)], 2)
    else:
        total, y = length, x
    return y.reshape(-1, 2, total // 3, 3).cumsum(3).flatten(2)


def with_its_end_repeated(x):
    if x.shape[2] % 2:
        x = torch.cat([x, x[..., -1:]], dim=-1)
    return blocks(x, 2)


def _padded(x, size):
    rest = x.shape[2] % size
    if rest == 0:
        return x, 0
    more = size - rest
    return F.pad(x, (more, 0)), more


def by_an_early_return(x):
    y, more = _padded(x, 4)
    return blocks(y)[..., more:]


def as_tensorflow_does(x):
    if x.shape[2] % 2 == 0:  # noqa: SIM108
        more = max(5 - 2, 0)
    else:
        more = max(5 - x.shape[2] % 2, 0)
    return F.avg_pool1d(F.pad(x, (more // 2, more - more // 2)), 5, 2)


def up_to_a_least_length(x):
    if x.shape[2] < 9:
        x = F.pad(x, (0, 9 - x.shape[2]))
    return F.max_pool1d(x, 9, 1)


def as_a_unet_does(x):
    skips = []
    for _ in range(3):
        skips.append(x)
        x = F.avg_pool1d(x, 2, ceil_mode=True).sin()
    for skip in reversed(skips):
        x = x.repeat_interleave(2, 2)
        if x.shape != skip.shape:
            x = F.interpolate(x, size=skip.shape[2:], mode="linear")
        x = x + skip
    return x


def with_a_float(x):
    length = len(x[0, 0])
    if length % 4 and isinstance(length, int):
        x = F.pad(x, (0, int(math.ceil(length / 4) * 4) - length))
    return blocks(x)


def through_a_list(x):
    sides = [0, 0]
    if x.shape[2] % 2:
        sides[1] = 1
    return blocks(F.pad(x, sides, "replicate"), 2)


def _exists(value):
    return value is not None


def _zeros_before(x, count, value=0.0):
    """A helper of the model's own."""
    return F.pad(x, (count, 0), value=value)


def through_helpers(x):
    kept = None
    if x.shape[2] % 4 > 0:
        x = _zeros_before(x, count=4 - x.shape[2] % 4)
        if _exists(kept):
            kept = _zeros_before(kept, 1)
    return blocks(x)


def _to_a_multiple(x, size):
    count = x.shape[2] / size
    if count.is_integer():
        return False, x
    return True, F.pad(x, (0, math.ceil(count) * size - x.shape[2]))


def by_a_flag_that_is_returned(x):
    is_padded, y = _to_a_multiple(x, 4)
    y = blocks(y)
    if is_padded:
        y = y[..., : x.shape[2]]
    return y


MERGED = [up_to_a_multiple, cropped_again, centred, by_a_flag, with_zeros_joined, with_a_float]
MERGED += [with_its_end_repeated, by_an_early_return, as_tensorflow_does, up_to_a_least_length]
MERGED += [as_a_unet_does, through_a_list, through_helpers, by_a_flag_that_is_returned]


def sequences(lengths):
    return [torch.randn(1, 2, n, dtype=torch.float64, requires_grad=True) for n in lengths]


@pytest.mark.parametrize("first", [24, 23])
@pytest.mark.parametrize("run", MERGED)
def test_one_graph_serves_every_length(run, first):
    batched = ml.masked_vmap(run, X, fullgraph=True)
    captured = batched.capture(*pad(sequences([first]), [2]))
    batched(*pad(sequences([first]), [2]))
    samples = sequences(range(max(captured.shortest["mask"], 2), 27))
    assert len(samples) > 15
    for way in PACKINGS:
        with packing(way):
            assert_matches(batched(*pad(samples, [2], "both")), [*map(run, samples)], samples)
    assert ml.explain_masking(batched).graphs == 1
    assert_matches(captured(*pad(samples, [2])), [*map(run, samples)], samples)


def scales_too(x):
    if x.shape[2] % 2:
        x = F.pad(x, (0, 1)) * 2
    return x


def pads_with_another_value(x):
    if x.shape[2] % 2:  # noqa: SIM108
        x = F.pad(x, (0, 1), value=1)
    else:
        x = F.pad(x, (0, 2), value=2)
    return x


def shifts(x):
    if x.shape[2] % 2:
        x = F.pad(x, (1, -1))
    return x


def keeps_a_word(x):
    mode = "constant"
    if x.shape[2] % 2:
        x, mode = F.pad(x, (0, 1)), "replicate"
    return F.pad(x, (1, 0), mode)


def compares_a_flag(x):
    is_odd = x.shape[2] % 2 == 1
    return x * (is_odd is True)


def appends(x):
    parts = [x]
    if x.shape[2] % 2:
        parts.append(x[..., :1])
    return torch.cat(parts, 2)


def extends(x):
    parts = same = [x]
    if x.shape[2] % 2:
        parts += [x[..., :1]]
    return torch.cat(same, 2)


def writes_to_what_may_be_its_input(x):
    x = y = x * 1
    if x.shape[2] % 2:
        y = F.pad(x, (0, 1))
    y += 1
    return x


def changes_the_dtype(x):
    y = x.float()
    if x.shape[2] % 2:
        y = torch.cat([y, x[..., :1]], 2)
    return x * y.element_size()


def differs_at_one_length(x):
    more = 0
    if x.shape[2] % 2:
        more = 1 + max(0, 1 - abs(x.shape[2] - 91))
    return F.pad(x, (0, more))


def takes_from_an_iterator(x):
    counts, more = iter([1, 2]), 0
    if x.shape[2] % 2:
        more, _ = counts
    return F.pad(x, (0, more + len([*counts])))


def compares_a_returned_flag(x):
    return x * (_to_a_multiple(x, 2)[0] is True)


def _counted(x, calls):
    calls["count"] += 1
    return F.pad(x, (0, 1))


def has_a_helper_with_an_effect(x):
    calls = {"count": 1}
    if x.shape[2] % 2:
        x = _counted(x, calls)
    return x * calls["count"]


def names_one_copy_twice(x):
    y, z = x * 1, x * 1
    if x.shape[2] % 2:
        y = z = F.pad(y, (0, 1))
    y += 1
    return z


def hands_on_a_list_that_it_has_changed(x):
    sides = [0, 0]
    if x.shape[2] % 2:
        sides[1] = 1
        chosen = sides
    else:
        chosen = [0, 0]
    return F.pad(x, chosen)


TRAPS = [scales_too, pads_with_another_value, shifts, keeps_a_word, compares_a_flag, appends]
TRAPS += [extends, writes_to_what_may_be_its_input, changes_the_dtype, differs_at_one_length]
TRAPS += [takes_from_an_iterator, compares_a_returned_flag, has_a_helper_with_an_effect]
TRAPS += [names_one_copy_twice, hands_on_a_list_that_it_has_changed]


@pytest.mark.parametrize("first", [20, 21])
@pytest.mark.parametrize("run", TRAPS)
def test_any_other_branch_is_right_too(run, first, monkeypatch):
    monkeypatch.setattr("masked_layers._models.graph.learning.fault_of", lambda *_: None)
    batched = ml.masked_vmap(run, X, fullgraph=True)
    for lengths in ([first], [4, 5, 6, 7, 91, 92]):
        samples = sequences(lengths)
        assert_matches(batched(*pad(samples, [2])), [*map(run, samples)], samples)


def test_a_wrong_guess_at_the_padding_only_narrows_the_graph(monkeypatch):
    monkeypatch.setattr(
        merging.sizes,
        "all_hold",
        lambda own, given, stock=merging.sizes.all_hold: isinstance(own, list) or stock(own, given),
    )
    monkeypatch.setattr("masked_layers._models.graph.learning.fault_of", lambda *_: None)
    batched, samples = ml.masked_vmap(up_to_a_multiple, X, fullgraph=True), sequences([17, 8])
    assert_matches(batched(*pad(samples, [2])), [*map(up_to_a_multiple, samples)], samples)
    assert ml.explain_masking(batched).graphs == 2


def test_a_file_that_has_changed_since_its_import_is_not_believed(tmp_path):
    source = "def run(x):\n    if x.shape[2] % 2:\n        x = pad(x, (0, {}))\n    return x\n"
    (path := tmp_path / "model.py").write_text(source.format(3))
    exec(compile(source.format(1), path, "exec"), members := {"pad": F.pad})
    batched, samples = ml.masked_vmap(members["run"], X, fullgraph=True), sequences([5, 4])
    assert_matches(batched(*pad(samples, [2])), [*map(members["run"], samples)], samples)
    assert ml.explain_masking(batched).graphs == 2


def test_another_thread_runs_the_function_as_it_is(monkeypatch):
    (x,), code, found = sequences([5]), cropped_again.__code__, []

    def results(self, statement, stock=merging.Merger.results):
        thread = threading.Thread(target=lambda: found.append(cropped_again(x)))
        thread.start()
        thread.join()
        return stock(self, statement)

    monkeypatch.setattr(merging.Merger, "results", results)
    ml.masked_vmap(cropped_again, X)(*pad(sequences([6, 8]), [2]))
    assert cropped_again.__code__ is code
    assert_close(found, [cropped_again(x)] * max(len(found), 1))


def test_a_batch_norm_and_a_loss_take_lengths_of_either_parity():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2, dtype=torch.float64)

        def forward(self, x):
            return self.norm(up_to_a_multiple(x))

    samples, model = sequences([8, 5, 3]), ml.mask_model(Model(), X)
    x, mask = pad(samples, [2], more=0)
    found, each = model(x, mask=mask), [*map(up_to_a_multiple, samples)]
    wanted = F.batch_norm(torch.cat(each, 2), None, None, training=True).split([8, 8, 4], 2)
    assert ml.explain_masking(model).route == "graph"
    assert_close([found[n : n + 1, :, : y.shape[2]] for n, y in enumerate(wanted)], [*wanted])


IMAGES = [(41, 64), (64, 38), (47, 53), (56, 56)]
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 3, "patch_size": 4}
MAMBA = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("swin", SWIN),
        pytest.param("mobilenet_v2", {"depth_multiplier": 0.1}, marks=pytest.mark.heavy),
        ("mamba2", MAMBA | {"num_hidden_layers": 2, "chunk_size": 8, "vocab_size": 50}),
    ],
)
def test_models_of_transformers(family, options):
    if family == "mamba2" and torch.__version__ < "2.7":
        pytest.skip("it asks there whether the sample is one chunk")
    config = transformers.AutoConfig.for_model(family, use_cache=False, **options)
    model = transformers.AutoModel.from_config(config).eval()
    samples = [torch.randn(1, 3, *size) for size in IMAGES]
    if family == "mamba2":
        samples = [torch.randint(50, [1, n]) for n in (19, 16, 3, 8)]
    axes = (1,) if family == "mamba2" else (2, 3)

    def run(x):
        return model(x).last_hidden_state

    with torch.no_grad():
        captured = ml.masked_vmap(run, {"mask": {"x": axes}}).capture(*pad(samples, axes))
        assert_matches(captured(*pad(samples, axes)), [*map(run, samples)], rtol=1e-4, atol=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("run", [cropped_again, through_a_list])
def test_the_one_graph_exports(run):
    x, mask = pad([own.detach() for own in sequences([23, 9])], [2])
    graph, any_size = ml.masked_vmap(run, X).capture(x, mask=mask), torch.export.Dim.DYNAMIC
    axes = {"x": {0: any_size, 2: any_size}, "mask": {0: any_size, 1: any_size}}
    program = torch.export.export(graph, (x,), {"mask": mask}, dynamic_shapes=axes).module()
    for lengths in ([12, 7, 30], [5, 8, 33]):
        samples = [own.detach() for own in sequences(lengths)]
        x, mask = pad(samples, [2])
        assert_matches(program(x, mask=mask), [*map(run, samples)])
