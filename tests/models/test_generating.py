"""`generate` under mask_model, with its options. The oracle is the stock model on each prompt."""

import copy
import io
import pickle

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import masked_layers as ml
from masked_layers._models import generating, repeats
from masked_layers._models.calls.reading import Reader

from ..families import VOCABULARY, tiny
from .test_hosts import t5

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]


def texts(lengths=(11, 2, 7, 2), most=VOCABULARY):
    return [torch.randint(3, most, [length]) for length in lengths]


def batched(prompts, side="left"):
    ids, mask = ml.pad_sequences(prompts, padding_side=side)
    return {"input_ids": ids, "attention_mask": mask.long()}


def masked(model):
    return ml.mask_model(copy.deepcopy(model), "attention_mask")


def assert_own_tokens(stock, prompts, model=None, side="left", **options):
    """Returns the route."""
    model, given = model or masked(stock), batched(prompts, side)
    found, width = model.generate(**given, **options), given["input_ids"].shape[1]
    for rows, x, ids in zip(found.chunk(len(prompts)), prompts, given["input_ids"], strict=True):
        wanted = stock.generate(input_ids=x[None], **options)[:, len(x) :]
        assert torch.equal(rows[:, :width], ids.expand(len(rows), -1))
        assert torch.equal(rows[:, width:][:, : wanted.shape[1]], wanted)
        assert not rows[:, width + wanted.shape[1] :].any()
    return ml.explain_masking(model).route


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"max_new_tokens": 5, "cache_implementation": "static"}, "plain"),
        ({"max_new_tokens": 5, "num_beams": 3, "num_return_sequences": 2}, "plain"),
        ({"max_new_tokens": 5, "do_sample": True, "top_k": 1}, "plain"),
        ({"max_new_tokens": 9, "eos_token_id": [*range(3, 12)]}, "plain"),
        ({"max_length": 14}, "loop"),
        ({"max_length": 14, "num_beams": 2, "num_return_sequences": 2}, "loop"),
        ({"max_new_tokens": 9, "min_length": 8, "eos_token_id": [*range(3, 50)]}, "loop"),
        ({"max_new_tokens": 6, "no_repeat_ngram_size": 1}, "loop"),
    ],
    ids=str,
)
def test_options(options, route):
    assert assert_own_tokens(tiny("gemma2"), texts(), **options) == route


@pytest.mark.parametrize("beams", [1, 2])
def test_a_repetition_penalty_does_not_count_the_padding(beams):
    stock, prompts = tiny("llama"), texts()
    options = {"max_new_tokens": 3, "repetition_penalty": 1.5, "num_beams": beams}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    found = (model := masked(stock)).generate(**batched(prompts), **options).scores
    wanted = [stock.generate(x[None], **options).scores for x in prompts]
    assert_close(found[1], torch.cat([own[1] for own in wanted]))
    assert ml.explain_masking(model).route == "plain"


@pytest.mark.parametrize("lengths", [[5], [5, 5]])
def test_a_static_cache_without_padding(lengths):
    options = {"max_new_tokens": 3, "cache_implementation": "static"}
    assert assert_own_tokens(tiny("mistral"), texts(lengths), **options) == "plain"


@pytest.mark.parametrize(("family", "route"), [("bart", "plain"), ("rwkv", "loop")])
def test_prompts_of_one_length_run_together_unless_the_model_mixes_them(family, route):
    assert assert_own_tokens(tiny(family), texts([3, 3, 3]), max_new_tokens=6) == route


