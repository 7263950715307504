"""What stands in for transformers' choices on CUDA gives transformers' own numbers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from gpuplan.launcher.engine.hf import lean_kernels
from gpuplan.planner.model.hf.meta_model import float32_modules, uses_sdpa

TOKENS = torch.arange(10, 50).view(2, 20)


def logits(model, **inputs):
    return model.generate(
        TOKENS, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True, **inputs
    ).logits


@pytest.mark.parametrize("padded", [0, 3])
def test_ungrouped_sdpa_never_passes_enable_gqa(padded, tiny, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    mask = torch.ones_like(TOKENS)
    mask[0, :padded] = 0
    expected = logits(model, attention_mask=mask)
    real, grouped = F.scaled_dot_product_attention, []

    def watched(*args, **kwargs):
        grouped.append(kwargs.get("enable_gqa", False))
        return real(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    lean_kernels.use_ungrouped_sdpa()
    try:
        torch.testing.assert_close(logits(model, attention_mask=mask), expected, atol=1e-4, rtol=1e-4)
    finally:
        transformers.AttentionInterface.register("sdpa", sdpa_attention_forward)
    assert set(grouped) == {False}


def test_grouped_experts_give_the_eager_loops_logits(tiny):
    eager = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe"), experts_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe"))
    lean_kernels.use_grouped_experts(model)
    assert model.get_experts_implementation() == {"": lean_kernels.GROUPED_EXPERTS}
    torch.testing.assert_close(logits(model), logits(eager), atol=1e-4, rtol=1e-4)


def test_the_private_attributes_that_the_planner_reads_are_still_there():
    """They are read with a default, so nothing else would fail if transformers renamed them."""
    assert float32_modules(transformers.T5ForConditionalGeneration, "float16") == ["wo"]
    assert float32_modules(transformers.T5ForConditionalGeneration, "bfloat16") == []
    assert "e_score_correction_bias" in float32_modules(transformers.DeepseekV3ForCausalLM, "bfloat16")
    assert uses_sdpa(transformers.LlamaForCausalLM)
    assert not uses_sdpa(transformers.GptOssForCausalLM)
