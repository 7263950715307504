import json
import os
import re
import resource
import shutil
import signal
import sys
import time

import pytest
import torch

from gpuplan.launcher.torchrun import ExternalLaunch
from gpuplan.planner.hardware.detect import snapshot
from tests.support.commands import (
    ROOT,
    SHARED,
    SMOL,
    TableJob,
    as_in_csv,
    gpuplan,
    needs_shared,
    read_csv,
    until,
    with_fault,
)
from tests.support.models import Plain, sentences
from tests.support.nvml import card

TEXTS = sentences(40)
SLOW = with_fault("slow", seconds=0.02)


@pytest.fixture
def job(tiny, tmp_path):
    return TableJob(tmp_path, tiny("llama"), TEXTS)


@pytest.fixture(scope="module")
def expected(tiny):
    plain = Plain(tiny("llama"))
    return [as_in_csv(plain.chat(text, 12)) for text in TEXTS]


@needs_shared
@pytest.mark.real_start
def test_real_dialogues_get_plain_generates_answers_on_two_replicas(fault, tmp_path, tmp_path_factory):
    fault("together", workers=2, folder=tmp_path_factory.mktemp("loaded"))
    data = SHARED / "data/mts-dialog/validation.csv"
    flags = [
        "--limit",
        4,
        "--dtype",
        "float32",
        "--devices",
        "cpu",
        "--replicas",
        2,
        "--batch",
        2,
        "--report",
        "r.json",
    ]
    done = gpuplan("run", ROOT / "examples/summarise.yaml", data, *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "validation.out.csv\n")
    plain, inputs, rows = Plain(SMOL), read_csv(data)[:4], read_csv(tmp_path / "validation.out.csv")
    answers = [plain.chat(f"{row['dialogue']}\nSummarise this conversation in one sentence.\n", 40) for row in inputs]
    assert {row.pop("cut") for row in rows} == {""}
    assert rows == [
        row | {"result": as_in_csv(answer), "error": ""} for row, answer in zip(inputs, answers, strict=True)
    ]
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["plan"]["path"], report["plan"]["layout"]["replicas"], report["recoveries"]) == ("tuned", 2, [])
    assert min(report[key] for key in ("prompt_tokens", "new_tokens", "load_seconds", "generate_seconds")) > 0
    for device, planned in zip(report["devices"], report["plan"]["devices"], strict=True):
        assert device["measured_peak_bytes"] == pytest.approx(device["predicted_peak_bytes"], rel=0.1)
        assert device["measured_peak_bytes"] <= planned["peak_bytes"] + planned["margin_bytes"]
    assert "\x1b" not in done.stderr
    assert "\r" not in done.stderr


def test_empty_and_overlong_rows_keep_their_place_and_say_why(job, expected):
    job.fill([TEXTS[0], " ", "x" * 600, TEXTS[1]])
    job.edit(keep="ID", output="id", include=["prompt", "tokens", "finish_reason"])
    said = job.run(status=4)
    assert list(job.rows[0]) == ["id", "id_new", "prompt", "tokens", "finish_reason", "cut", "error"]
    assert [row["id_new"] for row in job.rows] == [expected[0], "", "", expected[1]]
    assert job.rows[0]["prompt"] == f"<s><|user|>{TEXTS[0]}<|end|><|assistant|>"
    assert "empty" in job.rows[1]["error"]
    assert "604 tokens, and the model's context holds 512" in job.rows[2]["error"]
    assert (job.report["rows"], job.report["rows_failed"]) == (4, 1)
    assert "called `id_new`" in said


def test_either_end_token_and_a_stop_string_end_an_answer_unseen(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "m")
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [ord("a") - 25, ord("b") - 25], "do_sample": True})
    )
    job = TableJob(tmp_path, folder, TEXTS, max_new_tokens=200, stop="c", include="finish_reason")
    job.run()
    assert not set("abc") & set("".join(job.answers))
    assert sum(row["finish_reason"] == "stop" for row in job.rows) > 25


