"""Asks by a second user, of real runs and servers on CPU devices."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuplan.cli import main
from gpuplan.launcher.sharing.board import Board
from tests.support.asking import AS_OTHER, HAS_SECOND_USER, MIB, OTHER, Asking, holding_on, ledgers
from tests.support.commands import GPUPLAN, TableJob, gpuplan, until, with_fault
from tests.support.models import sentences
from tests.support.nvml import card, uuid
from tests.support.servers import Server

TEXTS = sentences(150)
KEYS = {"temperature": 1.0, "seed": 5}
ONE, TWO, SIZE = "cpu:1x400MiB", "cpu:2x400MiB", 400 * MIB


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", head_dim=256)  # so that its cache is worth asking for


@pytest.fixture(scope="module")
def undisturbed(model, tmp_path_factory):
    job = TableJob(tmp_path_factory.mktemp("calm"), model, TEXTS, **KEYS)
    job.run()
    return job.output.read_bytes()


class SlowRun:
    """A run that crawls until it is told to finish."""

    def __init__(self, folder, model, devices, *flags, env=None):
        self.job, self.devices, self.brake = TableJob(folder, model, TEXTS, **KEYS), devices, folder / "brake"
        self.brake.touch()
        slow = with_fault("slow", seconds=0.3, while_exists=self.brake)
        self.process = self.job.start("--devices", devices, "--batch", 24, "--verbose", *flags, env=slow | (env or {}))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()

    def holdings(self):
        return list(map(holding_on, ledgers(self.devices)))

    def working(self, num_devices=1):
        """Wait until the replica is ready, and return the holdings."""
        self.says(": ready")
        until(lambda: sum(bool(one and one.used_bytes > MIB) for one in self.holdings()) == num_devices)
        return self.holdings()

    def says(self, words, times=1):
        until(lambda: self.job.log.count(words) >= times or self.process.poll() is not None)
        assert self.job.log.count(words) >= times, self.job.log

    def finish(self):
        self.brake.unlink()
        self.job.wait(self.process)
        return self.job.output.read_bytes()


def half_of_the_cache(holding):
    return SIZE - (holding.full_bytes + holding.floor_bytes) // 2


def test_two_askers_share_the_cache_and_the_run_grows_back_after_one_ends_and_one_is_killed(
    model, undisturbed, tmp_path
):
    with SlowRun(tmp_path, model, ONE) as run:
        (before,) = run.working()
        (worker,) = run.job.workers()
        each = half_of_the_cache(before) // 2
        with Asking(each, ONE) as first, Asking(each, ONE) as second:
            assert (first.granted(), second.granted()) == ("on", "on")
            (during,) = run.holdings()
            assert before.floor_bytes <= during.budget_bytes <= SIZE - 2 * each < before.budget_bytes
            assert f"{f'user {OTHER}' * HAS_SECOND_USER} (pid {first.process.pid}) asked for" in run.job.log

            said = Asking(SIZE - 2 * each - before.floor_bytes + 2 * MIB, ONE).end(status=3)
            assert f"(pid {run.job.supervisor().pid}) keeps" in said
            assert said.count("kept for") == 2
            first.end()
            second.process.kill()
            run.says("-> 24")
        assert run.job.workers() == [worker]
        assert run.finish() == undisturbed
    assert set(run.job.recoveries) == {"gave_way", "regrown"}


def test_a_replica_is_given_up_and_comes_back_but_the_last_is_kept(model, undisturbed, tmp_path):
    with SlowRun(tmp_path, model, TWO, "--replicas", 2) as run:
        run.says(": ready", times=2)
        with Asking(SIZE, TWO) as asking:
            asking.granted()
            assert len(run.job.workers()) == 1
            assert "no run can make room" in Asking(SIZE, TWO).end(status=3)
        run.says(": ready", times=3)
        assert run.finish() == undisturbed
    assert run.job.recoveries == ["gave_way", "grown"]


def test_a_pipeline_shrinks_on_every_stage(model, undisturbed, tmp_path):
    with SlowRun(tmp_path, model, TWO, "--pipeline", 2) as run:
        before = run.working(2)
        with Asking(min(map(half_of_the_cache, before)), TWO) as asking:
            asking.granted()
            assert all(now.budget_bytes < was.budget_bytes for now, was in zip(run.holdings(), before, strict=True))
        run.says("-> 24")
        assert run.finish() == undisturbed
    assert set(run.job.recoveries) == {"gave_way", "regrown"}


def test_the_last_replica_moves_to_an_idle_device_and_works_until_its_successor_has_loaded(
    model, undisturbed, tmp_path
):
    with SlowRun(tmp_path, model, TWO, "--replicas", 1) as run:
        run.working()
        with Asking(SIZE, ONE) as asking:
            asking.granted()
            assert [bool(holding) for holding in run.holdings()] == [False, True]
        log = run.job.log
        assert log.index("moving") < log.index("CPU 1: ready") < log.index("giving up this replica")
        assert run.finish() == undisturbed


def test_with_give_way_it_gives_up_its_last_replica_and_waits(model, undisturbed, tmp_path):
    with SlowRun(tmp_path, model, ONE, "--give-way") as run:
        run.working()
        with Asking(SIZE, ONE) as asking:
            asking.granted()
            assert not run.job.workers()
            run.says("Waiting until")
        assert run.finish() == undisturbed


def test_a_run_on_what_a_scheduler_granted_gives_nothing(model, undisturbed, tmp_path):
    with SlowRun(tmp_path, model, ONE, "--give-way", env={"PBS_JOBID": "7.head"}) as run:
        (holding,) = run.working()
        assert "keeps" in Asking(SIZE - holding.budget_bytes + MIB, ONE).end(status=3)
        assert run.finish() == undisturbed
    assert run.job.recoveries == []


GARBAGE = """
import fcntl, json, os, sys
os.chdir(sys.argv[1])
huge = {"used_bytes": 0, "budget_bytes": 2**49, "full_bytes": 2**49, "floor_bytes": 2**49, "can_leave": False}
contents = [b"", b"\\xff\\x00" * 99999, b"[" * 50000, b"null", b'{"since": NaN}', b'{"host": -1}', b'{"version": 2}']
contents += [json.dumps(entry).encode() for entry in (
    {"since": 0, "device": "CPU-0", "size_bytes": 10**30},
    {"since": 0, "device": "CPU-0", "size_bytes": 400 * 2**20},
    {"since": 0, "device": "CPU-1", "size_bytes": 400 * 2**20},
    {"since": 0, "holdings": {"CPU-0": huge, "CPU-1": huge}},
    {"since": 0, "devices": ["CPU-0", "CPU-1"], "needs_bytes": [1]},
    {"host": 2**49},
)]
held = []
for suffix in (".ask", ".offer", ".wait", ".claim"):
    os.mkfifo(f"pipe{suffix}")
    os.mkdir(f"folder{suffix}")
    os.symlink("/dev/zero", f"link{suffix}")
    for number, content in enumerate(contents):
        held.append(file := open(f"\\x1b[2J{number}", "wb", buffering=0))
        fcntl.flock(file, fcntl.LOCK_EX)
        os.fchmod(file.fileno(), 0o644)
        file.write(content)
        os.rename(file.name, file.name + suffix)
fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
print("written", flush=True)
sys.stdin.read()
"""


def test_garbage_and_false_entries_only_slow_a_run_to_its_last_replica(model, undisturbed, tmp_path):
    with SlowRun(tmp_path, model, TWO, "--replicas", 2, "--batch", 4, "--limit", 40) as run:
        run.says(": ready", times=2)
        command = [*AS_OTHER, sys.executable, "-c", GARBAGE, Board().folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as vandal:
            assert vandal.stdout.readline() == "written\n"
            run.says("-> 1")
            assert len(until(lambda: len(workers := run.job.workers()) == 1 and workers)) == 1
            own = [path.read_text() for path in Board().folder.glob(f"{run.job.supervisor().pid}-*")]
            assert own
            assert not any(word in text for text in own for word in ("fever", "csv", str(tmp_path)))
            assert undisturbed.startswith(run.finish())
    assert (len(run.job.rows), run.job.report["rows_failed"]) == (40, 0)
    assert "\x1b" not in run.job.log


def test_a_servers_open_streams_go_on_whole_while_it_shrinks_and_gives_up_a_replica(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_CLAIMS_DIR", str(tmp_path / "claims"))
    brake = tmp_path / "brake"
    flags = ["--devices", TWO, "--replicas", 2, "--batch", 8, "--verbose"]

    def streamed(prompt):
        stream = server.openai.completions.create(model="", prompt=prompt, max_tokens=40, temperature=0, stream=True)
        return "".join(chunk.choices[0].text for chunk in stream)

    with Server(tmp_path, model, *flags, env=with_fault("slow", seconds=0.2, while_exists=brake)) as server:
        until(lambda: all((one := holding_on(ledger)) and one.used_bytes > MIB for ledger in ledgers(TWO)))
        server.ready()
        with ThreadPoolExecutor(16) as clients:
            expected = list(clients.map(streamed, TEXTS[:16]))
            brake.touch()
            answers = clients.map(streamed, TEXTS[:16])
            until(lambda: server.metric("open_prompts") == 16)
            with Asking(half_of_the_cache(holding_on(ledgers(TWO)[0])), ONE) as small:
                small.granted()
                assert server.metric("open_prompts")
                with Asking(SIZE, TWO) as large:
                    until(lambda: "giving up this replica" in server.log.read_text())
                    brake.unlink()
                    large.granted()
                    assert list(answers) == expected
                    assert streamed("x" * 400)  # nearly the whole context
                    assert len(server.processes("spawn_main")) == 1


def test_the_commands_status_and_a_signal_are_passed_on_and_its_flags_are_its_own():
    asking = Asking("1MiB", ONE, ["sh", "-c", 'echo "$@"; exit 7', "sh", "--devices", "--directive", "x", "--"])
    assert asking.granted() == "--devices --directive x --"
    asking.end(status=7)
    with Asking("1MiB", ONE, ["sh", "-c", "echo up; exec sleep 60"]) as asking:
        asking.granted()
        asking.process.terminate()
        asking.end(status=128 + signal.SIGTERM)
    assert not os.listdir(Board().folder)


def test_with_no_command_it_prints_the_card_and_returns_while_that_is_kept(nvml):
    nvml.set(card(processes=[(4001, 20)]), card(), card(24, name="NVIDIA GeForce RTX 3090"))
    command = [shutil.which("env"), *GPUPLAN, "ask", "30GiB"]  # not forked from the tests' server, as it forks itself
    assert subprocess.check_output(command, text=True) == f"{uuid(1)}\n"  # CUDA would number unlike cards otherwise
    shown = json.loads(gpuplan("inspect", "--json").stdout)
    (ask,) = shown["asks"]
    try:
        assert (ask["uuid"], ask["size_bytes"]) == (uuid(1), 30 * 2**30)
        assert [round(device["askable_bytes"] / 2**30, 1) for device in shown["devices"]] == [27.5, 17.5, 23.5]
        assert "Asked: 30.0 GiB on GPU 1" in gpuplan("inspect").stdout
        refused = gpuplan("ask", "30GiB")
        assert (refused.returncode, refused.stdout) == (3, "")
        assert "GPU 0: 20.00 GiB held by pid 4001" in refused.stderr
    finally:
        os.kill(ask["pid"], signal.SIGKILL)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["20"], "write the unit too"),
        (["lots"], "not a size"),
        (["1GiB", "python"], "Put `--` before"),
        (["1GiB", "--", "no-such-program"], "Nothing was asked for"),
        (["1GiB", "--devices", "9"], "names no GPU"),
    ],
)
def test_a_wrong_ask_is_refused_with_its_cause(arguments, words, capsys):
    assert main(["ask", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_an_ask_that_cannot_be_posted_says_so(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUPLAN_CLAIMS_DIR", str(tmp_path / "file"))
    assert main(["ask", "1MiB", "--devices", "cpu", "--", "true"]) == 1
    assert "cannot be posted" in capsys.readouterr().err
