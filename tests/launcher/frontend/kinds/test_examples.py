"""Each kind's example, with its real small model, on MTS-Dialog or on drawn pictures."""

import math
import subprocess
import sys

import jsonschema
import pytest
import scipy.stats
import transformers

from gpuplan.job.spec.job import read_job
from tests.support.commands import ROOT, SHARED, needs_shared
from tests.support.inline import run_inline
from tests.support.pictures import PlainVision

pytestmark = needs_shared
MTS = SHARED / "data/mts-dialog"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    subprocess.run([sys.executable, ROOT / "examples/tables.py", MTS, folder], check=True)
    return folder


def run(name, table, limit):
    ran = run_inline(ROOT / f"examples/{name}.yaml", table, limit=limit)
    assert ran["error"] == [None] * limit
    return ran


@pytest.mark.parametrize("limit", [3, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_every_dialogue_gives_a_valid_object(limit):
    schema = read_job(ROOT / "examples/extract.yaml").schema
    for row in run("extract", MTS / "validation.csv", limit).rows:
        jsonschema.validate({name: row[name] for name in schema["properties"]}, schema)


@pytest.mark.parametrize(
    ("name", "table", "column", "holds"),
    [
        ("embed", "validation.csv", "embedding", lambda vector: math.hypot(*vector) == pytest.approx(1, abs=1e-5)),
        ("rerank", "validation.csv", "score", lambda score: -12 < score < 12),
        ("perplexity", "validation.csv", "alone_perplexity", lambda value: 1 < value < 1000),
    ],
)
def test_the_examples_that_only_read(name, table, column, holds):
    assert all(map(holds, run(name, MTS / table, 2)[column]))


def test_the_classifying_example_gives_the_pipelines_labels():
    job = read_job(ROOT / "examples/classify.yaml")
    ran = run("classify", MTS / "validation.csv", 4)
    texts = [job.prompt.format_map(row) for row in ran.rows]
    expected = transformers.pipeline("text-classification", job.model, device="cpu")(texts, truncation=True)
    assert ran["label"] == [one["label"] for one in expected]
    assert ran["label_prob"] == pytest.approx([one["score"] for one in expected], abs=1e-3)


def test_an_openai_batch_file(tables):
    assert all(run("chats", tables / "chats.jsonl", 2)["result"])


@pytest.mark.exhaustive
def test_the_chain_example_summarises_judges_and_correlates(tables):
    ran = run("chain", tables / "rated.csv", 8)
    assert len(ran.loads) == len(set(ran.loads)) == 3
    assert all(1 <= row[f"judge_{name}_score"] <= 5 for row in ran.rows for name in ("first", "second", "rated"))
    (reference,) = (one.reference for one in read_job(ROOT / "examples/chain.yaml").metrics if "spearman" in one.use)
    expected = scipy.stats.spearmanr(list(map(float, ran[reference])), ran["judge_rated_score_mean"]).statistic
    assert ran.report["agreement"]["judge_rated_score_mean"]["spearman"] == pytest.approx(expected)


def test_smolvlm_sees_what_its_own_generate_sees(tables):
    job = read_job(ROOT / "examples/images.yaml")
    question = "What is drawn here?"
    files = [(tables / f"{name}.png").read_bytes() for name in ("red-circle", "blue-triangle")]
    keys = {"model": job.model, "images": "image", "prompt": question, "image_args": job.image_args}
    plain = PlainVision(job.model)
    expected = [plain.answer([file], question, 8, **job.image_args) for file in files]
    assert run_inline(keys | {"max_new_tokens": 8}, files)["result"] == expected
    assert expected[0] != expected[1]


@pytest.mark.exhaustive
def test_the_drawn_shapes_are_told_apart(tables):
    agreement = run("images", tables / "shapes.csv", 9).report["agreement"]
    assert min(measures["accuracy"] for measures in agreement.values()) > 0.6
