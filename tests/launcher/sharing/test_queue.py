"""Runs that wait, on the stand-in NVML library's cards. Each is a real placer, on a thread."""

import threading
import time
from dataclasses import replace

import pytest

from gpuplan.errors import DoesNotFit
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.pool.placement import placer as placer_module
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.sharing import queue
from gpuplan.launcher.sharing.board import Board, Post
from gpuplan.launcher.sharing.entries import Ask, Claims, Waiter
from gpuplan.launcher.sharing.overview import read_sharing
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.tui.plain.render import hardware_text
from tests.support.commands import until
from tests.support.nvml import GIB, card, uuid
from tests.support.published import shape_of

SEVEN, THREE = "meta-llama/Llama-2-7b-hf", "meta-llama/Llama-3.2-3B-Instruct"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(placer_module, "SNAPSHOT_SECONDS", 0.05)


def placer_for(model, events, wait=True, has_begun=False, look=snapshot, **flags):
    constraints = Constraints(offload=False, **flags)
    workload = Workload(200, 200, 50, rows=10)
    config = PoolConfig(wait=wait)
    return Placer(shape_of(model), workload, constraints, look, events.append, config=config, has_begun=has_begun)


class Run:
    def __init__(self, model, **flags):
        self.events, self.plan = [], None
        self.placer = placer_for(model, self.events, **flags)
        threading.Thread(target=lambda: setattr(self, "plan", self.placer.first(wait=True)), daemon=True).start()
        until(lambda: self.events or self.plan)

    def cards(self):
        return [placement.device.index for placement in until(lambda: self.plan).placements]


def test_runs_start_in_the_order_in_which_they_came(nvml):
    nvml.set(card(24, processes=[(4001, 20)]))
    runs = [Run(SEVEN) for _ in range(3)]
    hardware = snapshot()
    assert hardware_text(hardware, read_sharing(hardware)).count("Queue ") == 3
    nvml.set(card(24))
    for place, run in enumerate(runs):
        assert run.cards() == [0]
        time.sleep(0.2)
        assert not any(later.plan for later in runs[place + 1 :])
        run.placer.reservations.release()
    assert not read_sharing(hardware).queue


def test_a_later_run_goes_first_only_where_it_delays_none(nvml):
    nvml.set(card(18, processes=[(4001, 16)]), card(18), card(48), card(18))
    large = Run(SEVEN, devices="0-2", replicas=3)
    # As under CUDA_VISIBLE_DEVICES=1, it does not see all that the first one waits for.
    in_the_way = Run(THREE, look=lambda: replace(snapshot(), devices=snapshot().devices[1:2]))
    assert "Ahead in the queue" in in_the_way.events[0].text
    assert Run(THREE, devices="3").cards() == [3]
    assert Run(THREE, devices="1,2").cards() == [2]  # beside the room that the first will need
    assert not large.plan
    assert not in_the_way.plan
    nvml.set(card(18), card(18), card(48), card(18))
    assert large.cards() == [0, 1, 2]
    large.placer.reservations.release()
    assert in_the_way.cards() == [1]


def test_an_entry_that_could_start_and_does_not_is_passed_over(nvml, monkeypatch):
    nvml.set(card(24))
    Post(Board()).write(Waiter(since=0, devices=(uuid(0),), needs_bytes=(20 * GIB,)))
    Post(Board()).write(Waiter(since=0, devices=(uuid(0), "no such card"), needs_bytes=(20 * GIB, 1)))
    run = Run(SEVEN)
    assert not run.plan
    monkeypatch.setattr(queue, "START_SECONDS", 0.1)
    assert run.cards() == [0]


def test_a_run_that_has_not_queued_keeps_out_of_the_way_if_it_can_and_otherwise_says_so(nvml):
    nvml.set(card(24), card(24, processes=[(4001, 20)]), card(24))
    Post(Board()).write(Waiter(since=0, devices=(uuid(0), uuid(1)), needs_bytes=(20 * GIB,) * 2))
    events = []
    for index in (2, 0):
        assert not events
        assert placer_for(SEVEN, events, wait=False).first(wait=False).placements[0].device.index == index
    assert "Starting ahead" in events[0].text


@pytest.mark.parametrize("entry", [Ask(since=0, device=uuid(0), size_bytes=20 * GIB), Claims({uuid(0): 20 * GIB})])
def test_what_is_kept_refuses_a_new_run_but_holds_up_one_that_has_begun_only_briefly(entry, nvml, monkeypatch):
    nvml.set(card(24))
    monkeypatch.setattr(placer_module, "PATIENCE_SECONDS", 0.2)
    Post(Board()).write(entry)
    with pytest.raises(DoesNotFit, match=r"20\.0 GiB (kept for|about to be taken)"):
        placer_for(SEVEN, [], wait=False).first(wait=False)
    assert Run(SEVEN, has_begun=True).cards() == [0]
