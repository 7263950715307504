"""A real publisher, registry and socket, with scripted events in place of a model."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

import pytest

from gpuplan.cli import main
from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc import events
from gpuplan.launcher.monitor import publisher, registry, run_state, subscriber
from gpuplan.launcher.monitor.gpu_monitor import LiveMachine, foreign_runs
from gpuplan.launcher.monitor.publisher import Publisher
from gpuplan.launcher.monitor.shape_subprocess import shape_of
from gpuplan.launcher.monitor.subscriber import FoundRun
from gpuplan.launcher.supervisor import Supervisor
from gpuplan.planner.hardware.types import Process
from gpuplan.units import GIB
from tests.support import scenes
from tests.support.commands import until
from tests.support.nvml import card


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(publisher, "SEND_SECONDS", 0.01)
    monkeypatch.setattr(publisher, "RECORD_SECONDS", 0.02)
    monkeypatch.setattr(subscriber, "RETRY_SECONDS", 0.02)


@pytest.fixture
def new_run(tmp_path):
    def make(name="a", like=scenes.started, **changes):
        folder, now = tmp_path / f"{name}.csv.gpuplan", time.time()
        folder.mkdir(exist_ok=True)
        here = {"id": name, "pid": os.getpid(), "host": socket.gethostname(), "started_at": now, "updated_at": now}
        return replace(like(), **here | {"folder": str(folder), "output": str(tmp_path / f"{name}.csv")} | changes)

    return make


@pytest.fixture
def on_air(new_run):
    with contextlib.ExitStack() as stack:

        def start(**changes):
            heard = []
            run = Publisher(new_run(**changes), heard.append, heard.append)
            run.start()
            stack.callback(run.close)
            until(lambda: heard or registry.list_runs())
            return run, heard

        yield start


def progress(*latest):
    return events.Progress(1, 5000, 0, 10.0, 5.0, scenes.statuses(scenes.plan()), latest)


def connect():
    viewer = socket.socket(socket.AF_UNIX)
    with registry.socket_address("a") as address:
        viewer.connect(address)
    return viewer


def test_a_late_viewer_gets_the_past_then_the_present_and_can_steer(on_air, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("deep" * 40)))
    run, heard = on_air(like=scenes.recovering)
    feed = FoundRun(*registry.list_runs())
    until(lambda: feed.connected)
    assert feed.state == run.state
    feed.send("pause")
    assert until(lambda: heard) == ["pause"]
    run.publish(progress(events.Answered(9, "odd \udc80 \x00", "new", None)))
    until(lambda: feed.state.answers[-1].answer == "new")
    run.publish(events.Finished(scenes.report()))
    run.close()
    until(lambda: feed.state.ended)
    assert replace(feed.state, updated_at=0) == replace(run.state, updated_at=0)


def test_frozen_and_babbling_viewers_hold_up_neither_the_run_nor_another_viewer(on_air):
    run, _ = on_air()
    large = "x" * 3 * run_state.MAX_CHARACTERS
    with connect() as _frozen, connect() as babbler:
        babbler.sendall(b"\xff" * 1000)
        babbler.close()
        feed = FoundRun(*registry.list_runs())
        for row in range(1000):
            run.publish(progress(events.Answered(row, large if row % 10 == 0 else "", "yes", None)))
            run.publish(events.Notice(str(row)))
        until(lambda: feed.state.happenings == run.state.happenings)
        assert feed.state.answers == run.state.answers
        kept = run.state
        assert (len(kept.answers), len(kept.happenings), len(kept.rates)) == (60, 200, run_state.MAX_RATES)
        assert "200,000 characters are not shown" in kept.answers[-10].prompt
        run.publish(events.Failed("no.", 1))
        run.close()
    assert [run.phase for run in registry.list_runs()] == ["failed"]


def test_viewers_that_have_left_give_up_their_places(on_air, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_VIEWERS", 1)
    on_air()

    def is_served():
        with connect() as viewer:
            return viewer.recv(1)

    with connect() as first:
        assert first.recv(1)
        assert not is_served()
    assert until(is_served)


def test_another_user_is_neither_told_nor_heard(on_air, monkeypatch):
    _, heard = on_air(like=scenes.running)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with connect() as stranger, contextlib.suppress(ConnectionError):
        stranger.sendall(b"stop\n")
        assert stranger.recv(1) == b""
    assert heard == []


def test_files_are_private_and_prompts_go_with_the_runs_own_folder(on_air):
    registry.registry_folder().mkdir(mode=0o755, parents=True)
    run, _ = on_air(like=scenes.finished)
    run.close()
    folder = registry.registry_folder()
    assert [path.name for path in folder.iterdir()] == ["a.json"]
    assert not any(p.stat().st_mode & 0o077 for p in (folder, folder / "a.json", Path(run.state.folder, "watch.json")))
    assert "Doctor" not in (folder / "a.json").read_text()
    assert FoundRun(*registry.list_runs()).state.answers == run.state.answers
    shutil.rmtree(run.state.folder)
    left = FoundRun(*registry.list_runs()).state
    assert (left.phase, left.answers) == ("done", ())


def test_a_registry_that_is_a_link_is_refused_and_the_run_only_says_so(new_run, tmp_path, capsys):
    registry.registry_folder().symlink_to(tmp_path)
    told = []
    run = Publisher(new_run(), print, told.append)
    run.start()
    run.publish(progress())
    run.close()
    assert "cannot attach to this run" in until(lambda: told)[0].text
    assert not list(tmp_path.glob("a.[js]*"))
    assert main(["watch"]) == 1
    assert "it is a link" in capsys.readouterr().err


def test_only_so_many_ended_runs_are_kept_and_bad_records_are_passed_over(new_run):
    registry.save_record(new_run("live", started_at=0))
    for n in range(registry.MAX_ENDED_RUNS + 3):
        registry.save_record(new_run(f"r{n}", report=scenes.report(), started_at=n + 1))
    registry.prune()
    good = json.loads((registry.registry_folder() / "live.json").read_text())
    bad = [{"version": 2}, {"run": None}, {"run": good["run"] | {"pid": "x"}}, {"run": good["run"] | {"report": {}}}]
    for n, text in enumerate(["", "[]", *(json.dumps(good | changes) for changes in bad)]):
        (registry.registry_folder() / f"bad{n}.json").write_text(text.replace('"live"', f'"bad{n}"'))
    assert [run.id for run in registry.list_runs()] == ["live", *(f"r{n}" for n in range(22, 2, -1))]


def test_a_run_is_lost_when_its_process_is_gone_or_its_host_falls_silent(new_run):
    with subprocess.Popen(["true"]) as gone:
        pass
    registry.save_record(new_run("killed", pid=gone.pid))
    registry.save_record(new_run("reused", updated_at=1000.0))
    registry.save_record(new_run("silent", host="node7", updated_at=time.time() - 1000))
    registry.save_record(new_run("far", host="node7", pid=gone.pid))
    assert {run.id for run in registry.list_runs() if run.lost} == {"killed", "reused", "silent"}
    feed = FoundRun(far := registry.list_runs()[0])
    registry.save_record(far.after(events.Finished(scenes.report()), time.time()))
    assert until(lambda: feed.state.report) == scenes.report()


def test_watch_without_a_terminal_lists_or_follows_in_plain_text(on_air, new_run, capsys, monkeypatch):
    assert main(["watch"]) == 0
    assert "You have no runs" in capsys.readouterr().err
    run, _ = on_air(like=scenes.recovering)
    registry.save_record(new_run("b", like=scenes.running, model="\x1b[2J"))
    assert main(["watch"]) == 0
    listed = capsys.readouterr()
    assert [line.split()[:2] for line in listed.out.splitlines()[1:]] == [["b", "running"], ["a", "running"]]
    assert main(["watch", "c.csv"]) == 2
    assert "no run called `c.csv`" in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "flush", lambda: run.publish(events.Finished(scenes.report(rows_failed=1))))
    assert main(["watch", "a.csv"]) == 4
    followed = capsys.readouterr()
    assert followed.out == f"{run.state.output}\n"
    assert all(words in followed.err for words in ("pipeline 5", "batch 32 -> 12", "Answered 4,999 of 5,000"))
    assert followed.err.count("batch 32 -> 12") == 1
    assert "\x1b" not in listed.out + followed.err


@pytest.mark.parametrize("leaves", [False, True])
def test_progress_does_not_pile_up_for_a_client_that_is_suspended_or_gone(leaves):
    ours, theirs = Pipe()
    ours.send(None)
    supervisor = Supervisor(theirs)
    supervisor._detached = True
    if leaves:
        ours.close()
    event = progress(events.Answered(1, "x" * 100_000, "", None))
    until(lambda: supervisor.emit(event) or not supervisor._client_takes(event))
    waiting = supervisor._client._outbox.qsize()
    for _ in range(100):
        supervisor.emit(event)
    assert supervisor._client._outbox.qsize() <= waiting + 1
    ours.close()


def test_the_machine_is_sampled_with_its_history_and_its_runs(nvml, new_run):
    machine = LiveMachine()
    registry.save_record(new_run())
    for load in (10, 80):
        nvml.set(card(processes=[(os.getpid(), 3)], load=load))
        machine.sample()
    (readings,) = machine.view.history.values()
    assert [reading.load_percent for reading in readings] == [10, 80]
    assert [run.id for run in machine.view.runs] == ["a"]


def test_another_users_run_is_known_by_its_workers_parent():
    script = "exec 3<&0; cat <&3 & echo $!; wait"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script, "gpuplan.launcher.supervisor"], **options) as parent:
        worker = Process(int(parent.stdout.readline()), "bob", used_bytes=GIB)
        hardware = scenes.hardware()
        devices = (scenes.holding(hardware.devices[0], worker), *hardware.devices[1:])
        (run,) = foreign_runs(replace(hardware, devices=devices))
    assert (run.pid, run.user, [device.index for device in run.devices]) == (parent.pid, "bob", [3])


def test_a_shape_is_read_by_another_process(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    shape = shape_of(str(tmp_path))
    assert (len(shape.layers), shape.kv_bytes_per_token("float16")) == (3, 3 * 2 * 64 * 2)
    with pytest.raises(GpuplanError, match="is not a folder"):
        shape_of(str(tmp_path / "missing"))