def products_in(run, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        result = run(*args, **kwargs)
    return result, counter.get_flop_counts()["Global"][torch.ops.aten.mm]


@pytest.mark.parametrize("skips", [True, False])
def test_the_first_step_skips_the_padding_on_the_cpu(skips):
    stock, prompts = tiny("llama", hidden_size=256, intermediate_size=512), texts([90, 3, 20, 7])
    model = ml.mask_model(copy.deepcopy(stock), "attention_mask", skip_padding=skips)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    model.generate(**batched(prompts), **options)
    (found, ours), (_, whole) = (
        products_in(own.generate, **batched(prompts), **options) for own in (model, stock)
    )
    wanted = [torch.stack(stock.generate(x[None], **options).logits) for x in prompts]
    assert_close(torch.stack(found.logits), torch.cat(wanted, 1), atol=1e-4, rtol=1e-4)
    assert ours < 0.5 * whole if skips else ours == whole
    assert ml.explain_masking(model).skipped == pytest.approx(1 - ours / whole, abs=0.05)
    assert not torch.overrides.has_torch_function((prompts[0],))


@torch.no_grad()
def test_only_rows_that_are_equal_throughout_share_a_product():
    x, weight = torch.randn(1, 1, 256).repeat(2, 40, 1), torch.randn(512, 256)
    x[0, 5, -1], x[0, 9:11, 3], x[1, 7:9, 100] = 1e-30, torch.nan, torch.inf
    x[0, 6, -1] = 2e-30
    found, products = products_in(repeats.linear, x, weight)
    assert_close(found, F.linear(x, weight), equal_nan=True, atol=1e-4, rtol=1e-4)
    assert products == 10 * 2 * weight.numel()


@pytest.mark.parametrize("how", ["its own", "forward", "module"])
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot compile the stock model whole")
def test_a_static_cache_that_is_compiled_as_one_graph(how):
    stock, graphs = tiny("llama", num_hidden_layers=1), []
    compiling = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    model, options = masked(stock), {"max_new_tokens": 3, "cache_implementation": "static"}
    torch.compiler.reset()
    if how == "forward":
        model.forward = torch.compile(model.forward, **compiling)
    elif how == "module":
        model.compile(**compiling)
    else:  # as transformers does by itself on an accelerator
        model.generation_config.compile_config = transformers.CompileConfig(**compiling, mode=None)
        model.generation_config.compile_config._compile_all_devices = True
    assert assert_own_tokens(stock, texts(), model, **options) == "plain"
    assert graphs


def test_a_compiled_model_masks_again_after_generate():
    stock, (long, short) = tiny("rwkv", num_hidden_layers=2), texts([5, 2])
    model = masked(stock)
    torch.compiler.reset()
    model.compile(backend="eager")
    assert_own_tokens(stock, [short], model, max_new_tokens=1)
    with torch.no_grad():
        found = model(**batched([long, short])).logits[1, 3:]
        assert_close(found, stock(short[None]).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", [0, -1, VOCABULARY + 5])
def test_padding_ids_of_which_the_model_makes_a_nan_or_an_error(padding):
    stock, prompts = tiny("llama"), texts()
    stock.model.embed_tokens.weight.data[0] = torch.nan
    model, given = masked(stock), batched(prompts)
    wanted = torch.stack([stock.generate(x[None], max_new_tokens=3)[0, -3:] for x in prompts])
    for number, route in ((1, "plain"), (padding, "loop")):
        ids = given["input_ids"].where(given["attention_mask"] == 1, number)
        found = model.generate(ids, attention_mask=given["attention_mask"], max_new_tokens=3)
        assert torch.equal(found, torch.cat([ids, wanted], 1))
        assert ml.explain_masking(model).route == route


@torch.no_grad()
def test_a_nan_in_the_padding_of_embeddings():
    stock, prompts = tiny("llama"), texts()
    model, (ids, mask) = masked(stock), batched(prompts).values()
    x = stock.model.embed_tokens(ids).masked_fill(mask[..., None] == 0, torch.nan)
    found = model.generate(inputs_embeds=x, attention_mask=mask, max_new_tokens=3)
    wanted = [stock.generate(own[None], max_new_tokens=3)[0, -3:] for own in prompts]
    assert torch.equal(found, torch.stack(wanted))
    assert ml.explain_masking(model).route == "plain"

    cache, logits = transformers.DynamicCache(), []
    for start, end in ((0, 6), (6, 11)):
        step = {"inputs_embeds": x[:, start:end], "attention_mask": mask[:, :end]}
        step["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, start:end]
        logits.append(model(**step, past_key_values=cache).logits)
    wanted = torch.cat([stock(own[None]).logits[0] for own in prompts])
    assert_close(torch.cat(logits, 1)[mask == 1], wanted, atol=1e-4, rtol=1e-4)


def test_prompts_that_are_padded_on_the_right():
    assert assert_own_tokens(tiny("llama"), texts(), side="right", max_new_tokens=3) == "loop"


def test_the_mask_that_generate_infers_from_the_padding_token():
    stock, prompts = tiny("rwkv"), texts()
    found = masked(stock).generate(batched(prompts)["input_ids"], max_new_tokens=3)
    assert torch.equal(found[1, -3:], stock.generate(prompts[1][None], max_new_tokens=3)[0, -3:])


def test_scores_and_beams_of_groups_are_laid_out_as_the_batchs():
    stock, given = tiny("llama"), batched(texts())
    options = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    wanted = stock.generate(**given, **options)
    found = (model := masked(stock)).generate(**given, **options, min_length=1)
    assert ml.explain_masking(model).route == "loop"
    for name in ("sequences", "sequences_scores", "scores", "beam_indices"):
        assert_close(found[name], wanted[name], atol=1e-4, rtol=1e-4)


class Listener:
    def __init__(self):
        self.heard = []

    def put(self, tokens):
        self.heard.append(tokens.tolist())

    def end(self):
        self.heard.append("end")


@pytest.mark.parametrize("options", [{}, {"min_length": 1}])
def test_a_streamer_hears_the_batch_and_no_probe(options):
    stock, given, listeners = tiny("llama"), batched(texts()), (Listener(), Listener())
    for model, streamer in zip((stock, masked(stock)), listeners, strict=True):
        model.generate(**given, max_new_tokens=3, streamer=streamer, **options)
    assert listeners[0].heard == listeners[1].heard


def test_allowed_tokens_are_asked_for_by_the_row_of_the_batch():
    found = masked(tiny("rwkv")).generate(
        **batched(texts()), max_new_tokens=1, prefix_allowed_tokens_fn=lambda row, _: [row + 10]
    )
    assert found[:, -1].tolist() == [10, 11, 12, 13]


def test_a_callback_that_may_rely_on_the_batch_is_not_given_a_group():
    model, given = masked(tiny("llama")), batched(texts())
    stop = transformers.StoppingCriteriaList([lambda ids, _: ids[:, -1] >= 0])
    assert model.generate(**given, max_new_tokens=5, stopping_criteria=stop).shape[1] == 12
    with pytest.raises(RuntimeError, match=r"ngram_size counts the padding.*stopping_criteria"):
        model.generate(**given, max_new_tokens=5, no_repeat_ngram_size=2, stopping_criteria=stop)
    assert "no_repeat_ngram_size" in ml.explain_masking(model).error


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_k": 1}])
def test_such_a_callback_works_with_a_max_length_until_the_texts_reach_it(sampling):
    stock, prompts = tiny("llama"), texts()
    stop = transformers.StoppingCriteriaList(
        [lambda ids, _: (ids[:, -1] >= 0) & (ids.shape[1] > 13)]
    )
    options = {"stopping_criteria": stop, "eos_token_id": None} | sampling
    found = (model := masked(stock)).generate(**batched(prompts), max_length=15, **options)
    wanted = [stock.generate(x[None], max_new_tokens=3, eos_token_id=None)[0, -3:] for x in prompts]
    assert torch.equal(found[:, 11:], torch.stack(wanted))
    with pytest.raises(RuntimeError, match=r"reached max_length.*stopping_criteria.*max_new"):
        model.generate(**batched(prompts), max_length=13, **options)


def test_transformers_own_callbacks_go_with_each_group():
    stop = transformers.StoppingCriteriaList([transformers.EosTokenCriteria([*range(3, 12)])])
    no_pairs = transformers.LogitsProcessorList([transformers.NoRepeatNGramLogitsProcessor(2)])
    options = {"max_length": 14, "stopping_criteria": stop, "logits_processor": no_pairs}
    assert assert_own_tokens(tiny("llama"), texts(), **options) == "loop"


def test_assisted_generation():
    stock, (prompt,) = tiny("llama"), texts([6])
    helper, options = masked(tiny("llama")), {"max_new_tokens": 5}
    ids = torch.cat([prompt.new_zeros(2), prompt])[None]
    found = masked(stock).generate(
        ids, attention_mask=(ids > 0).long(), assistant_model=helper, **options
    )
    assert torch.equal(found[:, 2:], stock.generate(prompt[None], **options))


@pytest.mark.parametrize(
    ("family", "route"), [("llama", "plain"), ("gemma2", "loop"), ("lfm2", "loop")]
)
def test_a_prefilled_cache_before_padded_prompts(family, route):
    """The call's ids do not say what the cache holds, so a result shows that it was used."""
    stock, starts, prompts = tiny(family), torch.stack(texts([4] * 4)), texts()
    model, given, ones = masked(stock), batched(prompts), torch.ones_like(starts)
    cache = model(starts, attention_mask=ones).past_key_values
    found = model.generate(
        torch.cat([ones, given["input_ids"]], 1),
        attention_mask=torch.cat([ones, given["attention_mask"]], 1),
        past_key_values=cache,
        max_new_tokens=3,
    )
    texts_alone = [torch.cat(pair)[None] for pair in zip(starts, prompts, strict=True)]
    wanted = [stock.generate(x, max_new_tokens=3)[:, -3:] for x in texts_alone]
    assert torch.equal(found[:, -3:], torch.cat(wanted))
    assert ml.explain_masking(model).route == route


def test_a_cache_that_holds_padding_is_not_cut_into_groups():
    model, given = masked(tiny("gemma2")), batched(texts())
    first = model.generate(**given, max_new_tokens=1, return_dict_in_generate=True)
    mask = F.pad(given["attention_mask"], (0, 1), value=1)
    with pytest.raises(RuntimeError, match="cache that it is given holds padding"):
        model.generate(
            first.sequences,
            attention_mask=mask,
            past_key_values=first.past_key_values,
            max_length=20,
            no_repeat_ngram_size=2,
        )


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_peft_with_virtual_tokens(kind):
    stock = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_own_tokens(stock.eval(), texts(), max_new_tokens=4)


def dynamic(limit):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    return tiny("llama", rope_parameters=rope, max_position_embeddings=limit)


@pytest.mark.parametrize(("limit", "route"), [(8, "loop"), (14, "loop"), (40, "plain")])
def test_a_batch_mate_that_passes_the_threshold_of_dynamic_rope(limit, route):
    stock, prompts = dynamic(limit), texts()
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    wanted = copy.deepcopy(stock).generate(prompts[1][None], **options).logits[-1][0]
    found = (model := masked(stock)).generate(**batched(prompts), **options).logits[-1][1]
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert ml.explain_masking(model).route == route


def test_the_probe_goes_beyond_the_positions_that_it_is_given():
    scaling = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 14}
    scaling |= {"factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    stock, prompts = tiny("llama", rope_parameters=scaling), texts()
    given, options = batched(prompts), {"output_logits": True, "return_dict_in_generate": True}
    given["position_ids"] = (given["attention_mask"].cumsum(1) - 1).clamp_min(0)
    found = masked(stock).generate(**given, max_new_tokens=8, **options).logits[-1]
    wanted = stock.generate(prompts[1][None], max_new_tokens=8, **options).logits[-1]
    assert_close(found[1:2], wanted, atol=1e-4, rtol=1e-4)


def test_the_probe_follows_texts_that_grow_beyond_it(monkeypatch):
    monkeypatch.setattr(generating, "_AHEAD", 2)
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 18}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 4.0}
    stock, prompts = tiny("llama", rope_parameters=rope), texts((11, 2))
    model = masked(stock)
    assert assert_own_tokens(stock, prompts, model, max_new_tokens=4) == "plain"
    with pytest.raises(RuntimeError, match="cannot go on sampling"):
        model.generate(**batched(prompts), max_new_tokens=12, do_sample=True)
    assert assert_own_tokens(stock, prompts, model, max_new_tokens=12) == "loop"
    assert assert_own_tokens(stock, prompts, model, max_new_tokens=5) == "plain"


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
@pytest.mark.parametrize("cache", ["static", None])
def test_a_probe_between_two_steps_leaves_the_cache_alone(cache, family, monkeypatch):
    monkeypatch.setattr(generating, "_AHEAD", 2)
    options = {"max_new_tokens": 9, "cache_implementation": cache}
    assert assert_own_tokens(tiny(family), texts((5, 3)), **options) == "plain"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "route"), [("qwen3", "plain"), ("bart", "loop")])
