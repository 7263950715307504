"""Giving memory back from torch's own CUDA allocator, to real processes that then allocate it."""

import os
import subprocess
import sys

import pytest

from gpuplan.launcher.sharing.board import Board
from gpuplan.launcher.sharing.entries import Offer
from tests.cuda.jobs import CudaJob
from tests.support import nullcuda
from tests.support.asking import AS_OTHER, Asking
from tests.support.commands import GPUPLAN, until, with_fault

pytestmark = pytest.mark.cuda_stand_in
GIB = 2**30
# For each line that it reads, it takes so many GiB, and says what is then free.
ALLOCATE = """
import sys, torch
held = []
print(torch.cuda.mem_get_info()[0], flush=True)
for line in sys.stdin:
    held.append(torch.empty(int(float(line) * 2**30), dtype=torch.uint8, device="cuda"))
    print(torch.cuda.mem_get_info()[0], flush=True)
"""


def free_after(process, gib):
    print(gib, file=process.stdin, flush=True)
    return int(process.stdout.readline()) / GIB


class Crawling:
    """A run whose cache fills most of a 3090, and that takes its time until it is told to finish."""

    def __init__(self, hollow, folder, *flags, cards=1, **machine):
        self.job = CudaJob(folder, hollow("llama-3.2-3b", 2), rows=3000, tokens=(20, 40), max_new_tokens=9000)
        self.machine = nullcuda.environment("3090", cards, **machine)
        env = self.machine | (with_fault("zero_patterns") if cards > 1 else {})
        self.process = self.job.start("--devices", f"0-{cards - 1}", *flags, env=env)

    def __enter__(self):
        until(lambda: self.process.poll() is not None or (self.holding and self.holding.used_bytes > 10 * GIB))
        self.replays_new_graphs(captures=0)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.job.wait(self.process, status=130)

    @property
    def counts(self):
        return nullcuda.counts(self.machine)

    @property
    def holding(self):
        """On the first card. What it uses is NVML's figure: the allocator's reserved bytes, and the context."""
        return next((one for offer in Board().read(Offer) for one in offer.entry.holdings.values()), None)

    def says(self, words):
        until(lambda: words in self.job.log or self.process.poll() is not None)
        assert words in self.job.log, self.job.log

    def replays_new_graphs(self, captures):
        """Wait for a capture beyond so many, and for replays after it."""
        until(lambda: self.counts.captures > captures)
        replays = self.counts.replays
        until(lambda: self.counts.replays > replays + 20)


@pytest.mark.parametrize(("flags", "cards"), [((), 1), (("--pipeline", 2), 2)])
def test_what_is_given_really_leaves_the_allocator_and_graphs_are_captured_again(flags, cards, hollow, tmp_path):
    with Crawling(hollow, tmp_path, *flags, cards=cards) as run:
        workers, captures, before = run.job.workers(), run.counts.captures, run.holding
        with Asking("18GiB", "0", [sys.executable, "-c", ALLOCATE], env=run.machine, launcher=GPUPLAN) as asking:
            assert int(asking.granted()) >= 17.5 * GIB  # less its own context
            run.replays_new_graphs(captures)
            after = until(lambda: (now := run.holding).used_bytes > 0.6 * now.budget_bytes and now)
            given_bytes, freed_bytes = before.budget_bytes - after.budget_bytes, before.used_bytes - after.used_bytes
            print(f"gave {given_bytes / GIB:.2f} GiB, and the allocator's fell by {freed_bytes / GIB:.2f}")
            assert given_bytes > 4 * GIB
            assert freed_bytes == pytest.approx(given_bytes, rel=0.06)
            assert free_after(asking.process, 17.5) < 2  # so the run has really gone on within the rest
            captures = run.counts.captures
        run.says("taking memory back")
        run.replays_new_graphs(captures)
        assert run.job.workers() == workers
    assert set(run.job.recoveries) <= {"gave_way", "regrown", "neighbour"}
    for device in run.job.report["devices"]:
        assert device["measured_peak_bytes"] <= 1.02 * device["predicted_peak_bytes"]


def test_an_ask_is_met_in_full_though_the_context_is_larger_than_planned(hollow, tmp_path):
    with (
        Crawling(hollow, tmp_path, context_mib=2000) as run,
        Asking("18GiB", "0", [sys.executable, "-c", ALLOCATE], env=run.machine, launcher=GPUPLAN) as asking,
    ):
        asking.granted()
        run.replays_new_graphs(run.counts.captures - 1)
        assert free_after(asking.process, 16) > 0
    assert "out_of_memory" not in run.job.recoveries


def neighbour(run):
    command = [*AS_OTHER, sys.executable, "-c", ALLOCATE]
    os.chmod(run.machine["NULL_MACHINE"], 0o666)
    return subprocess.Popen(command, env=run.machine, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.skipif(not AS_OTHER, reason="only root can act as a second user")
def test_a_run_backs_off_as_a_neighbour_grows_into_its_headroom(hollow, tmp_path):
    with Crawling(hollow, tmp_path) as run:
        with neighbour(run) as growing:
            growing.stdout.readline()
            for gib in (2.5, 2.2):
                budget_bytes = run.holding.budget_bytes
                assert free_after(growing, gib) < 1.5
                until(lambda: run.holding.budget_bytes < budget_bytes - GIB and 2 < free_after(growing, 0) < 4.5)  # noqa: B023
            assert "a neighbour needs its headroom" in run.job.log
        run.says("taking memory back")
    assert set(run.job.recoveries) <= {"gave_way", "regrown", "neighbour"}


@pytest.mark.skipif(not AS_OTHER, reason="only root can act as a second user")
def test_with_give_way_it_leaves_when_someone_starts_on_its_card_and_returns_when_they_have_gone(hollow, tmp_path):
    with Crawling(hollow, tmp_path, "--give-way") as run:
        with neighbour(run) as small:
            assert int(small.stdout.readline()) < 4 * GIB
            run.says("Waiting until")
            assert free_after(small, 0) > 22
        run.says("there is room")
