"""Part of a table: `--sample`, and `--shard` with the run that gathers."""

import contextlib
import json
import shutil

import pandas as pd
import pytest

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.ipc.commands import folder_for
from gpuplan.launcher.offline.storage import resume
from gpuplan.launcher.run_dir import RunDir
from tests.support.inline import run_inline
from tests.support.models import sentences

ROWS = [{"id": index, "text": text} for index, text in enumerate([*sentences(6), *["the same"] * 6])]


@pytest.fixture
def job(tiny):
    return {"model": tiny("llama"), "prompt": "{text}", "temperature": 1.5, "max_new_tokens": 3, "include": "tokens"}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.csv"


def test_a_larger_sample_and_the_whole_table_keep_a_samples_answers_and_the_report_repeats_it(job, output):
    runs = [run_inline(job, ROWS, output=output, sample=size) for size in (3, 7, None)]
    assert [(len(ran.rows), ran.report["rows_resumed"]) for ran in runs] == [(3, 0), (7, 3), (12, 7)]
    assert all(row == runs[2].rows[row["id"]] for ran in runs for row in ran.rows)
    assert runs[1]["id"] == sorted(runs[1]["id"])
    assert not (folder_for(output) / "replaced").exists()

    report = folder_for(output) / "report.json"
    assert run_inline(report, ROWS, sample=7).rows == runs[1].rows
    run_inline(job, ROWS, output=output, sample=3)
    assert len(list((folder_for(output) / "replaced").iterdir())) == 1


def test_the_seed_chooses_the_sample_and_a_frame_comes_back_with_those_rows():
    frame = pd.DataFrame({"a": list(map(str, range(100)))}, index=range(500, 600))
    metric = {"reference": "a", "prediction": "a", "use": "bleu"}
    one, same, other = (run_inline({"metrics": metric, "seed": seed}, frame, sample=10).rows for seed in (1, 1, 2))
    assert list(one.index) == list(same.index) != list(other.index)
    assert [int(cell) + 500 for cell in one["a"]] == list(one.index) != list(range(500, 510))
    assert len(run_inline({"metrics": metric}, frame, sample=1000).rows) == 100


def test_a_report_is_read_as_json_whatever_its_prompt_holds(tmp_path):
    keys = {"model": "lab/tiny", "prompt": "\N{GRINNING FACE}\t{text}\x85"}
    report = {"rows": 1, "rows_failed": 0, "recoveries": []}
    (path := tmp_path / "report.json").write_text(json.dumps(report | {"provenance": {"job": keys}}))
    assert read_job(path).prompt == keys["prompt"]
    path.write_text(json.dumps(report))
    with pytest.raises(BadInput, match="does not hold its job"):
        read_job(path)


def test_shards_and_a_missing_one_give_the_unsharded_table_and_no_row_is_done_twice(job, output, tmp_path):
    sample = run_inline(job, ROWS, output=output, sample=2)
    before = output.read_bytes()
    shards = [run_inline(job, ROWS, output=output, shard=shard) for shard in ("0/3", "2/3", "20/21")]
    assert [ran["id"] for ran in shards] == [[0, 3, 6, 9], [2, 5, 8, 11], []]
    assert run_inline(job, ROWS, output=output, shard="0/3").loads == []
    assert output.read_bytes() == before

    gathered = run_inline(job, ROWS, output=output)
    whole = run_inline(folder_for(output) / "report.json", ROWS, output=tmp_path / "whole.csv")
    assert output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert sum(ran.report["new_tokens"] for ran in (sample, *shards, gathered)) == whole.report["new_tokens"]
    assert run_inline(job | {"prompt": "{text}?"}, ROWS, output=output, limit=1).loads


def test_shards_of_another_job_precision_or_model_are_refused(job, output, tiny, tmp_path):
    job["model"] = shutil.copytree(job["model"], tmp_path / "model")
    run_inline(job, ROWS, output=output, shard="0/2")
    for shard in ("1/2", None):
        with pytest.raises(BadInput, match="shards of another job"):
            run_inline(job | {"prompt": "{text}!"}, ROWS, output=output, shard=shard)
    with pytest.raises(BadInput, match="the dtype was float32"):
        run_inline(job, ROWS, output=output, shard="1/2", dtype="bfloat16")
    with pytest.raises(GpuplanError, match="on the tuned path, and this one cannot"):
        run_inline(job, ROWS, output=output, shard="1/2", engine="generate")
    shutil.copytree(tiny("qwen3"), job["model"], dirs_exist_ok=True)
    with pytest.raises(BadInput, match="the model has changed"):
        run_inline(job, ROWS, output=output, shard="1/2")


def test_a_shard_that_has_loaded_another_precision_meanwhile_follows_the_first(job, output, monkeypatch):
    run_inline(job, ROWS, output=output, shard="0/2", quantize="int8")
    agreed, looks = resume.agreed, []
    monkeypatch.setattr(
        resume, "agreed", lambda *given: looks.append(1) or (agreed(*given) if len(looks) > 2 else None)
    )
    late = run_inline(job, ROWS, output=output, shard="1/2")
    assert (len(late.loads), late.report["plan"]["quantization"]) == (2, "int8")
    assert run_inline(job, ROWS, output=output).loads == []


def test_a_shard_does_not_start_beside_the_whole_run(job, output, monkeypatch):
    monkeypatch.setattr("gpuplan.launcher.run_lock.SILENT_SECONDS", 1)
    with contextlib.closing(RunDir(folder_for(output))), pytest.raises(GpuplanError, match="another run"):
        run_inline(job, ROWS, output=output, shard="0/2")


@pytest.mark.parametrize("shard", ["4/4", "1", "-1/2", "0/0", "/4"])
def test_a_wrong_shard_is_refused(shard, job):
    with pytest.raises(BadInput, match="counts from 0"):
        run_inline(job, ROWS, shard=shard)
