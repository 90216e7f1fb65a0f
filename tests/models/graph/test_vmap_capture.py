"""The module that masked_vmap's `capture` returns: eager, compiled, exported and in ONNX."""

import copy
import io
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch._functorch import config as functorch_config
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import masked_layers as ml
from masked_layers._models.graph.packing.estimate import Estimate

from ...architectures import ARCHITECTURES
from ...one_by_one import assert_matches, pad
from ...programs import IDIOMS, model_of

X = {"mask": {"x": 1}}


class Speech(nn.Module):
    def __init__(self, rnn=nn.LSTM):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(1, 8, 10, 5), nn.GroupNorm(2, 8)
        self.rnn = rnn(8, 6, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(F.max_pool1d(self.norm(self.conv(x[:, None])).relu(), 2).mT)


def clips(*lengths):
    return [torch.randn(1, n) for n in lengths]


def captured(model, samples, masks=X):
    given = pad(samples, [1])
    return ml.masked_vmap(model, masks).capture(*given), given


def check(run, model, samples, side="right", **options):
    wanted = [model(x) if x.numel() else None for x in samples]
    assert_matches(run(*pad(samples, [1], side)), wanted, **{"rtol": 1e-4, "atol": 1e-5} | options)


def exported(graph, given):
    return torch.export.export(graph, given, dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2)


def in_onnxruntime(program):
    import onnxruntime

    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model)

    def run(*given):
        feed = {
            own.name: x.detach().numpy() for own, x in zip(session.get_inputs(), given, strict=True)
        }
        outputs = [torch.from_numpy(y) for y in session.run(None, feed)]
        return pytree.tree_unflatten(outputs, program.call_spec.out_spec)

    return run


@pytest.mark.full
def test_a_speech_model_is_right_in_export_and_onnxruntime_at_other_lengths():
    model = Speech().eval()
    graph, given = captured(model, clips(900, 610, 433))
    assert (graph.shortest, graph.longest) == ({"mask": 15}, {"mask": None})
    program = exported(graph, given)
    for run in (graph, program.module(), session := in_onnxruntime(program)):
        check(run, model, clips(1501, 700, 1111, 302))
        check(run, model, clips(15, 0, 46), "left")
        check(run, model, clips(77, 23), "both")
    x, mask = pad(clips(40, 14, 30), [1])
    mask[2, 7] = False
    (y, _), (y_mask, _) = session(x, mask)
    assert (
        y.isnan().flatten(1).all(1).tolist()
        == (~y_mask.flatten(1).any(1)).tolist()
        == [False, True, True]
    )
    with pytest.raises(ValueError, match="Sample 1 has a hole, or a length.*shortest"):
        graph(x, mask)


@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.slow(cases=1)
@pytest.mark.heavy
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its scan is a prototype")
def test_it_compiles_whole_and_once_and_trains(rnn):
    model, graphs = Speech(rnn), []
    graph, _ = captured(model, clips(90, 61, 43))

    def backend(module, inputs):
        graphs.append(module)
        return module

    compiled = torch.compile(graph, fullgraph=True, dynamic=True, backend=backend)
    for samples in (clips(150, 71, 0), clips(64, 33, 21, 15, 50)):
        check(compiled, model, samples, "left", sources=[*model.parameters()], atol=1e-4)
    assert len(graphs) == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(4, 256), nn.Linear(256, 4)

    def forward(self, x):
        y = self.narrow(self.wide(x).tanh()) + torch.arange(x.shape[1])[:, None]
        return {"states": F.scaled_dot_product_attention(y, y, y), "pooled": y.mean(1)}


