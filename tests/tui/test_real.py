"""The real commands in pseudo-terminals."""

import re
import signal
import subprocess

import pytest

from gpuplan.launcher.monitor.registry import list_runs
from tests.support.commands import GPUPLAN, TableJob, until, with_fault
from tests.support.nvml import card
from tests.support.terminal import ALTERNATE_SCREEN, USUAL_SCREEN, Terminal

COLOUR = re.compile(rb"\x1b\[(?:[0-9]+;)*(?:[349][0-8]|10[0-7])[;m]")


@pytest.fixture
def job(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), [f"question {n} \x1b[2J" for n in range(2000)], max_new_tokens=4)
    yield job
    for process in job.processes():
        process.kill()


def start(job, *flags, data="in.csv", **options):
    command = [*GPUPLAN, "run", "job.yaml", data, "-o", "out.csv", "--devices", "cpu", "--batch", 2, *flags]
    return Terminal(command, env={"RUN_MARK": job.mark} | with_fault("slow", seconds=0.05), cwd=job.folder, **options)


def sees(terminal, words):
    until(lambda: words in terminal.text or terminal.process.poll() is not None)
    assert words in terminal.text, terminal.text


def test_a_run_is_paused_detached_watched_and_stopped_from_terminals(job):
    with (job.folder / "in.csv").open() as table, start(job, data="-", stdin=table) as owner:
        sees(owner, ">row")
        owner.type("p")
        sees(owner, "PAUSED")
        sees(owner, "idle")
        owner.type("\r")
        sees(owner, " ?[2J<|end|><|assistant|>")
        owner.type("q")
        sees(owner, "Latest answers")
        owner.type("d")
        assert owner.wait() == 0
        assert "Plan    1 replica" in owner.scrollback
        assert f"gpuplan watch {job.supervisor().pid}" in owner.scrollback
    paused_at = job.journalled()

    with Terminal([*GPUPLAN, "watch"]) as crashed:
        sees(crashed, "p continue")
    with Terminal([*GPUPLAN, "watch", "out.csv"], (200, 60), cwd=job.folder) as watcher:
        sees(watcher, "p continue")
        assert "1 replica, float32" in watcher.text
        assert job.journalled() == paused_at
        watcher.type("p")
        until(lambda: job.journalled() > paused_at)
        watcher.type("s")
        sees(watcher, "Stop this run?")
        watcher.type("s")
        sees(watcher, "STOPPED")
        watcher.type("q")
        assert watcher.wait() == 130
        assert "Run the same command to resume" in watcher.scrollback
    until(lambda: not job.processes())
    assert sum(not row["error"] for row in job.rows) > paused_at
    assert [run.phase for run in list_runs()] == ["stopped"]


def test_the_dashboard_closes_with_its_run_and_leaves_the_summary(job):
    job.fill(["one", "x" * 600, "three"])
    with start(job) as terminal:
        assert terminal.wait() == 4
    assert terminal.output.count(ALTERNATE_SCREEN) == terminal.output.count(USUAL_SCREEN) == 1
    assert "Answered 2 of 3 rows" in terminal.scrollback
    assert terminal.scrollback.endswith("out.csv\r\n")


def test_bad_input_is_only_an_error_line(job):
    with start(job, data="missing.csv") as terminal:
        assert terminal.wait() == 2
    assert terminal.output.startswith(b"error: ")
    assert b"\x1b" not in terminal.output


@pytest.mark.parametrize(("arguments", "env"), [([], {}), (["inspect", "--watch"], {"NO_COLOR": "1"})])
def test_the_cards_are_live_and_no_color_is_honoured(nvml, arguments, env):
    nvml.set(card(), card())
    with Terminal([*GPUPLAN, *arguments], env=env) as terminal:
        sees(terminal, "47.5 GiB free")
        nvml.set(card(), card(processes=[(4_190_000, 22.22)]))
        sees(terminal, "25.3 GiB free")
        terminal.process.terminate() if env else terminal.type("q")
        assert terminal.wait() == 0
    assert USUAL_SCREEN in terminal.output
    assert bool(COLOUR.search(terminal.output)) != bool(env)


@pytest.mark.parametrize(("flags", "env"), [(["--no-tui"], {}), ([], {"TERM": "dumb"})])
def test_a_terminal_can_have_plain_text(nvml, flags, env):
    nvml.set(card())
    with Terminal([*GPUPLAN, "inspect", "--watch", *flags], env=env) as terminal:
        sees(terminal, "Driver")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.wait() == 130
    assert b"\x1b" not in terminal.output


def test_neither_a_pipe_nor_the_supervisor_imports_textual():
    script = (
        "import sys, gpuplan.launcher.supervisor; from gpuplan.cli import main;"
        "main([]); main(['watch']); assert 'textual' not in sys.modules"
    )
    done = subprocess.run([GPUPLAN[0], "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("usage: gpuplan")
