"""A tiny random model of each causal family that transformers lists."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, VOCABULARY = 4, 64
_SIZES = {
    0.0: "router_jitter_noise input_jitter_noise",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    2: """num_experts_per_tok moe_topk top_k_experts moe_k num_key_value_heads num_attention_heads
        n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads
        linear_num_key_heads linear_num_value_heads index_n_heads linear_num_heads""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_blocks num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads chunk_size mamba_chunk_size""",
    6: "sliding_window attention_chunk_size window_size attention_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size",
    16: """head_dim d_head v_head_dim qk_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim global_head_dim index_head_dim dim_head
        hidden_size_per_layer_input kv_channels linear_head_dim""",
    32: """hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff
        moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size dim_ff lru_width
        attention_hidden_size intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size""",
    VOCABULARY: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
SPECIAL = {
    "dots1": {"n_shared_experts": 1},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 64,
    },
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "xmod": {"default_language": "en_XX"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
}


def _shrunk(config):
    """Returns the options that make a configuration small, and free of dropout."""
    options, count = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            options[name] = value.to_dict() | _shrunk(value)
        elif name in SIZES and (type(value) in (int, float) or name in _NEEDED):
            options[name] = SIZES[name]
        elif isinstance(value, list) and len(value) == count:
            kinds = [own for n, own in enumerate(value) if own not in value[:n]]
            options[name] = (kinds * LAYERS)[:LAYERS]
        elif isinstance(value, float) and "drop" in name:
            options[name] = 0.0
        elif name.endswith("_token_id") and value is not None:
            options[name] = {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)
    options |= (
        {"per_layer_config": None} if count and getattr(config, "per_layer_config", None) else {}
    )
    return options | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def tiny(family, **options):
    """Skips the test if the family cannot be made small in this way."""
    try:
        kind = transformers.CONFIG_MAPPING[family]
        config = kind(**_shrunk(kind()) | SPECIAL.get(family, {}) | options)
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    except Exception as error:
        pytest.skip(f"no tiny {family}: {error!r:.100}")
    if size > 10**7:
        pytest.skip(f"no tiny {family}: it has {size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # so that what a prompt holds shows in its logits
        for x in model.parameters():
            x.add_(0.1 * torch.randn_like(x))
    model.generation_config.update(pad_token_id=0, eos_token_id=None, forced_eos_token_id=None)
    return model.eval()
