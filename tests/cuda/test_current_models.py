"""This year's checkpoints offline, on the cards that they should fit."""

import pytest

from tests.cuda.jobs import CudaJob
from tests.cuda.test_peaks import check
from tests.support.commands import SHARED, needs_shared

pytestmark = [pytest.mark.cuda_stand_in, needs_shared]
CONFIGS = SHARED / "measured/configs"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "card", "quantization"),
    [
        ("Qwen--Qwen3.5-9B", "4090", None),
        ("google--gemma-4-31B-it", "h100", None),
        ("openai--gpt-oss-20b", "3090", "mxfp4"),
        ("Qwen--Qwen3-30B-A3B", "3090", "nf4"),
        ("Qwen--Qwen3-32B-FP8", "a6000", "fp8"),
    ],
)
def test_it_runs_within_its_plan(model, card, quantization, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow(CONFIGS / model), rows=24, tokens=(1200, 2500), max_new_tokens=24)
    check(job.run_on(card, fault={"HF_HUB_OFFLINE": "1"}), path="tuned", quantization=quantization)
    assert job.counts.replays > 10


@pytest.mark.parametrize(
    ("model", "layers", "card", "quantize"),
    [
        ("Qwen--Qwen3.5-9B", 4, "4090", "auto"),
        ("openai--gpt-oss-20b", 2, "3090", "auto"),
        ("Qwen--Qwen3-30B-A3B", 2, "t4", "nf4"),  # no tensor cores for Triton, so experts are widened one by one
        ("Qwen--Qwen3-32B-FP8", 2, "t4", "auto"),
        *(
            pytest.param(*case, "auto", marks=pytest.mark.exhaustive)
            for case in (
                ("openai--gpt-oss-20b", 2, "t4"),
                ("Qwen--Qwen3.5-9B", 4, "t4"),
                ("zai-org--GLM-4.7-Flash", 2, "a100"),
                ("ibm-granite--granite-4.0-h-tiny", 6, "4090"),
            )
        ),
    ],
)
def test_its_first_layers_run_within_their_plan(model, layers, card, quantize, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow(CONFIGS / model, layers), rows=64, max_new_tokens=8, quantize=quantize)
    # The plan allows for the worst routing and the widest mixer, and beside a few layers that is no small share.
    check(job.run_on(card, fault={"HF_HUB_OFFLINE": "1"}), spare_mib=640, path="tuned")
