"""A packed checkpoint stays packed, takes what its plan says, and answers as its dequantized weights do."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpuplan.errors import GpuplanError
from gpuplan.launcher.engine.experts import Experts
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.engine.packed.matrix import quantize, widen
from gpuplan.planner.model.experts import is_routed_experts, is_transposed
from gpuplan.planner.model.spec import INT8, NF4
from tests.support.engines import Local, assert_equals_plain, held_bytes, load, planned, requests_for
from tests.support.models import Plain, prompts
from tests.support.packing import FORMATS, save_packed

CASES = [
    *(("qwen3_moe", format) for format in FORMATS if format != "mxfp4"),
    ("gpt_oss", "mxfp4"),
    ("qwen2", "awq"),  # biases
    ("mixtral", "gptq"),  # its experts are renamed
    ("nemotron_h", "W4A16"),  # its experts have no gate
    ("glm4_moe_lite", "fp8 blocks"),  # MLA absorbs a packed matrix
    ("qwen3_5", "fp8 blocks"),
    ("gemma4", "fp8 blocks"),  # its experts are stored stacked
    ("llama4", "FP8-dynamic"),
]


@pytest.mark.parametrize(("family", "format"), CASES)
def test_a_packed_checkpoint_equals_its_dequantized_weights(family, format, tiny, tmp_path):
    packed, plain = save_packed(tiny(family), tmp_path, format)
    local = Local(packed, fast_paths=False)
    assert local.plan.backend.name == "tuned"
    assert held_bytes(local.module) == local.plan.to_json()["model"]["weight_bytes"]
    assert held_bytes(local.module) < 0.85 * 4 * local.plan.shape.parameters
    assert_equals_plain(local, Plain(plain), prompts(2), new_tokens=3)


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8 tensors"), ("gpt_oss", "mxfp4")])
def test_the_tests_own_packing_is_what_transformers_dequantizes(family, format, tiny, tmp_path):
    packed, plain = save_packed(tiny(family), tmp_path, format)
    theirs, ours = Plain(packed).model.state_dict(), Plain(plain).model.state_dict()
    torch.testing.assert_close(theirs, ours, rtol=0.01, atol=0, check_dtype=False)


def test_the_generate_path_and_a_pipelines_stages_keep_it_packed_too(tiny, tmp_path):
    packed, plain = save_packed(tiny("qwen3_moe"), tmp_path, "awq")
    requests = requests_for(prompts(3), 4)
    local = Local(packed, engine="generate")
    assert isinstance(local.module.model.layers[0].self_attn.q_proj, PackedLinear)
    assert [result.tokens for result in local.run(requests)] == [result.tokens for result in Local(plain).run(requests)]
    model, plan = planned(packed, pipeline=3)
    for rank, placement in enumerate(plan.placements):
        assert held_bytes(load(model, plan, rank)) == placement.footprint.weights_bytes


def test_an_adapter_applies_to_packed_layers(tiny, tmp_path):
    import peft

    packed, plain = save_packed(tiny("llama"), tmp_path, "gptq")
    reference = Plain(plain)
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(reference.model, settings).save_pretrained(tmp_path / "adapter")
    assert_equals_plain(Local(packed, adapter=str(tmp_path / "adapter")), reference, prompts(2), new_tokens=3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors | {"model.layers.0.mlp.act.scales": torch.ones(96)}, "architecture lacks"),
        (lambda tensors: {k: t for k, t in tensors.items() if "1.mlp.experts.2.up" not in k}, "3 of the 4 experts"),
        (lambda tensors: {k: t for k, t in tensors.items() if "1.self_attn.o_proj.scales" not in k}, "does not read"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_whole_is_refused(change, words, tiny, tmp_path):
    packed, _ = save_packed(tiny("qwen3_moe"), tmp_path, "awq")
    save_file(change(load_file(packed / "model.safetensors")), packed / "model.safetensors")
    with pytest.raises(GpuplanError, match=words):
        Local(packed)


def test_a_config_whose_sizes_are_not_the_packed_matrices_is_refused(tiny, tmp_path):
    packed, _ = save_packed(tiny("llama"), tmp_path, "fp8 tensors")
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    with pytest.raises(GpuplanError, match="not of the size that its config states"):
        Local(packed)


def test_nf4_is_bitsandbytes_own_and_int8_is_within_half_a_step():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(24, 128, generator=torch.Generator().manual_seed(0))
    theirs = dequantize_4bit(*quantize_4bit(weights, blocksize=64, quant_type="nf4"))
    torch.testing.assert_close(widen(quantize(weights, NF4), torch.float32), theirs)
    errors = (widen(quantize(weights, INT8), torch.float32) - weights).abs()
    assert (errors <= 0.501 * weights.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoehybrid", "qwen3_vl_moe", "llama4_text"])
@pytest.mark.parametrize("quantization", [NF4, INT8], ids=["nf4", "int8"])
def test_experts_that_are_packed_at_load_are_the_models_own_rounded(family, quantization, tiny):
    local = Local(tiny(family), quantize=quantization.method, fast_paths=False)
    assert held_bytes(local.module) == local.plan.to_json()["model"]["weight_bytes"]
    plain = Plain(tiny(family)).model
    paths = [path for path, module in plain.named_modules() if is_routed_experts(module)]
    assert paths
    for path in paths:
        theirs, ours = plain.get_submodule(path), Experts.of(local.module.get_submodule(path))
        for stacks, weights in ((ours.up, theirs.gate_up_proj), ((ours.down,), theirs.down_proj)):
            for expert, matrix in enumerate(weights.detach().mT if is_transposed(theirs) else weights.detach()):
                widened = torch.cat([widen(stack, torch.float32, expert) for stack in stacks])
                torch.testing.assert_close(widened, widen(quantize(matrix, quantization), torch.float32))
    assert all(len(result.tokens) for result in local.run(requests_for(prompts(2), 2)))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "phi3", "bloom", "deepseek_v3", "t5"])
def test_int8_answers_as_the_model_whose_rows_are_rounded_and_needs_no_bitsandbytes(family, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    local, plain = Local(tiny(family), quantize="int8"), Plain(tiny(family))
    assert held_bytes(local.module) == local.plan.to_json()["model"]["weight_bytes"]
    packed = [path for path, module in local.module.named_modules() if isinstance(module, PackedLinear)]
    assert len(packed) >= 4 * plain.model.config.num_hidden_layers
    for path, parameter in plain.model.named_parameters():
        module = plain.model.get_submodule(path.rpartition(".")[0])
        is_experts = is_routed_experts(module) and parameter.ndim == 3
        if is_experts or path in {f"{one}.weight" for one in packed}:
            weight = parameter.data if is_experts or isinstance(module, torch.nn.Linear) else parameter.data.T
            largest = weight.abs().amax(-1, keepdim=True)
            weight.copy_((weight / largest * 127).round() * (largest / 127))
    if local.rank:
        assert_equals_plain(local, plain, prompts(2), new_tokens=3)
    else:
        expected = [plain.generate(prompt, 3, eos_token_id=2)[0] for prompt in prompts(2)]
        assert [result.tokens for result in local.run(requests_for(prompts(2), 3))] == expected


@pytest.mark.parametrize(("format", "is_merged"), [("awq", True), ("fp8 tensors", True), ("gptq act-order", False)])
def test_projections_share_a_matrix_unless_their_columns_are_in_different_orders(format, is_merged, tiny, tmp_path):
    packed, _ = save_packed(tiny("llama"), tmp_path, format)
    attention = Local(packed, fast_paths=False).module.model.layers[0].self_attn
    buffers = {linear.matrix.words.untyped_storage().data_ptr() for linear in (attention.q_proj, attention.v_proj)}
    assert len(buffers) == (1 if is_merged else 2)


def test_a_g_idx_with_groups_of_unequal_sizes_is_refused(tiny, tmp_path):
    packed, _ = save_packed(tiny("llama"), tmp_path, "gptq act-order")
    rewrite(packed, lambda all: {key: t // 2 if key.endswith("g_idx") else t for key, t in all.items()})
    with pytest.raises(GpuplanError, match="does not give each group 16 columns"):
        Local(packed)


def test_a_run_that_has_pinned_fp8_activations_rounds_them_on_any_device(tiny, tmp_path):
    packed, plain = save_packed(tiny("llama"), tmp_path, "fp8 tensors")
    model, plan = planned(packed)
    assert not plan.precision.fp8_activations
    pinned = replace(plan, precision=replace(plan.precision, quantization=plan.shape.stored_quantization))
    ours, theirs = load(model, pinned).model.layers[0].mlp.up_proj, Plain(plain).model.model.layers[0].mlp.up_proj
    inputs = torch.randn(5, 48, generator=torch.Generator().manual_seed(0))
    scales = inputs.abs().amax(1, keepdim=True) / 448
    torch.testing.assert_close(ours(inputs), theirs((inputs / scales).to(torch.float8_e4m3fn).float() * scales))
    assert not torch.allclose(ours(inputs), theirs(inputs), rtol=1e-3, atol=1e-5)


def rewrite(folder, change, **settings):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))


def test_gptqmodels_fp8_scales_divide(tiny, tmp_path):
    packed, plain = save_packed(tiny("llama"), tmp_path, "fp8 blocks")
    rewrite(
        packed,
        lambda all: {k: 1 / t if "scale_inv" in k else t for k, t in all.items()},
        weight_scale_semantics="inverse",
    )
    assert_equals_plain(Local(packed, fast_paths=False), Plain(plain), prompts(2), new_tokens=3)


@pytest.mark.parametrize(
    ("family", "name", "after"), [("starcoder2", "act", "c_proj"), ("bloom", "gelu_impl", "dense_4h_to_h")]
)
def test_awqs_scale_of_an_activation_divides_it(family, name, after, tiny, tmp_path):
    packed, plain = save_packed(tiny(family), tmp_path, "awq")
    weights = load_file(plain / "model.safetensors")
    scales = {key: 0.5 + torch.rand(weight.shape[1]) for key, weight in weights.items() if f"mlp.{after}.weight" in key}
    assert scales
    rewrite(plain, lambda all: all | {key: all[key] / scale for key, scale in scales.items()})
    rewrite(packed, lambda all: all | {k.replace(f"{after}.weight", f"{name}.scales"): t for k, t in scales.items()})
    assert_equals_plain(Local(packed), Plain(plain), prompts(2), new_tokens=3)


def test_an_ambiguous_gptq_zero_point_is_refused_unless_gptqmodel_wrote_it(tiny, tmp_path):
    packed, _ = save_packed(tiny("llama"), tmp_path, "gptq")
    rewrite(packed, lambda all: {key: t | 15 if key.endswith("qzeros") else t for key, t in all.items()}, meta={})
    with pytest.raises(GpuplanError, match="asymmetric GPTQ"):
        Local(packed, fast_paths=False)
    rewrite(packed, dict, meta={"quantizer": ["gptqmodel:2.2.0"]})
    assert isinstance(Local(packed, fast_paths=False).module.model.layers[0].mlp.up_proj, PackedLinear)
