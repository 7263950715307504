import json

import pytest

from tests.support.commands import gpuplan

STEP_SECONDS = 0.05


@pytest.mark.parametrize("layout", [[], pytest.param(["--pipeline", 2], marks=pytest.mark.exhaustive)])
def test_each_batch_size_is_measured_beside_its_prediction(layout, tiny, fault):
    fault("slow", seconds=STEP_SECONDS)
    wide = tiny("llama", head_dim=1024)  # so that the KV cache is most of the memory
    done = gpuplan(
        "bench", wide, "--batch", 6, "--cycles", 1, "--max-new-tokens", 5, "--input-tokens", 300, "--json", *layout
    )
    report = json.loads(done.stdout)
    batches = report["batches"]
    assert [batch["sequences"] for batch in batches] == [1, 2, 4, 6]
    for batch in batches:
        # Each of the five tokens takes a step, and a step gives each sequence at most one.
        assert batch["latency_seconds"] > 5 * STEP_SECONDS
        assert 0 < batch["tokens_per_second"] < batch["sequences"] / STEP_SECONDS
        assert f"{batch['latency_seconds']:.2f} s" in done.stderr
    tokens = [batch["tokens_per_second"] * batch["latency_seconds"] for batch in batches]
    assert tokens == pytest.approx([5, 10, 20, 30])
    for key in ("measured_peak_bytes", "predicted_peak_bytes"):
        assert batches[-1][key] - batches[0][key] > 40 * 2**20
    assert batches[-1]["predicted_peak_bytes"] == max(device["peak_bytes"] for device in report["plan"]["devices"])
    assert (report["load_seconds"] > 0, report["recoveries"]) == (True, [])


def test_a_length_beyond_the_context_is_refused(tiny):
    assert "context holds 512" in gpuplan("bench", tiny("llama"), "--input-tokens", 500).stderr


def test_an_encoder_is_refused_for_what_it_is():
    done = gpuplan("bench", "sentence-transformers/all-MiniLM-L6-v2")
    assert (done.returncode, "embeds texts, and does not generate" in done.stderr) == (2, True)
