"""The checkpoints that labs name today: each plans, in the memory that it should need."""

import functools
import json
from dataclasses import replace

import pytest

from gpuplan.errors import BadInput
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.model import architectures
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from tests.support.commands import SHARED, needs_shared
from tests.support.published import shape_from, tsv

MEASURED = SHARED / "measured"
CURRENT = tsv(MEASURED / "current.tsv") if MEASURED.is_dir() else []
SPARSE = ("DeepSeek-V4", "DeepSeek-V3.2", "GLM-5.2")
USUAL = Workload(500, 1000, 200)


@functools.cache
def shape_of(name):
    return read_shape(find_checkpoint(str(MEASURED / "configs" / name)))


def plan(name, hardware, workload=USUAL, **constraints):
    return make_plan(shape_of(name), load_profile(hardware), workload, Constraints(**constraints))


@needs_shared
@pytest.mark.parametrize("row", CURRENT, ids=lambda row: row["config"])
def test_each_takes_the_native_engine_or_says_why_not(row):
    name = row["config"]
    decided = plan(name, "h100" if row["hardware"] == "-" else row["hardware"])
    if (MEASURED / "configs" / name / "hf_quant_config.json").exists():
        assert "only vLLM loads. It needs --engine vllm" in decided.refusal
    elif any(part in name for part in SPARSE):
        assert decided.backend.name == "generate"
        assert any("its attention is sparse" in reason for reason in decided.reasons)
    else:
        assert decided.backend.name == "tuned"
    is_published = row["published_weights_gb"] != "-" and "Embedding" not in name  # which is stored with no head
    if is_published and decided.precision.quantization == decided.shape.stored_quantization:
        # The published sizes include layers for multi-token prediction, and vLLM's padding.
        weight_bytes = decided.to_json()["model"]["weight_bytes"]
        assert 0.935 < weight_bytes / 1e9 / float(row["published_weights_gb"]) < 1.01


@needs_shared
def test_nvfp4_takes_nine_sixteenths_of_a_byte_in_the_layers_that_have_it():
    decided = plan("nvidia--Gemma-4-31B-IT-NVFP4", "h100", engine="vllm")
    mlp_weights = 60 * 3 * 5376 * 21504
    assert (decided.fits, decided.precision.method) == (True, "nvfp4")
    expected = 2 * (decided.shape.parameters - mlp_weights) + mlp_weights * 9 / 16
    assert decided.to_json()["model"]["weight_bytes"] == expected


@needs_shared
def test_a_windowed_layer_is_charged_for_its_window():
    decided = plan("google--gemma-3-27b-it", "h100", Workload(8000, 8000, 192))
    needed = decided.batch.sequences * (10 * 8192 + 52 * 1024) * 2 * 16 * 128 * 2
    assert needed < decided.placements[0].footprint.kv_bytes < 1.15 * needed


@needs_shared
def test_packed_models_fit_the_cards_that_they_should():
    assert plan("openai--gpt-oss-20b", "4090", Workload(2800, 2800, 200)).batch.sequences >= 32
    assert plan("Qwen--Qwen3-32B-FP8", "a6000").placements[0].footprint.weights_bytes < 33 * 2**30
    for quantize, card in (("nf4", "3090"), ("int8", "a6000")):
        decided = plan("Qwen--Qwen3-30B-A3B", card, quantize=quantize)
        assert (decided.fits, decided.host_bytes) == (True, 0)


@needs_shared
@pytest.mark.parametrize("name", ["Qwen--Qwen3-30B-A3B", "Qwen--Qwen3.5-35B-A3B", "zai-org--GLM-4.7-Flash"])
def test_tensor_ranks_divide_the_experts(name):
    decided = plan(name, "2xa6000", tensor=2, quantize="never")
    assert decided.placements[0].footprint.weights_bytes < 0.55 * decided.to_json()["model"]["weight_bytes"]


@needs_shared
def test_mla_is_charged_for_its_latent():
    assert shape_of("zai-org--GLM-4.7-Flash").kv_bytes_per_token("bfloat16") == 47 * (512 + 64) * 2


@needs_shared
def test_generate_is_planned_with_the_batch_that_its_tokens_allow():
    decided = plan("Qwen--Qwen3-4B", "h100", Workload(1100, 1500, 200), engine="generate")
    assert (decided.batch.sequences, decided.batch.max_sequences) == (32768 // 1300, 256)
    assert any("holds 25 rows of the mean length" in reason for reason in decided.reasons)
    as_many = plan("Qwen--Qwen3-4B", "h100", Workload(1100, 1500, 200), engine="generate", batch=25)
    assert decided.rows_per_second == pytest.approx(as_many.rows_per_second, rel=0.02)
    assert plan("Qwen--Qwen3.5-9B", "h100", engine="generate").batch.sequences == 1


def test_layers_that_share_a_kv_cache_share_a_stage(tiny):
    shape = read_shape(find_checkpoint(str(tiny("gemma4_text"))))
    hardware = load_profile("4xt4")
    assert [layer.attention.shares_kv_of for layer in shape.layers] == [None] * 4 + [2, 3]
    assert make_plan(shape, hardware, USUAL, Constraints(pipeline=2)).placements[-1].layers.start <= 2
    with pytest.raises(BadInput, match="It can have 3 stages"):
        make_plan(shape, hardware, USUAL, Constraints(pipeline=4))


@pytest.mark.parametrize("family", ["gemma2", "mistral", "qwen2", "gpt_bigcode", "gemma3"])
def test_a_trace_finds_what_a_plain_familys_config_states(family, tiny, monkeypatch):
    stated = read_shape(find_checkpoint(str(tiny(family))))
    monkeypatch.setattr(architectures, "PLAIN_FAMILIES", frozenset())
    assert replace(read_shape(find_checkpoint(str(tiny(family)))), traced=False) == stated


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("jamba", "recurrent layers are of a kind"),
        ("moshi", "kept by its cache alone"),
        ("diffllama", "attend once"),
        ("doge", "mask of its own"),
        ("gpt_neo", "attention interface"),
    ],
)
def test_a_family_that_the_engine_cannot_run_says_why(family, words):
    assert words in shape_from({"model_type": family}).native_obstacle


def test_a_config_that_cannot_be_measured_gives_no_traceback():
    with pytest.raises(BadInput, match="not one that gpuplan can measure"):
        shape_from({"model_type": "blt"})


@pytest.mark.parametrize(
    "packing",
    [
        {"quant_method": "novel"},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"0": {}}},
    ],
)
def test_a_packing_that_transformers_would_ignore_or_widen_needs_vllm(packing, tiny):
    config = json.loads((tiny("llama") / "config.json").read_text()) | {"quantization_config": packing}
    decided = make_plan(shape_from(config), load_profile("h100"), USUAL, Constraints())
    assert not decided.fits
    assert "needs --engine vllm" in decided.refusal
