"""A tiny random model of each causal family that transformers lists."""

import pytest
import torch
import transformers
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import masked_layers as ml

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, VOCABULARY = 4, 64
_SIZES = {
    0.0: "router_jitter_noise input_jitter_noise",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_expert_group",
    2: """num_experts_per_tok moe_topk top_k_experts moe_k num_key_value_heads num_attention_heads
        n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads
        linear_num_key_heads linear_num_value_heads index_n_heads linear_num_heads
        num_experts_per_token swa_num_attention_heads swa_num_key_value_heads zero_expert_num""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_blocks num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads chunk_size mamba_chunk_size""",
    6: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size",
    16: """head_dim d_head v_head_dim qk_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim global_head_dim index_head_dim dim_head
        hidden_size_per_layer_input kv_channels linear_head_dim swa_head_dim""",
    32: """hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff
        moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size dim_ff lru_width
        attention_hidden_size intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size hidden_size_global
        mlp_only_intermediate_size adapter_in_dim adapter_out_dim adapter_input_size shape_embed_dim
        pronunciation_embed_dim""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input mamba_d_ssm unpadded_vocab_size
        encoder_hash_byte_group_vocab""",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 32}
SPECIAL = {
    **{name: {"head_dim": 8} for name in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "blt": {"use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "kolibri1_1": {
        "index_layers": [1, 3],
        "index_num_heads": 1,
        "index_topk": 4,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "mimo_v2_flash": {"num_attention_heads": 4},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "xlstm": {"num_heads": 2, "hidden_size": 128, "embedding_dim": 128},
    "zamba": _ZAMBA | {"mamba_dt_rank": 4},
    "zamba2": _ZAMBA | {"mamba_headdim": 8, "kv_channels": 32, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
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


def _merged(options, others):
    inner = {n: options[n] | own for n, own in others.items() if n.endswith("_config")}
    return options | others | inner


def tiny(family, **options):
    """Skips the test if the family cannot be made small in this way."""
    try:
        kind = transformers.CONFIG_MAPPING[family]
        config = kind(**_merged(_shrunk(kind()), SPECIAL.get(family, {})) | options)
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


def stepped(model, prompts, side="left", more=0, cache=None, steps=2):
    """Returns the logits of steps by hand, with `more` padding than the longest prompt needs."""
    widths = (more, 0) if side == "left" else (0, more)
    ids, mask = (F.pad(x.long(), widths) for x in ml.pad_sequences(prompts, padding_side=side))
    given = {} if cache is None else {"past_key_values": cache}
    result, logits = model(input_ids=ids, attention_mask=mask, use_cache=True, **given), []
    name = next(own for own in result if own in ("past_key_values", "cache_params", "cache"))
    for step in range(steps):
        ids, mask = torch.full((len(ids), 1), 5 + step), F.pad(mask, (0, 1), value=1)
        result = model(input_ids=ids, attention_mask=mask, use_cache=True, **{name: result[name]})
        logits.append(result.logits[:, -1])
    return torch.stack(logits, 1)
