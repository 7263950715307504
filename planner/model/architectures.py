"""Which models the native engine runs, and what their configs say of attention."""

from typing import Any

from gpuplan.planner.model.spec import ScaledRope

# The native engine packs rows into one sequence and replaces attention. That is right only if nothing else in a model
# mixes positions or reads a mask, which no config states. For the families here, tests/launcher/engine/test_equality.py
# shows that the logits equal transformers' own. Any other family is traced, and must prove it at warm-up.

# Their configs say all there is to know of their layers, which saves the seconds that a trace takes.
PLAIN_FAMILIES = frozenset(
    {
        "bloom",
        "cohere",
        "cohere2",
        "gemma",
        "gemma2",
        "gemma3",
        "gemma3_text",
        "glm4",
        "gpt2",
        "gpt_bigcode",
        "gpt_neox",
        "granite",
        "idefics3",
        "llama",
        "llava",
        "ministral",
        "ministral3",
        "mistral",
        "mistral3",
        "mixtral",
        "olmo",
        "olmo2",
        "olmo3",
        "olmoe",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "smolvlm",
        "stablelm",
        "starcoder2",
    }
)
TRACED_FAMILIES = frozenset(
    {
        "deepseek_v3",
        "gemma4",
        "gemma4_text",
        "glm4_moe",
        "glm4_moe_lite",
        "gpt_oss",
        "granitemoehybrid",
        "lfm2",
        "lfm2_moe",
        "llama4",
        "llama4_text",
        "minimax_m2",
        "nemotron_h",
        "qwen2_5_vl",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_next",
        "qwen3_vl",
        "qwen3_vl_moe",
    }
)
TESTED_FAMILIES = PLAIN_FAMILIES | TRACED_FAMILIES
# The native engine takes images for these. tests/launcher/frontend/kinds/test_images.py compares each with `generate`.
GRID_IMAGE_FAMILIES = frozenset({"qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"})
SPLICED_IMAGE_FAMILIES = GRID_IMAGE_FAMILIES | {"gemma3", "idefics3", "llava", "mistral3", "smolvlm"}

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


def setting(config: Any, *names: str) -> Any:
    """The first of `names` that the config gives a value. Where that differs by layer, it is the largest."""
    for name in names:
        if name in (getattr(config, "per_layer_attributes", None) or ()):
            value = max(filter(None, (getattr(layer, name) for layer in config.per_layer_config)), default=None)
        else:
            value = getattr(config, name, None)
        if value:
            return value
    return None


def max_over_layers(value: int | list[int] | tuple[int, ...]) -> int:
    """The largest value of a setting that some configs give for each layer."""
    return max(value) if isinstance(value, list | tuple) else value


def text_config(config: Any) -> Any:
    """The config of the language model, without that of a vision or audio tower."""
    return config if config.is_encoder_decoder else config.get_text_config()


def is_remote_code(model: Any) -> bool:
    """True if the model's class comes with its checkpoint, and not from transformers."""
    return not type(model).__module__.startswith("transformers.")


def native_obstacle(config: Any, remote_code: bool) -> str | None:
    """What in the config keeps the native engine from running the model. If nothing does, a trace may yet."""
    text = text_config(config)
    if remote_code:
        return "it runs remote code"
    if config.is_encoder_decoder or setting(text, "add_cross_attention"):
        return "it is an encoder-decoder"
    if setting(text, "use_bidirectional_attention") not in (None, "vision") or not getattr(text, "is_causal", True):
        return "its attention is not causal"
    if setting(text, "index_topk"):
        return "its attention is sparse"
    if (setting(text, "word_embed_proj_dim") or text.hidden_size) != text.hidden_size:
        return "its embeddings are narrower than its layers"
    return None


def is_among(config: Any, families: frozenset[str]) -> bool:
    """True if both the model and, where it has a vision tower, its language model are of these families."""
    text_family = text_config(config).model_type
    return config.model_type in families and (text_family in families or text_family == f"{config.model_type}_text")


def head_counts(text: Any) -> tuple[int, int, int]:
    """Query heads, key/value heads, and the size of one."""
    heads = setting(text, "num_attention_heads", "decoder_attention_heads") or 1
    kv_heads = setting(text, "num_key_value_heads", "num_kv_heads") or heads
    if setting(text, "multi_query") and not setting(text, "new_decoder_architecture"):
        kv_heads = 1
    heads = max_over_layers(heads)
    kv_heads = max_over_layers(kv_heads)
    return heads, kv_heads, setting(text, "head_dim", "d_kv") or text.hidden_size // heads


def kv_width(text: Any) -> int:
    """The elements that one attention layer caches for each token."""
    if rank := setting(text, "kv_lora_rank"):
        return int(rank + text.qk_rope_head_dim)
    _, kv_heads, head_dim = head_counts(text)
    return 2 * kv_heads * head_dim  # key and value


def window(text: Any, layer: int) -> int | None:
    """This layer's sliding window, or None if it attends to the whole context."""
    kinds = setting(text, "layer_types")
    if kinds and layer < len(kinds):
        return setting(text, "sliding_window") if kinds[layer] == "sliding_attention" else None
    return setting(text, "sliding_window") if getattr(text, "use_sliding_window", True) else None


def context_tokens(text: Any) -> int | None:
    """The context length, with RoPE scaling, or None if the model has no limit."""
    if text.model_type in ("t5", "mt5"):  # relative positions: n_positions is only what it was trained on
        return None
    limit = setting(text, *_CONTEXT_KEYS)
    rope = setting(text, "rope_parameters") or {}
    if limit and rope.get("rope_type") in ("yarn", "dynamic") and rope.get("factor"):
        limit = max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit if limit and limit > 0 else None


def scaled_rope(text: Any) -> ScaledRope | None:
    """The model's RoPE, if its frequencies depend on the sequence's length."""
    rope = setting(text, "rope_parameters") or {}
    for parameters in (rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))):
        if parameters.get("rope_type") == "longrope":
            original = parameters.get("original_max_position_embeddings") or text.max_position_embeddings
            return ScaledRope("longrope", original, recomputes=text.model_type.startswith(("phi3", "phi4", "phimoe")))
        if "dynamic" in str(parameters.get("rope_type")):
            return ScaledRope("dynamic", text.max_position_embeddings)
    return None
