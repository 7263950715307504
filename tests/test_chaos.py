"""Kill things at random moments. CHAOS_RUNS=100 runs the long version."""

import contextlib
import os
import random
import resource
import signal
import time

import psutil
import pytest

from tests.support.commands import TableJob, until, with_fault
from tests.support.models import sentences

TEXTS = sentences(60) + ["same"] * 4
KEYS = {"temperature": 1.0, "seed": 11}
LAYOUTS = [[], [], [], ["--replicas", 2], ["--pipeline", 2]]


@pytest.fixture(scope="module")
def undisturbed(tiny, tmp_path_factory):
    job = TableJob(tmp_path_factory.mktemp("calm"), tiny("llama"), TEXTS, **KEYS)
    job.run()
    return job.output.read_bytes()


def kill_a_worker(job, process, rng):
    rng.choice(job.workers()).kill()


def kill_the_supervisor(job, process, rng):
    job.supervisor().kill()


def kill_the_command(job, process, rng):
    process.kill()


def interrupt(job, process, rng):
    process.send_signal(signal.SIGINT)


def take_the_memory(job, process, rng):
    """Below what the worker already holds, so that its next request to the system really fails."""
    rng.choice(job.workers()).rlimit(resource.RLIMIT_DATA, (2**20, resource.RLIM_INFINITY))


def squeeze_for_a_while(job, process, rng):
    (job.folder / "squeeze").touch()
    time.sleep(rng.uniform(0.1, 0.4))
    (job.folder / "squeeze").unlink()


ENDING = (kill_the_supervisor, kill_the_command, interrupt)
FAULTS = [
    kill_a_worker,
    kill_a_worker,
    kill_the_supervisor,
    kill_the_supervisor,
    kill_the_command,
    interrupt,
    take_the_memory,
    squeeze_for_a_while,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_RUNS", 1))))
def test_the_output_equals_the_undisturbed_one_and_no_process_is_left(seed, tiny, tmp_path, undisturbed):
    rng = random.Random(seed)
    job = TableJob(tmp_path, tiny("llama"), TEXTS, **KEYS)
    env = with_fault("short_of_memory", while_exists=tmp_path / "squeeze", tokens=20)
    # A fault strikes once so many rows are in the journal; at 0, while the workers start.
    moments = sorted(rng.choice([0, rng.randrange(1, 50), rng.randrange(1, 50)]) for _ in range(2))

    def start():
        memory = rng.choice(["100MiB", "200MiB", "1GiB"])
        return job.start("--devices", f"cpu:2x{memory}", "--batch", rng.choice([6, 12]), *rng.choice(LAYOUTS), env=env)

    def landed():
        """True once a run has been cut short with rows left, or has had to recover."""
        return cut_short or "recovery (" in job.log

    process, saved, cut_short = start(), 0, False
    # A squeeze may meet no step, so the last fault is one that cannot miss. It is skipped if another has landed.
    for moment, faults in zip([*moments, 0], [FAULTS, FAULTS, [kill_a_worker]], strict=True):
        if faults is not FAULTS and landed():
            break
        until(lambda: process.poll() is not None or (job.journalled() >= moment and job.workers()))  # noqa: B023
        saved = max(saved, job.journalled())
        if faults is FAULTS:
            time.sleep(rng.uniform(0, 0.1 if moment else 2))
        strike = rng.choice(faults)
        with contextlib.suppress(psutil.NoSuchProcess, IndexError, AttributeError):  # it had just ended
            strike(job, process, rng)
        if strike in ENDING:
            process.communicate(timeout=30)
            until(lambda: not job.processes(), 15)
            assert job.journalled() >= saved
            cut_short |= process.returncode != 0 and job.journalled() < len(TEXTS)
            process = start()
    job.wait(process)
    assert landed(), "no fault landed"
    assert job.output.read_bytes() == undisturbed
    until(lambda: not job.processes(), 15)