def test_the_probe_is_sharp_in_any_precision(family, route, dtype):
    model = masked(tiny(family).to(dtype))
    model.generate(**batched(texts()), max_new_tokens=2)
    assert ml.explain_masking(model).route == route


def test_a_model_is_probed_once_until_it_changes_and_no_step_reads_its_mask(monkeypatch):
    model, given, reads, stock = masked(tiny("llama")), batched(texts()), [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: reads.append(1) or stock(*args))

    def seconds():
        model.generate(**given, max_new_tokens=5)
        return ml.explain_masking(model).seconds["checks"]

    assert seconds() == seconds()
    assert len(reads) == 2
    model.model.layers[0].register_forward_hook(lambda _, __, y: y + y.mean(1, True))
    seconds()
    assert ml.explain_masking(model).calls == {"plain": 2, "loop": 1}


@pytest.mark.parametrize("options", [{}, {"encoder_no_repeat_ngram_size": 1}])
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_encoder_and_a_decoder(side, options):
    stock, prompts = t5().eval(), texts(most=15)
    options = options | {"max_new_tokens": 4, "min_new_tokens": 4}
    found = masked(stock).generate(**batched(prompts, side), **options)
    assert torch.equal(found, torch.cat([stock.generate(x[None], **options) for x in prompts]))