def rows_in_products(seen):
    """A back end that notes how many rows each of the wide products gets."""

    def backend(module, inputs):
        class Counting(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                y = super().call_function(target, args, kwargs)
                if "linear" in str(target) and y.shape[-1] == 256:
                    seen.append(y.numel() // 256)
                return y

        return Counting(module).run

    torch.compiler.reset()
    return backend


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("front", ["masked_vmap", "mask_model", "capture"])
@pytest.mark.every_case
@pytest.mark.heavy
def test_compiled_code_skips_the_padding_in_one_graph(front):
    if front == "capture" and torch.__version__ < "2.13":
        pytest.skip("its compiler takes no sizes from values")
    if front == "mask_model" and torch.__version__ < "2.7":
        pytest.skip("it compiles again for another shape")
    model, stock, seen = Block().double(), Block().double(), []
    batched, options = ml.masked_vmap(model, X), {"dynamic": True}
    if front == "capture":
        batched, options["fullgraph"] = batched.capture(*pad(own_samples(9, 7), [1])), True
    elif front == "mask_model":
        batched = ml.mask_model(model, X, skip_padding=True)
    stock.wide, stock.narrow = model.wide, model.narrow
    compiled = torch.compile(batched, backend=rows_in_products(seen), **options)

    def run(x, mask):
        found = compiled(x, mask=mask)
        masks = {"states": mask[..., None], "pooled": mask.any(1, True)}
        return (found, masks) if front == "mask_model" else found

    with mock.patch.object(Estimate, "cheapest", return_value="rows"):
        check(run, stock, own_samples(11, 3, 6), sources=[*model.parameters()])
        with torch.compiler.set_stance("fail_on_recompile"):
            check(run, stock, own_samples(2, 17, 5, 8, 1), "left", sources=[*model.parameters()])
    assert seen == [20, 33]


@pytest.mark.heavy
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its compiler takes no sizes from values")
def test_a_shipped_graph_skips_the_padding_unless_it_is_told_not_to():
    from torch.utils.flop_counter import FlopCounterMode

    model, samples, work = Block().eval(), own_samples(30, 2, 4, dtype=torch.float32), []
    graph, given = captured(model, own_samples(9, 7, dtype=torch.float32))
    assert graph.output_names == ["states", "pooled", "states_mask", "pooled_mask"]
    for skips in (None, False):
        graph.skip_padding = skips
        assert copy.deepcopy(graph).skip_padding is skips
        run = exported(graph, given).module()
        check(run, model, samples)
        with FlopCounterMode(display=False) as counter:
            run(*pad(samples, [1]))
        work.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    assert work == [rows * 4 * 4 * 256 for rows in (36, 3 * 32)]


@pytest.mark.full
def test_onnxruntime_skips_the_padding_and_keeps_a_nan_to_its_sample():
    model = Block().eval()
    program = exported(*captured(model, own_samples(9, 7, dtype=torch.float32)))
    assert "nonzero" in str(program.graph)
    run, samples = in_onnxruntime(program), own_samples(30, 2, 0, 4, dtype=torch.float32)
    check(run, model, samples, "both")
    check(run, model, own_samples(1, dtype=torch.float32))
    samples[0][0, -1] = torch.nan
    assert run(*pad(samples, [1]))[0]["states"][1:].isfinite().all()


@pytest.mark.parametrize("scale", [1, 2])
def test_a_shortcut_for_length_1_needs_no_graph_if_it_changes_nothing(scale):
    def model(x):
        y = F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=x.shape[1] > 1)
        return y * (scale if x.shape[1] == 1 else 1)

    batched = ml.masked_vmap(model, X, fullgraph=True)
    check(batched, model, own_samples(5, 1, 3))
    assert ml.explain_masking(batched).graphs == scale
    graph, _ = captured(model, own_samples(5, 3))
    assert graph.shortest == {"mask": scale}
    check(graph, model, own_samples(4, scale))


def test_a_causal_language_model_is_captured_with_a_sample_of_length_1():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.Qwen2Config(
        **sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False
    )
    model, samples = (
        transformers.Qwen2Model(config).eval(),
        [torch.randint(20, [1, n]) for n in (6, 1)],
    )
    graph, given = captured(model, samples, {"attention_mask": {"input_ids": 1}})
    assert_matches(graph(*given), [*map(model, samples)], rtol=1e-4, atol=1e-5)
    assert graph.output_names == ["last_hidden_state", "last_hidden_state_mask"]


@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU])
def test_it_reads_no_value_on_the_meta_device(rnn):
    graph, given = captured(Speech(rnn), clips(90, 61))
    wanted = graph(*given)
    found = graph.to("meta")(*[x.to("meta") for x in given])
    assert pytree.tree_map(lambda x: (x.shape, x.is_meta), found) == pytree.tree_map(
        lambda x: (x.shape, True), wanted
    )


SEVERAL = ("[n % 3]", "if n >", "min(n,")


def own_samples(*lengths, dtype=torch.float64):
    return [torch.randn(1, n, 4, dtype=dtype) for n in lengths]


@pytest.mark.parametrize(
    "idiom", [own for own in IDIOMS if not any(part in own for part in SEVERAL)]
)
@pytest.mark.parametrize("form", ["eager", "export", "onnx"])
@pytest.mark.slow(cases=3)
@pytest.mark.heavy
def test_each_idiom_is_captured_for_all_lengths(idiom, form):
    if form == "onnx" and "cummax" in idiom:
        pytest.skip("torch cannot write cummax in ONNX")
    if form != "eager" and "rnn" in idiom and torch.__version__ < "2.7":
        pytest.skip("its scan is a prototype")
    dtype = torch.float32 if form == "onnx" else torch.float64
    model = model_of([idiom]).to(dtype)
    run, given = captured(model, own_samples(12, 9, 7, dtype=dtype))
    assert run.shortest["mask"] <= 4
    if form != "eager":
        program = exported(run, given)
        run = program.module() if form == "export" else in_onnxruntime(program)
    for lengths in [(21, 4, 0, 14), (10, 18), (15, 16, 5), (8, 8)]:
        check(run, model, own_samples(*lengths, dtype=dtype), "both")


