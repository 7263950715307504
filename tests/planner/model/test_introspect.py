import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from gpuplan.errors import BadInput
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.model.spec import BITSANDBYTES_INT8, Precision
from gpuplan.planner.model.weights import weight_bytes
from tests.support.commands import SHARED, needs_shared
from tests.support.engines import held_bytes, load, planned
from tests.support.models import GROUPED
from tests.support.published import CONFIGS, published_shape, shape_from, shape_of, tsv

MEASURED = SHARED / "measured"
WEIGHTS = tsv(MEASURED / "weights.tsv") if MEASURED.is_dir() else []


@needs_shared
@pytest.mark.parametrize("row", WEIGHTS, ids=lambda row: row["model"])
def test_parameters_weight_bytes_and_kv_bytes_are_exact(row):
    shape = published_shape(MEASURED, row["model"])
    assert shape.parameters == int(row["parameters"])
    assert shape.kv_bytes_per_token("bfloat16") == int(row["kv_bytes_per_token"])
    assert shape.tied == (row["tied"] == "true")
    if not shape.stored_quantization:
        assert weight_bytes(shape, Precision("bfloat16")).total == 2 * int(row["parameters"])


@needs_shared
def test_packed_checkpoints_come_to_their_published_sizes():
    def total(model):
        shape = published_shape(MEASURED, model)
        return weight_bytes(shape, Precision("float16", shape.stored_quantization)).total

    # Its files hold a zero point in half a byte; we hold it in one.
    assert total("unknown-org/Llama-2-7B-AWQ") / 2**30 == pytest.approx(3.62, rel=0.01)
    # Its files hold the scales in 16 bits; with no headers, they are taken to have 32.
    assert total("Qwen/Qwen3-32B-FP8") == pytest.approx(34_322_567_640, rel=2e-4)


@needs_shared
@pytest.mark.parametrize("model", CONFIGS)
def test_the_tests_own_configs_give_the_shapes_of_the_published_ones(model):
    assert shape_of(model) == replace(published_shape(MEASURED, model), name=model)


def test_windows_are_on_the_layers_that_have_them():
    def windows(model):
        return [layer.window for layer in shape_of(model).layers if layer.window]

    assert windows("google/gemma-3-1b-it") == [512] * 22
    assert windows("mistralai/Mistral-7B-v0.1") == [4096] * 32
    assert windows("Qwen/Qwen2.5-7B-Instruct") == []


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "qwen3_moe", "t5"])
@pytest.mark.parametrize(("dtype", "quantize"), [("float16", "never"), ("bfloat16", "int8"), ("float32", "nf4")])
def test_weight_bytes_are_what_the_loader_holds(family, dtype, quantize, tiny):
    model, plan = planned(tiny(family), dtype=dtype, quantize=quantize)
    assert held_bytes(load(model, plan)) == plan.to_json()["model"]["weight_bytes"]


def test_a_checkpoint_saved_in_int8_is_planned_and_loaded_as_it_is(tiny, tmp_path):
    packing = transformers.BitsAndBytesConfig(load_in_8bit=True)
    source = transformers.AutoModelForCausalLM.from_pretrained(
        tiny("llama"), quantization_config=packing, device_map="cpu"
    )
    source.save_pretrained(tmp_path)
    model, plan = planned(tmp_path)
    assert plan.precision.quantization == BITSANDBYTES_INT8
    assert held_bytes(load(model, plan)) == pytest.approx(plan.to_json()["model"]["weight_bytes"], rel=0.001)
    with pytest.raises(BadInput, match="already quantized"):
        planned(tmp_path, quantize="nf4")


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_next", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        {"model_type": "lfm2", "full_attn_idxs": [1]},
        {
            "model_type": "jamba",
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 2,
            "use_mamba_kernels": False,
        },
        {"model_type": "gpt_oss", "num_local_experts": 4, "head_dim": 16},
        {"model_type": "falcon", "multi_query": True},
    ],
    ids=lambda config: config["model_type"],
)
def test_hybrid_models_kv_bytes_are_what_their_real_cache_grows_by(config):
    config = GROUPED | {"vocab_size": 64} | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    output = model(torch.zeros((1, 5), dtype=torch.long), use_cache=True)
    layers = next(value for value in output.values() if hasattr(value, "layers")).layers
    cached = sum(
        layer.keys.nbytes + layer.values.nbytes for layer in layers if getattr(layer, "keys", None) is not None
    )
    shape = shape_from(config)
    assert shape.kv_bytes_per_token("float32") * 5 == cached > 0


def test_the_stored_dtype_comes_from_the_headers_when_the_config_is_wrong(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    assert read_shape(find_checkpoint(str(tmp_path))).stored_dtype == "float32"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "does not generate text"),
        ({"model_type": "novel", "auto_map": {}}, "trust_remote_code"),
        ({"model_type": "novel"}, "upgrade transformers"),
        ({"model_type": "llama", "hidden_size": "wide"}, "not valid"),
        ({"model_type": "vit"}, "text generator"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_with_the_cause(config, words):
    with pytest.raises(BadInput, match=words):
        shape_from(config)
