"""An encoder keeps float16 only if it gives float32's results. The workers are real, and a CPU stands for the card."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpuplan.launcher.worker.float16_trial import find_difference
from gpuplan.planner.hardware.host import cache_folder
from tests.support.commands import TableJob, read_csv, with_startup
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


def vectors(job):
    return torch.tensor([json.loads(row["embedding"]) for row in read_csv(job.output)])


def test_an_encoder_that_agrees_runs_in_float16_and_resumes_in_it_with_no_second_trial(tmp_path):
    job = TableJob(tmp_path, MINILM, sentences(6), dtype="auto", max_new_tokens=None)
    said = job.run("--limit", 4, env=with_startup(tmp_path, AS_ON_A_CARD))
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


def test_one_that_overflows_on_the_jobs_own_rows_runs_in_float32_on_every_replica(tmp_path):
    (snapshot,) = (cache_folder() / f"models--{MINILM.replace('/', '--')}" / "snapshots").iterdir()
    folder = shutil.copytree(snapshot, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][29145] *= 1e7  # "zebra", which no fixed text has
    save_file(weights, folder / "model.safetensors")
    job = TableJob(tmp_path, folder, [*sentences(5), "a zebra"], dtype="auto", max_new_tokens=None)
    said = job.run("--replicas", 2, env=with_startup(tmp_path, AS_ON_A_CARD))
    assert "In float16 some results are not finite, so the model runs in float32" in " ".join(said.split())
    assert (job.report["plan"]["dtype"], job.recoveries, job.report["rows_failed"]) == ("float32", ["dtype_widened"], 0)
    assert "6 rows already answered, in float32" in job.run()