def test_a_transformer_states_its_longest_length_and_takes_keywords():
    own = ARCHITECTURES["bert"]
    model, (x, mask) = own.build(), own.batch()
    batched = ml.masked_vmap(model, {"attention_mask": {"input_ids": 1}})
    graph = batched.capture(**own.inputs(x, mask), output_hidden_states=True)
    assert graph.longest == {"attention_mask": 512}
    samples = [own.make(1, n) for n in (30, 2, 11)]
    x, mask = pad(samples, [1], "left")
    wanted = [model(ids, output_hidden_states=True) for ids in samples]
    assert_matches(graph(x, mask.long(), output_hidden_states=True), wanted, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="captured with output_hidden_states=True"):
        graph(x, mask.long(), output_hidden_states=False)


@pytest.mark.parametrize(
    ("model", "guard"),
    [
        (lambda x: x if x.shape[1] % 2 else -x, "mask_length // 2"),
        (lambda x: x if x.shape[1] > 5 else -x, "mask_length >= 6"),
        (lambda x: x if x.shape[1] < 5000 else -x, "4999 >= mask_length"),
    ],
)
def test_a_branch_on_the_length_is_an_error_that_names_the_guard(model, guard):
    with pytest.raises(RuntimeError, match=f"only where.*{guard}.*test_vmap_capture.py"):
        captured(model, clips(9, 7))


def test_it_shares_the_parameters_and_can_be_copied_and_stored():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Softmax(1)).double().eval()
    graph, given = captured(model, own_samples(5, 3), {"mask": {"input": 1}})
    model[0].weight = nn.Parameter(torch.randn(4, 4).double())
    check(graph, model, own_samples(7, 2))
    torch.save(graph, stored := io.BytesIO())
    for twin in (
        copy.deepcopy(graph),
        torch.load(io.BytesIO(stored.getvalue()), weights_only=False),
    ):
        assert next(twin.parameters()) is not model[0].weight
        check(twin, model, own_samples(7, 2))
    with pytest.raises(RuntimeError, match="Capture it again"):
        graph.train()(*given)


def test_export_of_the_batched_model_points_to_capture():
    with pytest.raises(RuntimeError, match="its method capture"):
        torch.export.export(
            ml.masked_vmap(nn.Softmax(1), {"mask": {"input": 1}}),
            pad(clips(5, 3), [1]),
            strict=False,
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.full
@functorch_config.patch(donated_buffer=False)  # for two backward passes
def test_a_speech_model_compiles_in_inductor(trains):
    model = Speech()
    with torch.set_grad_enabled(trains):
        compiled = torch.compile(
            captured(model, clips(90, 61, 43))[0], fullgraph=True, dynamic=True
        )
        for samples in (clips(150, 71, 33), clips(64, 33, 21, 15, 50)):
            check(compiled, model, samples, sources=[*model.parameters()], atol=1e-4)


def test_a_model_that_takes_only_multiples_of_a_frame():
    def run(x):
        return x.reshape(1, -1, 80).cumsum(1)

    x, lengths = torch.randn(2, 1600), [1600, 800]
    graph = ml.masked_vmap(run, {"mask": {"x": 1}}).capture(x, mask=ml.lengths_to_mask(lengths))
    assert graph.longest == {"mask": None}
    for own in (lengths, [160, 1520]):
        y, _ = graph(x, mask=ml.lengths_to_mask(own, 1600))
        assert_close(y[1:, : own[1] // 80], run(x[1:, : own[1]]))
    with pytest.raises(ValueError, match="Sample 1 has"):
        graph(x, mask=ml.lengths_to_mask([1600, 801]))


@pytest.mark.parametrize(
    ("run", "lengths", "cause"),
    [
        (lambda x: x * 2 if x.shape[1] != 1 else x, [9, 1], "holds only where"),
        (lambda x: x * 2 if x.shape[1] in (700, 2100) else x.view(1, 3, 3), [2100, 700], "only"),
        (lambda x: x * len(f"{x.shape[1]}"), [12, 3], "another result"),
    ],
)
def test_capture_refuses_a_graph_that_its_own_example_fails(run, lengths, cause):
    x, mask = torch.randn(2, max(lengths)), ml.lengths_to_mask(lengths)
    with pytest.raises(RuntimeError, match=f"no single graph.*{cause}"):
        ml.masked_vmap(run, {"mask": {"x": 1}}).capture(x, mask=mask)


def test_a_captured_graph_refuses_another_setting_or_width():
    x, mask = torch.randn(2, 5), ml.lengths_to_mask([5, 3])
    graph = ml.masked_vmap(lambda x, scale: x * scale, {"mask": {"x": 1}}).capture(
        x, 2.0, mask=mask
    )
    with pytest.raises(ValueError, match=r"captured with scale=2.0, got 3.0"):
        graph(x, 3.0, mask=mask)
    with pytest.raises(ValueError, match=r"must have the width \[5\]"):
        graph(x, 2.0, mask=mask[:, :4])
