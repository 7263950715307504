"""Keep transformers off two CUDA code paths whose memory grows far beyond what the plan allows for."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from gpuplan.planner.model.hf import internals

GROUPED_EXPERTS = "gpuplan_grouped_mm"


def use_grouped_experts(model: Any) -> None:
    """Make a mixture of experts read its experts where they lie, at every batch size.

    Left to choose, transformers copies an expert's weights for each token that is routed to it: for small batches,
    or in 5.17 for every decode step of `generate`. It overrules "grouped_mm" to do so, but not a name of ours.
    """
    internals.ExpertsInterface.register(GROUPED_EXPERTS, internals.grouped_mm_experts_forward)
    chosen = model.get_experts_implementation()
    model.set_experts_implementation(
        {part: GROUPED_EXPERTS if name in ("auto", "grouped_mm") else name for part, name in chosen.items()}
    )


def use_ungrouped_sdpa() -> None:
    """Make this process's "sdpa" attention repeat grouped KV heads itself, where the flash kernel cannot run.

    With no mask transformers passes `enable_gqa`. Before torch 2.14 the memory-efficient kernel refuses that, so in
    float32 or before Ampere SDPA falls to the math kernel, which holds every score.
    """
    AttentionInterface.register("sdpa", _ungrouped_sdpa)


def _ungrouped_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    groups = getattr(module, "num_key_value_groups", 1)
    if groups > 1 and attention_mask is None:
        key, value = internals.repeat_kv(key, groups), internals.repeat_kv(value, groups)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # with no groups left to repeat
    return internals.sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)
