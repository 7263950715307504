"""Recognise the module that holds all of a layer's routed experts, stacked along their first dimension."""

from typing import Any

MATRICES = ("gate_up_proj", "up_proj", "down_proj")  # it has the last, and one of the others


def is_routed_experts(module: Any) -> bool:
    """True if the module's experts are plain MLPs, so that they can be packed, or divided among ranks."""
    if type(module).__name__ == "Llama4TextExperts":
        return True
    follows_interface = hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)
    return follows_interface and hasattr(module, "down_proj")


def is_transposed(module: Any) -> bool:
    """True if its matrices are [experts, in, out], as gpt-oss's and Llama 4's are, and not [experts, out, in]."""
    return bool(getattr(module, "is_transposed", True))
