"""Which models the native engine runs, and what their configs say of attention."""

from typing import Any

# The native engine packs rows into one sequence and replaces attention. That is right only if nothing
# else in a model mixes positions or reads a mask, which no config states. So a family is listed here
# once tests/launcher/engine/test_equality.py shows that its logits equal transformers' own.
NATIVE_FAMILIES = frozenset(
    {
        "bloom",
        "cohere",
        "cohere2",
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm4",
        "gpt2",
        "gpt_bigcode",
        "gpt_neox",
        "granite",
        "llama",
        "ministral",
        "ministral3",
        "mistral",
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
        "stablelm",
        "starcoder2",
    }
)
NATIVE_WRAPPERS = frozenset({"gemma3", "mistral3"})  # a vision tower beside one of the above

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


def setting(config: Any, *names: str) -> Any:
    """The first of `names` that the config gives a value."""
    values = (getattr(config, name, None) for name in names)
    return next(filter(None, values), None)


def max_over_layers(value: int | list[int] | tuple[int, ...]) -> int:
    """The largest value of a setting that some configs give for each layer."""
    return max(value) if isinstance(value, list | tuple) else value


def text_config(config: Any) -> Any:
    """The config of the language model, without that of a vision or audio tower."""
    return config if config.is_encoder_decoder else config.get_text_config()


def untuned_because(config: Any, remote_code: bool) -> str | None:
    """Why the native engine cannot run the model, or None if it can."""
    text = text_config(config)
    if remote_code:
        return "it runs remote code"
    if config.is_encoder_decoder or setting(text, "add_cross_attention"):
        return "it is an encoder-decoder"
    if setting(text, "kv_lora_rank"):
        return "it caches compressed keys and values (MLA)"
    if setting(text, "use_bidirectional_attention") or not getattr(text, "is_causal", True):
        return "its attention is not causal"
    if not set(setting(text, "layer_types") or ()) <= {"full_attention", "sliding_attention"}:
        return "some of its layers are recurrent or chunked"
    if (setting(text, "word_embed_proj_dim") or text.hidden_size) != text.hidden_size:
        return "its embeddings are narrower than its layers"
    if text.model_type not in NATIVE_FAMILIES or config.model_type not in {text.model_type, *NATIVE_WRAPPERS}:
        return f"the engine is not tested on `{config.model_type}` models"
    return None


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
