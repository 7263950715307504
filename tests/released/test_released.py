"""What commit cdf7bd9 stored, and the names that it offered, still work.

run/ is a folder as that commit left it after `gpuplan run job.yaml in.csv -o out.csv --limit 5`, with a tiny random
model. expected.csv is what it wrote when it went on to answer the rest.
"""

import json
import shutil
from pathlib import Path

import pytest

from gpuplan.api.options import Options
from gpuplan.api.runner import cached_run_folder
from gpuplan.api.tables import as_records, to_data
from gpuplan.job.spec.job import read_job
from tests.released.surface import surface
from tests.support.commands import gpuplan, read_csv

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = shutil.copytree(HERE / "run", tmp_path_factory.mktemp("released") / "run")
    (folder / "partial.csv").rename(folder / "out.csv")
    (folder / "folder").rename(folder / "out.csv.gpuplan")
    done = gpuplan(
        "run", "job.yaml", "in.csv", "-o", "out.csv", "--report", "report.json", "--devices", "cpu", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    return folder


def test_a_half_done_run_resumes_with_its_answers_and_its_seed(resumed):
    report = json.loads((resumed / "report.json").read_text())
    assert (report["rows"], report["rows_resumed"]) == (8, 5)
    # Three rows of three prompts are left, less one: row 7's greedy prompt is row 3's, which the journal answers.
    workload = report["plan"]["workload"]
    assert (workload["rows"], workload["repeated_rows"]) == (3 * 3 - 1, 0)
    rows, expected = read_csv(resumed / "out.csv"), read_csv(HERE / "expected.csv")
    assert {row.pop("say_cut") + row.pop("judge_cut") for row in rows} <= {"answer", ""}
    partial = read_csv(HERE / "run/partial.csv")
    for table in (partial, expected):
        table[1] |= {"other_rouge1": "0.5", "other_rougeL": "0.5"}  # "naïve" is one word, and was scored as two
    assert rows[:5] == partial
    for row, released in zip(rows, expected, strict=True):
        assert float(row.pop("judge_score_mean")) == pytest.approx(float(released.pop("judge_score_mean")), abs=1e-4)
        assert row == released


def test_every_released_flag_key_field_and_python_name_is_still_there(resumed):
    today = surface(resumed / "model", json.loads((resumed / "report.json").read_text()))
    released = json.loads((HERE / "surface.json").read_text())
    assert len(released) > 300
    assert sorted(set(released) - set(today)) == []


@pytest.mark.parametrize(
    ("data", "options", "name"),
    [
        (["é", "it's"], {}, "65780dce4efb0c9a25515ffb"),
        ("in.csv", {"delimiter": ";", "limit": 3}, "5a4b85cbf83dfff0964e87e2"),
    ],
)
def test_an_interrupted_python_call_finds_the_journal_that_the_release_kept(data, options, name, monkeypatch):
    monkeypatch.chdir("/")
    job = read_job({"model": "a/model", "prompt": "Say {text}", "temperature": 0.5})
    assert cached_run_folder(job, to_data(job, as_records(job, data), Options.of(options))).name == name
