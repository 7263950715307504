"""What a layer may pass to its attention or recurrence. The trace and the engine hold it to one rule."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

# Handed down by the model for other implementations' sake, and of no effect on attention.
_IGNORED_ARGUMENTS = frozenset(
    {
        "position_ids",
        "use_cache",
        "cache_position",
        "return_dict",
        "logits_to_keep",
        "output_hidden_states",
        "output_router_logits",
    }
)


class UnknownAttention(Exception):
    """The model asks for something that the engine does not do, so it must run through `generate`."""


def refuse_unknown_arguments(module: Any, arguments: dict[str, Any]) -> None:
    """Raise `UnknownAttention` unless the attention is causal, and none of these arguments has any effect."""
    if arguments.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnknownAttention("its attention is not causal")
    refuse_arguments("attention", arguments, known=("is_causal",))


def refuse_arguments(layer: str, arguments: dict[str, Any], known: Collection[str]) -> None:
    """Raise `UnknownAttention` for an argument that is set, and is not known to be without effect."""
    for name, given in arguments.items():
        if name not in known and name not in _IGNORED_ARGUMENTS and (isinstance(given, Tensor) or given):
            raise UnknownAttention(f"its {layer} takes `{name}`, which the engine does not know")


def is_latent_attention(module: Any) -> bool:
    """True for MLA, whose module expands a compressed latent into keys and values."""
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")
