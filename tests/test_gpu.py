"""The same promises on real cards. Run them one at a time: pytest -m gpu -n 0"""

import json

import pytest
import torch

from tests.support.commands import SMOL, TableJob, as_in_csv, gpuplan
from tests.support.models import Plain, sentences

pytestmark = pytest.mark.gpu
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


@pytest.mark.parametrize("quantize", ["never", "int8", "nf4"])
def test_a_real_model_answers_within_its_budget(quantize, tmp_path):
    if quantize != "never":
        pytest.importorskip("bitsandbytes")
    job = TableJob(tmp_path, SMOL, ["What is the capital of France?"] * 64, dtype="auto", quantize=quantize)
    on_gpus(job, "--max-gpus", 1)
    assert all("Paris" in answer for answer in job.answers)
    assert job.recoveries == []


def test_the_doctor_finds_nothing_wrong():
    done = gpuplan("doctor")
    assert done.returncode == 0, done.stdout
