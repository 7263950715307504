"""Rows that are tokenized and decoded in processes of their own, against the supervisor alone."""

import os
import shutil
import signal
import time

import numpy as np
import psutil
import pytest

from gpuplan.job.prompt.audio import as_wav
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.offline.feeding import front_ends
from gpuplan.launcher.offline.feeding.front_ends import FrontEnds
from gpuplan.launcher.offline.steps.feeder import Feeder
from tests.support.inline import InlinePool, run_inline
from tests.support.pictures import picture, save_tiny_vlm

TEXTS = [f"row {n} " + "fever " * (n % 7) for n in range(40)]
LONG_TEXTS = [f"{n} " + "fever and a cough. " * (n % 4 * 30) for n in range(10)]
ROOM = 6


def pids_of(ends):
    return [handle._process.pid for handle in ends._others]


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(InlinePool, "room", lambda _: ROOM)


class Processes:
    """Once started, each step has two from its first row on."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.pids, self.request_ids = [], []
        self.after_requests = lambda: None

    def start(self):
        requests = FrontEnds.requests

        def with_processes(ends, room):
            if not self.pids:
                ends.start_processes(2)
                self.pids = pids_of(ends)
                while not all(handle.is_ready for handle in ends._others):
                    ends._receive(0.05)
            tagged = requests(ends, room)
            self.request_ids += [request.id for request, _ in tagged]
            self.after_requests()
            return tagged

        self.monkeypatch.setattr(FrontEnds, "requests", with_processes)

    @property
    def num_used(self):
        """How many of them have made requests."""
        return len({id >> 40 for id in self.request_ids} - {0})


@pytest.fixture
def processes(monkeypatch):
    started = Processes(monkeypatch)
    yield started
    assert not any(map(psutil.pid_exists, started.pids))


def job_of(model, **keys):
    return {"model": model, "prompt": "{text}", "max_new_tokens": 4} | keys


@pytest.mark.parametrize(
    ("keys", "texts"),
    [
        pytest.param({"temperature": 1.0, "seed": 3, "n": 2}, [*TEXTS, "x" * 600], id="samples and a bad row"),
        pytest.param({"kind": "embed", "too_long": "chunk", "max_new_tokens": None}, LONG_TEXTS, id="chunks"),
        pytest.param({"schema": {"enum": ["a", "b"]}}, TEXTS, id="without torch", marks=pytest.mark.real_start),
    ],
)
def test_processes_give_the_supervisors_own_table(keys, texts, tiny, processes):
    job, rows = job_of(tiny("llama"), **keys), [{"text": text} for text in texts]
    alone = run_inline(job, rows)
    processes.start()
    shared = run_inline(job, rows)
    assert processes.num_used == 2
    for row, expected in zip(shared.rows, alone.rows, strict=True):
        assert list(row.pop("embedding", ())) == pytest.approx(list(expected.pop("embedding", ())), abs=1e-4)
        assert row == expected
    assert shared.report["prompt_tokens"] == alone.report["prompt_tokens"]


@pytest.mark.exhaustive
def test_processes_decode_recordings_of_several_windows(processes):
    pytest.importorskip("av")
    tones = (np.sin(np.arange(seconds * 1000) * 0.5) * 1e-5 for seconds in (65, 3, 31, 4))
    rows = [{"sound": as_wav({"array": tone, "sampling_rate": 1000})} for tone in tones] + [{"sound": b"no"}]
    processes.start()
    ran = run_inline({"model": "openai/whisper-tiny", "audio": "sound", "language": "en"}, rows)
    assert ([bool(error) for error in ran["error"]], processes.num_used) == ([False] * 4 + [True], 2)


def test_processes_read_images(tmp_path, processes):
    job = job_of(save_tiny_vlm(tmp_path, "llava"), images="image")
    rows = [{"text": "What?", "image": picture((20 * n, 0, 0))} for n in range(12)] + [{"text": "?", "image": b"no"}]
    alone = run_inline(job, rows)
    processes.start()
    assert (run_inline(job, rows).rows, processes.num_used) == (alone.rows, 2)


def test_processes_have_the_tokenizer_that_the_run_began_with(tiny, processes, monkeypatch, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    job, rows = job_of(model), [{"text": text} for text in TEXTS]
    alone = run_inline(job, rows)
    start = FrontEnds.start_processes

    def after_a_change(ends, number):
        (model / "chat_template.jinja").write_text("Another: {{ messages[0].content }}")
        start(ends, number)

    monkeypatch.setattr(FrontEnds, "start_processes", after_a_change)
    processes.start()
    assert (run_inline(job, rows).rows, processes.num_used) == (alone.rows, 2)


def test_the_rows_of_a_process_that_is_killed_are_done_by_the_others(tiny, processes):
    job, rows = job_of(tiny("llama")), [{"text": text} for text in TEXTS]
    alone = run_inline(job, rows)

    def kill_one():
        if processes.num_used == 2:
            os.kill(processes.pids[0], signal.SIGKILL)
            processes.after_requests = lambda: None

    processes.after_requests = kill_one
    processes.start()
    assert run_inline(job, rows).rows == alone.rows
    assert len(processes.request_ids) > len(rows)


def test_a_stop_journals_the_results_that_a_process_was_still_decoding(tiny, processes, monkeypatch, tmp_path):
    results = []
    handle_result = Feeder.handle_result

    def stop_at_once(feeder, result, tag):
        results.append(result)
        feeder.context.control.stop_requested = True
        handle_result(feeder, result, tag)

    monkeypatch.setattr(Feeder, "handle_result", stop_at_once)
    processes.start()
    report = run_inline(job_of(tiny("llama")), [{"text": text} for text in TEXTS], tmp_path).report
    assert 0 < len(results) == len(TEXTS) - report["rows_not_reached"] < len(TEXTS)


@pytest.mark.parametrize(
    ("row_seconds", "num_cores", "started"),
    [(0.0, 8, []), (0.02, 1, []), (0.02, 8, [1])],
    ids=["quick", "one core", "slow"],
)
def test_a_process_is_started_only_where_it_pays_and_has_a_core(row_seconds, num_cores, started, tiny, monkeypatch):
    prompts, numbers = GenerateProcessor.prompts, []

    def slow_prompts(processor, rows):
        time.sleep(row_seconds * len(rows) * (len(rows) > 1))  # a plan measures single rows
        return prompts(processor, rows)

    monkeypatch.setattr(GenerateProcessor, "prompts", slow_prompts)
    monkeypatch.setattr(front_ends, "usable_cores", lambda: range(num_cores))
    monkeypatch.setattr(front_ends, "MIN_SAVED_SECONDS", 0.3)
    monkeypatch.setattr(front_ends, "REVIEW_SECONDS", 0.0)
    monkeypatch.setattr(front_ends, "BUSY_SHARE", 0.01)
    monkeypatch.setattr(FrontEnds, "start_processes", lambda _, number: numbers.append(number))
    run_inline(job_of(tiny("llama"), max_new_tokens=1), [{"text": text} for text in TEXTS])
    assert numbers[:1] == started
