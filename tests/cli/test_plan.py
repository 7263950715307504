import json
import re

import pytest

from tests.support.commands import ROOT, gpuplan
from tests.support.nvml import card
from tests.support.published import CONFIGS


@pytest.fixture
def llama_70b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["meta-llama/Meta-Llama-3-70B"]))
    return tmp_path


def test_a_plan_rests_on_free_memory_of_the_visible_cards(llama_70b, nvml, monkeypatch):
    nvml.set(card(), card(), card(hidden_gib=30, load=0), card(), card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4")
    plan = json.loads(gpuplan("plan", llama_70b, "--json").stdout)
    assert (plan["fits"], plan["dtype"], plan["quantization"]) == (True, "bfloat16", None)
    assert plan["model"] | {"name": ""} == {
        "name": "",
        "parameters": 70553706496,
        "weight_bytes": 141107412992,
        "kv_bytes_per_token": 327680,
    }
    assert {device["index"] for device in plan["devices"]} == {1, 3, 4}
    for device in plan["devices"]:
        parts = sum(device[f"{part}_bytes"] for part in ("weights", "kv", "activation", "overhead"))
        assert parts == device["peak_bytes"] <= device["free_bytes"] - device["margin_bytes"]
    assert "GPU 2: 30.0 GiB held by no process that is visible here" in plan["reasons"]
    assert all(rejected["layout"] and rejected["reason"] for rejected in plan["rejected"])


def test_what_does_not_fit_exits_3_and_still_prints_its_json(llama_70b):
    done = gpuplan("plan", llama_70b, "--hardware", "2xt4", "--no-offload", "--json")
    assert (done.returncode, json.loads(done.stdout)["fits"]) == (3, False)
    assert "GiB short" in done.stderr


def test_a_table_gives_its_real_lengths():
    done = gpuplan("plan", "summarise.yaml", "dialogues.csv", "--hardware", "t4", cwd=ROOT / "examples")
    assert "5 prompts" in done.stdout
    assert "26 shared" in done.stdout
    assert "GPU 0   [" in done.stdout


def test_a_plan_whose_prompts_would_all_fail_is_refused(llama_70b):
    done = gpuplan("plan", llama_70b, "--hardware", "8xh100", "--input-tokens", 9000)
    assert (done.returncode, "8,192" in done.stderr) == (2, True)


def test_advice_names_no_ninth_card_and_no_unlike_flag(llama_70b):
    config = json.loads((llama_70b / "config.json").read_text())
    (llama_70b / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 400}))
    refused = gpuplan("plan", llama_70b, "--hardware", "8xh100", "--quantize", "never", "--no-offload")
    assert (refused.returncode, re.search(r"\b(9|1\d)xh100", refused.stderr)) == (3, None)
    assert "Did you mean" not in gpuplan("plan", llama_70b, "--after", "5m").stderr