def test_generating_between_two_steps_of_peft_causes_no_capture():
    stock = peft.get_peft_model(tiny("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    model, given, counts = masked(stock), batched(texts()), []
    for _ in range(3):
        model.generate(**given, max_new_tokens=1)
        model(**given).logits.sum().backward()
        counts.append(ml.explain_masking(model).seconds)
    assert ml.explain_masking(model).captures == {"the first call": 1}
    assert counts[0] == counts[2]


def test_generate_survives_a_pickle_and_comes_off():
    stock, prompts = tiny("rwkv"), texts()
    model = masked(stock)
    del model.generate  # as in the pickles of earlier releases
    model = pickle.load(io.BytesIO(pickle.dumps(pickle.loads(pickle.dumps(model)))))
    assert assert_own_tokens(stock, prompts, model, max_new_tokens=2) == "loop"
    assert "generate" not in vars(ml.unmask_model(model))


def test_explain_masking_accounts_for_a_job():
    model, given = masked(tiny("llama")), batched(texts())
    for is_training in (True, False, True, False):
        model.train(is_training)(**given)
    model(given["input_ids"][:1], attention_mask=given["attention_mask"][:1])
    with pytest.raises(IndexError):
        model(**given | {"input_ids": given["input_ids"] + 99})
    found = ml.explain_masking(model)
    assert found.calls == {"graph": 4, "plain": 1, "raised": 1}
    assert found.captures == {"the first call": 1, "a new form of call": 1}
    assert min(found.seconds["captures"], found.seconds["checks"]) > 0
    assert (found.route, found.error[:10]) == (None, "IndexError")
    assert "calls: 4 graph, 1 plain, 1 raised" in repr(found)


def test_whispers_error_says_that_it_needs_its_padding():
    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "d_model": 16}
    config = transformers.WhisperConfig(
        **sizes, max_source_positions=20, encoder_layers=1, decoder_layers=1
    )
    model = masked(transformers.WhisperForConditionalGeneration(config).eval())
    given = {
        "input_features": torch.randn(2, 80, 40),
        "attention_mask": ml.lengths_to_mask([40, 25]),
    }
    with pytest.raises(RuntimeError, match=r"needs its padding.*unmask_model"):
        model(**given, decoder_input_ids=torch.ones(2, 3).long())
    with pytest.raises(RuntimeError, match=r"needs its padding.*unmask_model"):
        model.generate(**given, max_new_tokens=2)
