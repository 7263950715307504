"""The same promises on real cards. They download nothing. Run them with: pytest -m gpu -n 0"""

import json

import pytest
import torch

from tests.support.commands import TableJob, as_in_csv, gpuplan
from tests.support.models import Plain, sentences

pytestmark = [pytest.mark.gpu, pytest.mark.real_start]
TEXTS = sentences(24)


def on_gpus(job, *flags):
    cards = json.loads(gpuplan("inspect", "--json").stdout)["devices"]
    job.run("--devices", ",".join(card["uuid"] for card in cards), *flags)
    assert {device["kind"] for device in job.report["plan"]["devices"]} == {"cuda"}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "mixtral", "bloom", "t5"])
def test_float32_answers_equal_plain_generates(family, tiny, tmp_path):
    job, plain = TableJob(tmp_path, tiny(family), TEXTS), Plain(tiny(family))
    on_gpus(job)
    assert job.answers == [as_in_csv(plain.chat(text, 12)) for text in TEXTS]


@pytest.mark.parametrize("flag", ["--replicas", "--pipeline", "--tensor"])
def test_two_cards_give_one_cards_answers(flag, tiny, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    job, plain = TableJob(tmp_path, tiny("llama"), TEXTS), Plain(tiny("llama"))
    on_gpus(job, flag, 2)
    assert job.answers == [as_in_csv(plain.chat(text, 12)) for text in TEXTS]


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("llama", "never"), ("llama", "int8"), ("llama", "nf4"), ("gemma2", "never"), ("qwen3_moe", "never")],
)
def test_a_model_in_the_cards_own_dtype_answers_within_its_budget(family, quantize, tiny, tmp_path):
    """benchmarks.gpu_check holds the values of these precisions to transformers'."""
    if quantize == "nf4":
        pytest.importorskip("bitsandbytes")
    model = tiny(family, hidden_size=512, intermediate_size=2048, initializer_range=0.05)
    job = TableJob(tmp_path, model, sentences(64), dtype="auto", quantize=quantize)
    on_gpus(job, "--max-gpus", 1)
    plan = job.report["plan"]
    assert plan["dtype"] in ("bfloat16", "float16")
    assert (plan["quantization"] or "never") == quantize
    assert (job.report["rows"], job.report["rows_failed"]) == (64, 0)
    assert len(set(job.answers)) > 32  # a kernel that writes nothing gives every row one answer
    assert set(job.recoveries) <= {"neighbour"}  # such as another of these tests
    assert "running without" not in job.log
    budget_bytes = plan["devices"][0]["peak_bytes"] + plan["devices"][0]["margin_bytes"]
    assert 0 < job.report["devices"][0]["measured_peak_bytes"] <= budget_bytes


def test_the_doctor_finds_nothing_wrong():
    done = gpuplan("doctor")
    assert done.returncode == 0, done.stdout
