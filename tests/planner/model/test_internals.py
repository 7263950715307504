"""What gpuplan takes from inside transformers."""

import functools
import re

import pytest
from transformers.models.qwen3_next import modeling_qwen3_next

from gpuplan.errors import GpuplanError
from gpuplan.planner.model.hf import internals
from tests.support.commands import ROOT
from tests.support.published import CONFIGS, shape_from


@pytest.mark.parametrize("name", internals.MODULES)
def test_each_internal_is_where_it_is_looked_for(name):
    assert getattr(internals, name) is not None


def test_one_that_has_moved_is_named_with_the_cure(monkeypatch):
    monkeypatch.setitem(internals.MODULES, "Gone", "activations")
    with pytest.raises(GpuplanError, match=r"no `activations\.Gone`.*pip install transformers=="):
        _ = internals.Gone


def test_no_other_file_imports_from_below_the_top_level():
    files = [file for folder in ("gpuplan", "launcher", "planner", "tui") for file in (ROOT / folder).rglob("*.py")]
    assert len(files) > 400
    assert [file for file in files if re.search(r"^ *(from|import) transformers\.", file.read_text(), re.M)] == []


def test_the_tested_version_is_the_one_that_ci_installs():
    assert f"\ntransformers=={internals.TESTED_VERSION}\n" in (ROOT / "constraints.txt").read_text()


@pytest.mark.parametrize(("version", "needs_proof"), [(internals.TESTED_VERSION, False), ("5.99.0", True)])
def test_on_any_other_version_even_llama_is_proved_at_warm_up(version, needs_proof, monkeypatch):
    monkeypatch.setattr(internals.transformers, "__version__", version)
    assert shape_from(CONFIGS["meta-llama/Llama-3.2-3B-Instruct"]).needs_proof == needs_proof


@pytest.mark.parametrize("function", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule"])
def test_an_unknown_argument_to_a_recurrent_function_sends_the_model_to_generate(function, monkeypatch):
    config = {"model_type": "qwen3_next", "num_hidden_layers": 4, "num_experts": 16}
    assert shape_from(config).native_obstacle is None
    intercepted = getattr(modeling_qwen3_next, function)
    with_more = functools.partial(intercepted, state_scale=0.5)
    monkeypatch.setattr(modeling_qwen3_next, function, with_more)
    assert "takes `state_scale`" in shape_from(config).native_obstacle
