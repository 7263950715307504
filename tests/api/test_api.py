import json
import subprocess
import sys

import pandas as pd
import psutil
import pytest

import gpuplan
from tests.support.models import Plain, sentences

TEXTS = sentences(5)


@pytest.fixture
def job(tiny):
    return {"model": tiny("llama"), "prompt": "{text}", "max_new_tokens": 8, "dtype": "float32"}


@pytest.fixture(scope="module")
def expected(tiny):
    return [Plain(tiny("llama")).chat(text, 8) for text in TEXTS]


def test_a_dataframe_comes_back_with_its_index_and_types(job, expected):
    frame = pd.DataFrame({"when": pd.date_range("2026-01-01", periods=6), "text": [*TEXTS, None]}, index=list("uvwxyz"))
    result = gpuplan.run(job.pop("model"), frame, devices="cpu", **job)
    pd.testing.assert_frame_equal(result[["when", "text"]], frame)
    assert list(result["result"][:5]) == expected
    assert list(result["error"].notna()) == [False] * 5 + [True]


@pytest.mark.parametrize("how", ["file", pytest.param("stdin", marks=pytest.mark.exhaustive)])
def test_it_runs_from_a_script_with_no_main_guard_and_from_no_file_at_all(how, job, expected, tmp_path):
    """Code fed to the interpreter has no importable `__main__`, as in a notebook."""
    (tmp_path / "launcher.py").write_text("raise SystemExit('the user's own module was imported')")
    code = (
        "import gpuplan\nprint('started')\n"
        f"rows = gpuplan.run({job | {'model': str(job['model'])}}, {TEXTS}, devices='cpu', quiet=True)\n"
        "print([row['result'] for row in rows])"
    )
    (tmp_path / "script.py").write_text(code)
    command = [sys.executable, "script.py" if how == "file" else "-"]
    done = subprocess.run(command, input=code, capture_output=True, text=True, cwd=tmp_path)
    assert (done.stdout, done.stderr) == (f"started\n{expected}\n", "")


def test_a_loaded_model_answers_call_after_call(tiny, expected):
    with gpuplan.load(tiny("llama"), devices="cpu", dtype="float32", max_new_tokens=8) as llm:
        assert llm.plan.fits
        assert llm.generate(TEXTS) == expected
        assert llm.generate(TEXTS[1], temperature=0, top_p=0.95, top_k=5) == expected[1]
        assert (
            llm.generate(TEXTS, temperature=1, seed=3)
            == llm.generate(TEXTS[::-1], temperature=1, seed=3)[::-1]
            != expected
        )
        assert llm.generate([]) == []
        with pytest.warns(UserWarning, match="context holds 512"):
            assert llm.generate(["x" * 600, TEXTS[0]]) == [None, expected[0]]
        with pytest.raises(gpuplan.BadInput, match="Did you mean `temperature`"):
            llm.generate(TEXTS, temprature=1)
    with pytest.raises(gpuplan.GpuplanError, match="closed"):
        llm.generate(TEXTS)


def test_a_loaded_model_runs_tables_with_the_same_workers(tiny, expected, tmp_path, monkeypatch):
    def workers():
        return {child.pid for child in psutil.Process().children(recursive=True)}

    with gpuplan.load(tiny("llama"), devices="cpu", dtype="float32", max_new_tokens=8, quiet=True) as llm:
        before = workers()
        assert list(llm.run("{text}", pd.DataFrame({"text": TEXTS}))["result"]) == expected
        monkeypatch.chdir(tmp_path)
        (tmp_path / "in.csv").write_text(f"id,text\n1,{TEXTS[0]}\n")
        job = {"tasks": {"a": {"prompt": "{text}"}, "b": {"prompt": "{a_result}", "fields": {"n": "1..3"}}}}
        (row,) = llm.run(job, "in.csv", output="out.jsonl", report="report.json")
        assert (row["a_result"], row["b_n"] in (1, 2, 3)) == (expected[0], True)
        assert json.loads((tmp_path / "out.jsonl").read_text()) == row

        drawn = llm.run("{text}", TEXTS, temperature=1.0, report="report.json")
        seed = json.loads((tmp_path / "report.json").read_text())["provenance"]["seed"]
        assert (
            llm.run("{text}", TEXTS, temperature=1.0, seed=seed) == drawn != llm.run("{text}", TEXTS, temperature=1.0)
        )

        for job, keywords, words in [
            ("{txt}", {}, "Did you mean `text`"),
            ({"model": "other/model", "prompt": "{text}"}, {}, "is loaded"),
            ({"dtype": "bfloat16", "prompt": "{text}"}, {}, "another precision"),
            ("{text}", {"replicas": 2}, "Pass it to load"),
        ]:
            with pytest.raises(gpuplan.BadInput, match=words):
                llm.run(job, [{"text": "a"}], **keywords)
        assert llm.generate(TEXTS) == expected
        assert workers() <= before


def test_errors_are_exceptions(job):
    for data in ([object()], [["a", "b"]], {"text": "a"}, 3):
        with pytest.raises(gpuplan.BadInput, match="list of dicts"):
            gpuplan.run(job, data)
    with pytest.raises(gpuplan.BadInput, match="Did you mean `text`"):
        gpuplan.run(job | {"prompt": "{txt}"}, [{"text": "a"}])
    with pytest.raises(gpuplan.BadInput, match="Did you mean `replicas`"):
        gpuplan.run(job, TEXTS, replica=2)


def test_plan_and_inspect_return_what_their_commands_print(job):
    plan = gpuplan.plan(job, [{"text": "abc"}, {"text": "abcdefg"}], hardware="a10").to_json()
    assert plan["workload"] == {
        "prompt_tokens": 9,
        "longest_prompt_tokens": 11,
        "new_tokens": 8,
        "shared_tokens": 5,
        "cached_tokens": 5,
        "rows": 2,
        "repeated_rows": 0,
        "options": 0,
        "expected_new_tokens": None,
        "forced_tokens": 0,
        "scored_tokens": 0,
        "has_grammar": False,
        "image_values": 0,
        "image_bytes": 0,
        "is_interactive": False,
    }
    assert gpuplan.inspect().to_json()["devices"][0]["free_bytes"] > 0
