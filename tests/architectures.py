"""transformers' architectures at a tiny size, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

import masked_layers as ml

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
WAVE = {
    "conv_dim": [8] * 3,
    "conv_kernel": [10, 3, 2],
    "conv_stride": [5, 2, 2],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
    "layerdrop": 0.0,
}


@dataclass
class Architecture:
    model: str
    options: dict
    input: str
    make: Callable  # (rows, length) -> values
    lengths: tuple
    at_fault: str | None = None  # the first module that leaks

    def build(self):
        kind = getattr(transformers, self.model)
        config = kind.config_class(**SIZES | {"initializer_range": 0.2} | self.options)
        model = kind(config).eval()
        for name, parameter in model.named_parameters():  # zeros would hide leaks
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.3)
        return model

    def batch(self):
        mask = ml.lengths_to_mask(self.lengths)
        return ml.fill_padding(self.make(*mask.shape), mask), mask

    def inputs(self, x, mask):
        return {self.input: x, "attention_mask": mask.long()}

    def runner(self, model):
        return lambda x, mask: model(**self.inputs(x, mask))[0]


def text(model, at_fault=None, **options):
    def ids(*shape):
        return torch.randint(4, 50, shape)

    options = {"vocab_size": 50, "pad_token_id": 0} | options
    return Architecture(model, options, "input_ids", ids, (21, 13, 6), at_fault)


def wave(model, at_fault=None, **options):
    given = ("input_values", torch.randn, (900, 610, 433), at_fault)
    return Architecture(model, WAVE | options, *given)


def frames(model, width, at_fault=None, **options):
    given = (lambda *shape: torch.randn(*shape, width), (45, 31, 18), at_fault)
    return Architecture(model, options, "input_features", *given)


GROUP_NORM = "feature_extractor.conv_layers.0.layer_norm"
DEPTHWISE = "encoder.layers.0.conv_module.depthwise_conv"
LAYER = {"feat_extract_norm": "layer"}
ARCHITECTURES = {
    "bert": text("BertModel"),
    "roberta": text("RobertaModel"),
    "albert": text("AlbertModel", embedding_size=8),
    "deberta_v2": text("DebertaV2Model", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "mpnet": text("MPNetModel"),
    "t5": text("T5EncoderModel", d_kv=8, d_ff=24),
    "llama": text("LlamaModel"),
    "esm": text("EsmModel", position_embedding_type="rotary"),
    "mamba": text("MambaModel"),
    "squeezebert": text("SqueezeBertModel", embedding_size=16),
    "convbert": text(
        "ConvBertModel",
        "encoder.layer.0.attention.self.key_conv_attn_layer.depthwise",
        embedding_size=16,
    ),
    "mobilebert": text("MobileBertModel", "embeddings", embedding_size=8, intra_bottleneck_size=16),
    "nystromformer": text("NystromformerModel", "encoder.layer.0.attention.self.conv"),
    "wav2vec2": wave("Wav2Vec2Model", GROUP_NORM),
    "wav2vec2_layer_norm": wave("Wav2Vec2Model", **LAYER, do_stable_layer_norm=True),
    "wav2vec2_classifier": wave("Wav2Vec2ForSequenceClassification", f"wav2vec2.{GROUP_NORM}"),
    "wav2vec2_adapter": wave("Wav2Vec2Model", "adapter.layers.1.conv", **LAYER, add_adapter=True),
    "hubert": wave("HubertModel", GROUP_NORM),
    "wavlm": wave("WavLMModel", GROUP_NORM),
    "data2vec_audio": wave(
        "Data2VecAudioModel", "encoder.pos_conv_embed.layers.1.conv", num_conv_pos_embeddings=3
    ),
    "sew": wave("SEWModel", GROUP_NORM),
    "conformer": wave("Wav2Vec2ConformerModel", DEPTHWISE, **LAYER, conv_depthwise_kernel_size=5),
    "conformer_rotary": wave(
        "Wav2Vec2ConformerModel", DEPTHWISE, **LAYER, position_embeddings_type="rotary"
    ),
    "wav2vec2_bert": frames(
        "Wav2Vec2BertModel", 10, feature_projection_input_dim=10, mask_time_prob=0.0, layerdrop=0.0
    ),
    "parakeet": frames(
        "ParakeetEncoder",
        16,
        "subsampling.layers.0",
        num_mel_bins=16,
        subsampling_conv_channels=4,
        layerdrop=0.0,
    ),
}