@pytest.mark.parametrize(
    ("keys", "flags", "words"),
    [
        ({"prompt": "{txet}"}, [], "Did you mean `text`"),
        ({"prompt": "no column"}, [], "names a column"),
        ({"keep": ["idd"]}, [], "Did you mean `id`"),
        ({"temperture": 1}, [], "Did you mean `temperature`"),
        ({}, ["--replica", "2"], "Did you mean `--replicas`"),
        ({}, ["--batch", "0"], "greater than or equal to 1"),
        ({}, ["--max-memory", "lots"], "not a size"),
        ({}, ["-o", "in.csv"], "would overwrite the input"),
        ({}, ["-o", "missing/out.csv"], "missing"),
        ({}, ["--report", "job.yaml"], "not a gpuplan report"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(tmp_path, keys, flags, words):
    job = TableJob(tmp_path, "./no/model/here", ["x"], **keys)
    assert words in job.run(*flags, status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "job.yaml"]


def test_a_file_that_gpuplan_did_not_write_is_not_overwritten_unasked(job):
    job.output.write_text("mine")
    assert "--overwrite" in job.run("--fresh", status=2)
    assert job.output.read_text() == "mine"
    job.run("--overwrite")
    job.output.write_text("my edits")
    assert "has been changed" in job.run(status=2)


def test_a_broken_driver_stops_the_run_and_offers_the_cpu(job, nvml):
    nvml.set(card(), init="!18")
    done = gpuplan("run", "job.yaml", "in.csv", cwd=job.folder)
    assert done.returncode == 1
    assert "--devices cpu" in done.stderr


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU-only torch")
def test_a_cpu_only_torch_beside_cards_can_plan_but_not_run(job, nvml):
    nvml.set(card())
    done = gpuplan("run", "job.yaml", "in.csv", cwd=job.folder)
    assert done.returncode == 1
    assert "CPU-only build" in done.stderr
    assert "--devices cpu" in done.stderr


def test_what_does_not_fit_exits_3(job):
    assert "MiB short" in job.run("--devices", "cpu:1x20MiB", status=3)


def test_a_missing_optional_package_is_named_before_anything_loads(job, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys\nsys.modules['bitsandbytes'] = None")
    assert "pip install bitsandbytes" in job.run(
        "--quantize", "nf4", status=1, env={"PYTHONPATH": str(tmp_path / "site")}
    )


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive)])
def test_a_signal_keeps_what_is_done_and_the_same_command_resumes(job, expected, number):
    process = job.start("--batch", 2, env=SLOW)
    until(job.journalled)
    process.send_signal(number)
    assert "same command to resume" in job.wait(process, 130)
    done = [at for at, row in enumerate(job.rows) if not row["error"]]
    assert 0 < len(done) < len(TEXTS) == len(job.rows)
    assert (
        min(len(TEXTS[at].encode()) for at in done) > sorted(len(text.encode()) for text in TEXTS)[5]
    )  # longest first
    until(lambda: not job.processes(), 10)
    job.run()
    assert (job.answers, job.report["rows_resumed"]) == (expected, len(done))


def test_killing_the_supervisor_leaves_no_worker_and_loses_no_row(job, expected):
    process = job.start("--batch", 2, "--pipeline", 2, env=SLOW)
    saved = until(job.journalled)
    job.workers()[0].suspend()
    job.supervisor().kill()
    assert "the same command resumes" in job.wait(process, 1)
    until(lambda: not job.processes(), 10)
    job.run()
    assert job.answers == expected
    assert job.report["rows_resumed"] >= saved


def test_a_detached_run_outlives_its_terminal_refuses_a_second_and_reports_its_recoveries(job, expected):
    process = job.start("--detach", "--batch", 2, env=SLOW, start_new_session=True)
    assert "in the background" in job.wait(process)
    supervisor = job.supervisor()
    assert os.getsid(supervisor.pid) == supervisor.pid
    assert f"another run (pid {supervisor.pid}" in job.run(status=1)
    until(job.journalled)
    job.workers()[0].kill()
    until(lambda: not job.processes())
    assert job.answers == expected
    assert job.recoveries == ["worker_died"]
    assert job.journal.parent.stat().st_mode & 0o077 == 0


def test_a_full_disk_gets_a_clear_message_and_loses_nothing(job, expected):
    process = job.start("--batch", 2, env=SLOW)
    saved = until(job.journalled)
    job.supervisor().rlimit(resource.RLIMIT_FSIZE, (0, 0))
    assert "cannot write the journal" in job.wait(process, 1)
    job.run()
    assert job.answers == expected
    assert job.report["rows_resumed"] >= saved


def test_under_torchrun_one_rank_does_the_job(job, expected):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    said = job.run(
        launcher=[
            *torchrun,
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            "127.0.0.1:0",
            "--local-addr",
            "127.0.0.1",
            "-m",
            "gpuplan",
        ]
    )
    assert "Rank 1 stops" in said
    assert said.count("Answered") == 1
    assert job.answers == expected


def test_a_rank_stops_only_if_rank_0_has_its_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert not ExternalLaunch("srun", 3, 0).is_extra(["job.yaml", "0.csv"])
    assert not ExternalLaunch("srun", 3, 1).is_extra(["job.yaml", "1.csv"])
    assert ExternalLaunch("srun", 3, 2).is_extra(["job.yaml", "0.csv"])


def test_a_run_that_is_suspended_or_loses_its_folder_carries_on(job, expected, tmp_path):
    (brake := tmp_path / "brake").touch()  # it goes with the folder
    process = job.start("--hang-seconds", 2, "--batch", 4, env=with_fault("slow", seconds=0.1, while_exists=brake))
    until(job.journalled)
    suspended = job.processes()
    for one in suspended:
        one.suspend()
    time.sleep(4)
    shutil.rmtree(job.folder)
    for one in suspended:
        one.resume()
    assert "made again" in job.wait(process)
    assert (job.answers, job.recoveries, job.journalled()) == (expected, [], len(TEXTS))


@pytest.mark.parametrize("devices", [pytest.param("cpu:2x640MiB", marks=pytest.mark.exhaustive), "cpu:1x640MiB"])
def test_a_model_too_large_for_a_device_is_sharded_or_else_quantized(tmp_path, devices):
    devices = devices if snapshot("cpu").devices[0].bfloat16 else devices.replace("640", "1100")
    job = TableJob(
        tmp_path, "HuggingFaceTB/SmolLM2-360M-Instruct", ["What is the capital of France?"] * 2, dtype="auto"
    )
    said = job.run("--devices", devices)
    plan = job.report["plan"]
    assert all("Paris" in answer for answer in job.answers)
    if devices.startswith("cpu:2"):
        assert (plan["quantization"], plan["layout"]["pipeline"] * plan["layout"]["tensor"]) == (None, 2)
    else:
        assert f"Quantized to {plan['quantization']}" in said
    assert job.recoveries == []
    assert all(
        d["measured_peak_bytes"] <= p["free_bytes"] for d, p in zip(job.report["devices"], plan["devices"], strict=True)
    )


@pytest.mark.parametrize("new_tokens", ["12", pytest.param("300", marks=pytest.mark.exhaustive)])
def test_the_four_bit_example_runs_on_bin_weights(new_tokens, tmp_path):
    plain = Plain(SMOL)
    plain.model.config.save_pretrained(tmp_path / "m")
    plain.tokenizer.save_pretrained(tmp_path / "m")
    torch.save(plain.model.half().state_dict(), tmp_path / "m/pytorch_model.bin")
    (tmp_path / "job.yaml").write_text(
        (ROOT / "examples/four-bit.yaml").read_text().replace(SMOL, "m").replace("300", new_tokens)
    )
    flags = ["--devices", "cpu:2", "--replicas", 2, "--report", "r.json"]
    assert gpuplan("run", "job.yaml", ROOT / "examples/formatted.csv", *flags, cwd=tmp_path).returncode == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["plan"]["quantization"], report["plan"]["layout"]["replicas"], report["recoveries"]) == (
        "nf4",
        2,
        [],
    )
    assert "Paris" in read_csv(tmp_path / "formatted.out.csv")[0]["result"]


def test_verbose_logs_each_processs_decisions_and_none_of_the_users_text(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), ["a secret diagnosis"])
    job.run("--verbose")
    lines = [line for line in job.log.splitlines() if " gpuplan." in line]
    assert any("pool.placement" in line and "planned 1 replica" in line for line in lines)
    assert len({re.search(r"\[(\d+)\]", line)[1] for line in lines}) == 2  # the supervisor and its worker
    assert "secret" not in job.log
