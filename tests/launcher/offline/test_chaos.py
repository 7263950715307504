"""Faults at random moments of a job with two steps. CHAOS_RUNS=300 runs the long version, from CHAOS_FIRST."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.support.asking import Asking, holding_on, ledgers
from tests.support.commands import GPUPLAN, TableJob, until, with_fault
from tests.support.models import sentences

TEXTS = sentences(40) + ["same"] * 4
KEYS = {
    "tasks": {
        "drawn": {"prompt": "{text}", "temperature": 1.0, "seed": 11},
        "greedy": {"prompt": "{text}!", "max_new_tokens": 2},  # whose repeats borrow an answer
    },
    "prompt": None,
    "metrics": [{"reference": "text", "prediction": ["drawn_result"], "use": ["rouge"]}],
}
ANSWERS = 2 * len(TEXTS) - 3
SEEDS = range(int(os.environ.get("CHAOS_FIRST", 0)), int(os.environ.get("CHAOS_RUNS", 3)))
HANG_SECONDS, DISK_BYTES = 8, 2**21
LAYOUTS = [[], [], [], ["--replicas", 2], ["--pipeline", 2]]


@pytest.fixture(scope="module")
def undisturbed(tiny, tmp_path_factory):
    job = TableJob(tmp_path_factory.mktemp("calm"), tiny("llama"), TEXTS, **KEYS)
    job.run()
    return job.output.read_bytes()


class Missed(Exception):
    """The process that a fault was meant for is not there, or not yet."""


def a_worker(job, rng):
    if workers := job.workers():
        return rng.choice(workers)
    raise Missed


def the_supervisor(job):
    if supervisor := job.supervisor():
        return supervisor
    raise Missed


def kill_a_worker(job, process, rng):
    a_worker(job, rng).kill()


def kill_the_supervisor(job, process, rng):
    the_supervisor(job).kill()


def kill_the_command(job, process, rng):
    process.kill()


def interrupt(job, process, rng):
    process.send_signal(signal.SIGINT)


def take_the_memory(job, process, rng):
    """Below what the worker already holds, so that its next request to the system really fails."""
    a_worker(job, rng).rlimit(resource.RLIMIT_DATA, (2**20, resource.RLIM_INFINITY))


def squeeze_for_a_while(job, process, rng):
    (job.folder / "squeeze").touch()
    time.sleep(rng.uniform(0.1, 0.4))
    (job.folder / "squeeze").unlink()


def ask_for_a_device(job, process, rng):
    """All that can be had of the first, or all of its cache; and meanwhile the second. The asker ends, or is killed."""
    first = job.devices.replace("2x", "1x")
    (ledger,) = ledgers(first)
    if not (holding := holding_on(ledger)):
        raise Missed
    size_bytes = rng.choice([ledger.askable_bytes, ledger.device.total_bytes - holding.floor_bytes])
    num_given = job.log.count("(gave_way)")
    with Asking(size_bytes, first, launcher=GPUPLAN) as asking:
        asking.process.stdout.readline()
        with Asking(ledger.device.total_bytes, job.devices, launcher=GPUPLAN):
            time.sleep(rng.uniform(0, 1))
        if rng.random() < 0.5:
            asking.process.kill()
    if job.log.count("(gave_way)") == num_given:
        raise Missed


def suspend(job, process, rng):
    """For longer than a worker may be silent."""
    suspended = job.processes()
    for act, seconds in (psutil.Process.suspend, HANG_SECONDS + 1), (psutil.Process.resume, 0):
        for one in suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(one)
        time.sleep(seconds)


def remove_the_folders(job, process, rng):
    """True if the finished table, or the record of it, may have gone with them."""
    folder = rng.choice([job.output.parent, job.journal.parent])
    paths = [Path(root, name) for root, folders, files in os.walk(folder, topdown=False) for name in (*files, *folders)]
    for path in (*paths, folder):
        with contextlib.suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()
    return any(path.name in ("out.csv", "written") for path in paths)


def fill_the_disk(job, process, rng):
    """Until the run ends. Where no small disk could be mounted, the supervisor's writes fail by a limit."""
    filler = job.folder / "disk" / "filler"
    if filler.parent.is_mount():
        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(DISK_BYTES))
    else:
        the_supervisor(job).rlimit(resource.RLIMIT_FSIZE, (0, 0))
    process.wait(120)
    filler.unlink(missing_ok=True)


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", folder], capture_output=True)
    yield folder
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)


ENDING = (kill_the_supervisor, kill_the_command, interrupt, fill_the_disk)
FAULTS = [
    kill_a_worker,
    kill_a_worker,
    kill_the_supervisor,
    kill_the_supervisor,
    kill_the_command,
    interrupt,
    take_the_memory,
    squeeze_for_a_while,
    ask_for_a_device,
    ask_for_a_device,
    ask_for_a_device,
    suspend,
    remove_the_folders,
    remove_the_folders,
    fill_the_disk,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_output_equals_the_undisturbed_one_and_no_process_is_left(seed, tiny, tmp_path, disk, undisturbed):
    rng = random.Random(seed)
    job = TableJob(tmp_path, tiny("llama"), TEXTS, to="disk/results/out.csv", **KEYS)
    env = with_fault("short_of_memory", while_exists=tmp_path / "squeeze", tokens=20)
    # A fault strikes once so many answers are in the journal: at 0 while the workers start, at the last in the metrics.
    # One of the two is always in mid-run, which the run cannot outpace.
    moments = sorted([rng.randrange(1, 40), rng.choice([0, ANSWERS, *(rng.randrange(1, 60) for _ in range(2))])])

    def start():
        job.output.parent.mkdir(exist_ok=True)
        job.devices = devices = f"cpu:2x{rng.choice(['100MiB', '200MiB', '1GiB'])}"
        flags = ["--batch", rng.choice([6, 12]), "--hang-seconds", HANG_SECONDS, *rng.choice(LAYOUTS)]
        return job.start("--devices", devices, *flags, env=env)

    process, saved, struck = start(), 0, []
    for moment in moments:
        until(lambda: process.poll() is not None or job.workers())  # noqa: B023
        until(lambda: process.poll() is not None or job.journalled() >= moment)  # noqa: B023
        saved = max(saved, job.journalled())
        time.sleep(rng.uniform(0, 0.1 if moment else 0.5))
        if process.poll() is not None:
            break
        strike = rng.choice(FAULTS)
        took_the_table = False
        with contextlib.suppress(psutil.NoSuchProcess, Missed):
            took_the_table = strike(job, process, rng)
            struck.append(strike)
        if strike in ENDING or took_the_table or (strike is remove_the_folders and moment == ANSWERS):
            assert "Traceback" not in process.communicate(timeout=60)[1]
            until(lambda: not job.processes(), 15)
            assert job.journalled() >= saved or remove_the_folders in struck
            if remove_the_folders in struck and not job.journal.with_name("written").exists():
                job.output.unlink(missing_ok=True)  # with its record gone, it would be taken for the user's own
            process = start()
    job.wait(process)
    print("struck:", *(strike.__name__ for strike in struck))
    assert struck, "no fault landed, so this run shows nothing"
    assert job.output.read_bytes() == undisturbed
    assert sorted(os.listdir(job.output.parent)) == ["out.csv", "out.csv.gpuplan"]
    until(lambda: not job.processes(), 15)
