"""An encoder keeps float16 only if it gives float32's results. The workers are real, and a CPU stands for the card."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from gpuplan.launcher.request import EncodeRequest, EncodeResult, FailedResult
from gpuplan.launcher.worker.float16_trial import find_difference
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.plan import Constraints
from tests.support.commands import TableJob, read_csv
from tests.support.engines import Local, planned
from tests.support.models import sentences

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Only a plan for cards tries float16.
AS_ON_A_CARD = """
from gpuplan.planner.search import options
own = options._tries_float16
options._tries_float16 = lambda shape, flags, best, pinned: own(
    shape, flags, best._replace(devices=[type("Card", (), {"kind": "cuda"})]), pinned
)
"""


@pytest.mark.parametrize(
    ("ours", "exact", "is_classifier", "labels_apart", "words"),
    [
        ([[1.0, 0.01]], [[1.0, 0.0]], False, False, None),
        ([[1.0, 0.0], [1.0, 0.02]], [[1.0, 0.0], [1.0, 0.0]], False, False, "cosine of only 0.99980"),
        ([[1.0, 1.001]], [[1.001, 1.0]], False, False, None),
        ([[1.0, 1.001]], [[1.001, 1.0]], True, False, "other labels"),
        ([[5.0, 0.001]], [[5.0, -0.001]], True, False, None),
        ([[5.0, 0.001]], [[5.0, -0.001]], True, True, "other labels"),
        ([[9.0], [2.001], [2.0]], [[9.0], [2.0], [2.001]], True, False, "ranked differently"),
        ([[9.0], [2.0], [2.0]], [[9.0], [2.0], [2.001]], True, False, None),
        ([[9.0], [2.0]], [[9.0], [3.0]], True, False, "cosine"),
    ],
)
def test_what_counts_as_a_difference(ours, exact, is_classifier, labels_apart, words):
    difference = find_difference(torch.tensor(ours), torch.tensor(exact), is_classifier, labels_apart)
    assert words in difference if words else difference is None


def as_on_a_card(folder):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(AS_ON_A_CARD)
    return {"PYTHONPATH": str(folder / "site")}


def vectors(job):
    return torch.tensor([json.loads(row["embedding"]) for row in read_csv(job.output)])


def test_an_encoder_that_agrees_runs_in_float16_and_resumes_in_it_with_no_second_trial(tmp_path):
    job = TableJob(tmp_path, MINILM, sentences(6), dtype="auto", max_new_tokens=None)
    said = job.run("--limit", 4, env=as_on_a_card(tmp_path))
    assert (job.report["plan"]["dtype"], job.recoveries, "--dtype float32 skips" in " ".join(said.split())) == (
        "float16",
        [],
        True,
    )
    assert "4 rows already answered, in float16" in job.run()
    narrow = vectors(job)
    job.run("--dtype", "float32")
    assert torch.cosine_similarity(narrow, vectors(job)).min() > 0.9999
    assert not torch.equal(narrow, vectors(job))


@pytest.fixture
def shy_of_zebras(tmp_path):
    """MiniLM, whose weights all fit float16, but whose embeddings' sum does not if the first word is "zebra"."""
    folder = shutil.copytree(find_checkpoint(MINILM).folder, tmp_path / "model")
    weights = load_file(hf_hub_download(MINILM, "model.safetensors"))
    weights["embeddings.word_embeddings.weight"][29145, 0] = 65504
    weights["embeddings.position_embeddings.weight"][1, 0] = 32
    save_file(weights, folder / "model.safetensors")
    return folder


def test_a_text_that_overflows_after_the_trial_is_answered_in_float32(shy_of_zebras):
    model, plan = planned(shy_of_zebras, dtype="float16")
    texts = ["a horse", "zebra crossing", "a mule"]
    requests = [EncodeRequest(n, (tuple(model.tokenizer.encode(text)),), "embed") for n, text in enumerate(texts)]
    local = Local((model, plan))
    ours, exact = (torch.tensor([r.vector for r in one.run(requests)]) for one in (local, Local(shy_of_zebras)))
    assert torch.cosine_similarity(ours, exact).min() > 0.9999
    assert local.module.dtype == torch.float16
    local.assignment = replace(local.assignment, constraints=Constraints(dtype="float16"))
    assert [type(result) for result in local.run(requests)] == [EncodeResult, FailedResult, EncodeResult]


def test_one_that_overflows_on_the_jobs_own_rows_runs_in_float32_on_every_replica(shy_of_zebras, tmp_path):
    job = TableJob(tmp_path, shy_of_zebras, [*sentences(5), "zebra crossing"], dtype="auto", max_new_tokens=None)
    said = job.run("--replicas", 2, env=as_on_a_card(tmp_path))
    assert "In float16 some results are not finite, so the model runs in float32" in " ".join(said.split())
    assert (job.report["plan"]["dtype"], job.recoveries, job.report["rows_failed"]) == ("float32", ["dtype_widened"], 0)
    assert "6 rows already answered, in float32" in job.run()
