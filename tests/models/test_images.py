"""Vision-language models with any number of images. The oracle is each prompt by itself."""

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.testing import assert_close

import masked_layers as ml

from .test_generating import batched, masked

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.every_case]

IMAGE = 2
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = SIZES | {"image_size": 8, "patch_size": 4}


def square(_):
    return 4, {"pixel_values": torch.randn(1, 3, 8, 8)}


def patches(number):
    grid = torch.tensor([[1, 4, 2 + 2 * number]])
    pixels = torch.randn(int(grid.prod()), 12)
    return len(pixels) // 4, {"pixel_values": pixels, "image_grid_thw": grid}


def tiles(number):
    size, tokens = [([8, 16], 14), ([16, 8], 16)][number % 2]
    return tokens, {"pixel_values": torch.randn(1, 3, 3, 8, 8), "image_sizes": torch.tensor([size])}


def llava(kind=transformers.LlavaConfig, **options):
    parts = {"text_config": transformers.LlamaConfig(**TEXT), "vision_feature_layer": -1}
    parts["vision_config"] = transformers.CLIPVisionConfig(**VISION)
    return kind(**parts, image_token_index=IMAGE, **options)


def gemma():
    parts = {"text_config": TEXT | {"sliding_window": 6}, "vision_config": VISION}
    return transformers.Gemma3Config(**parts, mm_tokens_per_image=4, image_token_index=IMAGE)


def qwen():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    return transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=vision | {"temporal_patch_size": 1},
        image_token_id=IMAGE,
    )


def llava_next():
    return llava(transformers.LlavaNextConfig, image_grid_pinpoints=[[8, 16], [16, 8]])


# With an image's tokens and inputs, and the argument that marks those tokens.
MODELS = {
    "llava": (llava, square, None),
    "llava_next": (llava_next, tiles, None),
    "gemma3": (gemma, square, "token_type_ids"),
    "qwen2_vl": (qwen, patches, "mm_token_type_ids"),
}


def example(name, counts):
    """Returns the model, the arguments for the batch, and those for each prompt."""
    config, image, marks = MODELS[name]
    model = transformers.AutoModelForImageTextToText.from_config(config()).eval()
    model.generation_config.update(pad_token_id=0, eos_token_id=None)
    for x in model.parameters():
        x.data.add_(0.1 * torch.randn_like(x))
    images = [[image(row + n) for n in range(count)] for row, count in enumerate(counts)]
    prompts = [
        torch.tensor([9, *(n for size, _ in own for n in [IMAGE] * size + [7]), 8, *[11] * row])
        for row, own in enumerate(images)
    ]

    def arguments(rows):
        given, parts = batched([prompts[n] for n in rows]), [x for n in rows for _, x in images[n]]
        given |= {marks: (given["input_ids"] == IMAGE).long()} if marks else {}
        return given | {key: torch.cat([x[key] for x in parts]) for key in (parts or [()])[0]}

    return model, arguments(range(len(counts))), [arguments([row]) for row in range(len(counts))]


def generated(model, given):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**given, **options).logits, 1)


def trained(model, given):
    """Returns the last logits, and the gradient of the sum of the losses."""
    labels = given["input_ids"].where(given["input_ids"] > IMAGE, -100)
    labels = labels.where(labels != 9, -100)
    result = model.train()(**given, labels=labels)
    weights = [*model.parameters()]
    slopes = torch.autograd.grad(result.loss * (labels >= 0).sum(), weights, materialize_grads=True)
    return result.logits[:, -1], torch.cat([x.flatten() for x in slopes])


def assert_as_alone(model, stock, given, each):
    wanted = torch.cat([generated(stock, own) for own in each])
    assert_close(generated(model, given), wanted, atol=1e-3, rtol=1e-3)
    logits, slopes = zip(*[trained(stock, own) for own in each], strict=True)
    assert_close(trained(model, given), (torch.cat(logits), sum(slopes)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("llava", (1, 1)),
        ("llava", (2, 0)),
        ("llava_next", (2, 0, 1)),
        ("gemma3", (2, 0, 2)),
        ("qwen2_vl", (1, 1, 1)),
        ("qwen2_vl", (1, 3)),
    ],
    ids=str,
)
def test_each_prompt_gets_its_own_images(name, counts):
    stock, given, each = example(name, counts)
    assert_as_alone(masked(stock), stock, given, each)


def test_the_advice_of_an_error_works():
    stock, given, each = example("qwen2_vl", (2, 0, 1))
    with pytest.raises(RuntimeError, match="mask only the language model"):
        trained(model := masked(stock), given)
    ml.mask_model(ml.unmask_model(model).eval().get_decoder(), "attention_mask")
    assert_as_alone(model, stock, given, each)


@torch.no_grad()
def test_a_step_by_hand_after_images():
    def stepped(model, given):
        cache, mask = model(**given).past_key_values, given["attention_mask"]
        step = {"attention_mask": F.pad(mask, (0, 1), value=1), "past_key_values": cache}
        return model(torch.full((len(mask), 1), 5), **step).logits

    stock, given, each = example("llava", (1, 2))
    wanted = torch.cat([stepped(stock, own) for own in each])
    assert_close(stepped(masked(stock), given), wanted, atol=1e-3, rtol=1e-3)
