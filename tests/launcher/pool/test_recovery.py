"""Faults in a pool of real workers. Cards are the stand-in NVML library's, with CPU devices behind them."""

import os
import resource
import signal
import threading
from dataclasses import replace

import psutil
import pytest

from gpuplan.errors import DoesNotFit, GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.pool.interface import Demand
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.plan import Constraints, Workload
from tests.support.commands import SMOL, until
from tests.support.engines import Local, requests_for
from tests.support.models import prompts
from tests.support.nvml import card
from tests.support.pools import pool_of
from tests.support.published import shape_of

REQUESTS = requests_for(prompts(24), 10)
ALICE = os.getppid()  # a real process that is not a worker
POISON = GenerateRequest(99, tuple(ord(letter) - 25 for letter in "POISON"), 5)


@pytest.fixture
def expected(tiny):
    return Local(tiny("llama")).run(REQUESTS)


def cards_run_by_the_cpu():
    hardware = snapshot()
    cpus = snapshot(f"cpu:{len(hardware.devices)}").devices
    devices = (
        replace(gpu, kind="cpu", cores=cpu.cores, speed=cpu.speed, context_bytes=cpu.context_bytes)
        for gpu, cpu in zip(hardware.devices, cpus, strict=True)
    )
    return replace(hardware, devices=tuple(devices))


def midway(driven):
    driven.pool.submit(REQUESTS)
    driven.until(lambda: driven.results)


def finish(driven):
    driven.until(lambda: len(driven.results) >= len(REQUESTS))
    return sorted(driven.results, key=lambda result: result.id)


def test_a_killed_rank_takes_its_replica_with_it_and_its_rows_are_redone(tiny, expected, fault):
    fault("slow", seconds=0.01)
    with pool_of(tiny("llama"), pipeline=2, batch=4) as driven:
        midway(driven)
        first, last = driven.pool.replicas[0].pids
        os.kill(first, signal.SIGKILL)
        assert finish(driven) == expected
        assert not psutil.pid_exists(last)
    (told,) = driven.told()
    assert told.kind == "worker_died"
    assert f"pid {first}" in told.text


def test_a_hung_worker_is_replaced(tiny, expected, fault):
    fault("slow", seconds=0.01)
    with pool_of(tiny("llama"), batch=4) as driven:
        midway(driven)
        driven.pool.config = PoolConfig(hang_seconds=1)
        os.kill(driven.pool.replicas[0].pids[0], signal.SIGSTOP)
        driven.until(driven.told)
        driven.pool.config = PoolConfig()
        assert finish(driven) == expected
    assert [told.kind for told in driven.told()] == ["worker_hung"]


@pytest.mark.parametrize(
    ("how", "words"),
    [
        pytest.param("CUDA error: device-side assert triggered", "device-side assert", marks=pytest.mark.exhaustive),
        (
            "CUDA out of memory. Tried to allocate 45.64 GiB.",
            "(6 prompt tokens, up to 5 new) does not fit in memory even alone",
        ),
        pytest.param("segfault", "signal 9", marks=pytest.mark.exhaustive),
    ],
)
def test_a_row_that_stops_every_worker_fails_alone(how, words, tiny, expected, fault):
    fault("poison", how=how)
    with pool_of(tiny("llama"), batch=4) as driven:
        *others, poisoned = driven.answer([*REQUESTS[:9], POISON, *REQUESTS[9:]])
    assert others == expected
    assert words in poisoned.error
    assert len(driven.told("row_isolated")) == 1


@pytest.mark.exhaustive
def test_a_device_that_was_dropped_over_a_bad_row_is_taken_back(tiny, expected, fault):
    fault("poison", how="CUDA error: device-side assert triggered")
    with pool_of(tiny("llama"), devices="cpu:2", max_gpus=1) as driven:
        assert "even alone" in driven.answer([POISON])[0].error
        assert len(driven.told("device_dropped")) == 1
        assert "taken back" in driven.told("row_isolated")[0].text


def test_a_row_beyond_the_kv_pool_fails_alone_with_its_numbers(tiny, expected):
    with pool_of(tiny("llama"), batch=1) as driven:
        *others, long = driven.answer([*REQUESTS, GenerateRequest(99, (9,) * 400, 10)])
    assert others == expected
    assert "410 tokens" in long.error
    assert "room for 220" in long.error


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="tells devices apart by their cores")
def test_a_device_that_keeps_failing_is_dropped(tiny, expected, fault, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    fault("bad_core", core=snapshot("cpu:2").devices[0].cores[0])
    with pool_of(tiny("llama"), devices="cpu:2", max_gpus=1, batch=4) as driven:
        assert driven.answer(REQUESTS) == expected
    assert [told.kind for told in driven.told()][:2] == ["path_dropped", "worker_died"]
    assert [told.devices for told in driven.told("device_dropped")] == [(0,)]


def test_the_last_device_failing_at_every_start_ends_the_run_with_the_cause(tiny, fault):
    fault("short_of_memory", while_exists="/", tokens=0)
    with (
        pool_of(tiny("llama"), batch=1) as driven,
        pytest.raises(GpuplanError, match=r"3 times in a row.*out of memory"),
    ):
        driven.answer(REQUESTS)


@pytest.mark.real_start
def test_a_real_allocator_failure_is_survived():
    requests = requests_for(prompts(8, longest=150), 3)
    with pool_of(SMOL, workload=Workload(100, 170, 3, rows=8)) as driven:
        driven.until(lambda: driven.pool.ready)
        worker = psutil.Process(driven.pool.replicas[0].pids[0])
        worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data, resource.RLIM_INFINITY))
        results = driven.answer(requests)
        assert driven.told()
        assert results == driven.answer(requests)


def test_an_underestimate_takes_more_of_what_is_on_offer_and_keeps_its_batch(tiny, expected, fault):
    fault("underestimate", mib=600, over_tokens=64)
    with pool_of(tiny("llama"), devices="cpu:1x2GiB") as driven:
        assert driven.answer(REQUESTS) == expected
    (told,) = driven.told()
    assert told.kind == "budget_raised"
    assert "may now use 2.0 GiB" in told.text


def test_a_neighbour_mid_run_is_named_and_the_batch_shrinks_then_grows(tiny, expected, nvml, fault, tmp_path):
    nvml.set(card())
    fault("short_of_memory", while_exists=tmp_path / "squeeze", tokens=70)
    with pool_of(tiny("llama"), look=cards_run_by_the_cpu, batch=8) as driven:
        driven.until(lambda: driven.pool.ready)
        nvml.set(card(processes=[(ALICE, 22.22)]))
        (tmp_path / "squeeze").touch()
        assert driven.answer(REQUESTS) == expected
        text = driven.told("out_of_memory")[0].text
        assert f"pid {ALICE}" in text
        assert "took 22.2 GiB; batch 8 -> 4" in text
        (tmp_path / "squeeze").unlink()
        while not driven.told("regrown"):
            assert driven.answer(REQUESTS) == expected
    assert psutil.pid_exists(ALICE)


def test_a_card_that_falls_off_the_bus_mid_run_leaves_the_rest_working(tiny, expected, nvml):
    nvml.set(card(), card())

    def look():
        hardware = snapshot()
        return cards_run_by_the_cpu() if len(hardware.devices) == 2 else replace(hardware, devices=both.devices[1:])

    both = cards_run_by_the_cpu()
    with pool_of(tiny("llama"), look=look, replicas=2) as driven:
        nvml.set(card(handle="!15"), card())
        os.kill(driven.pool.replicas[0].pids[0], signal.SIGKILL)
        assert driven.answer(REQUESTS) == expected
        assert [replica.label for replica in driven.pool.replicas] == ["CPU 1"]


def test_a_neighbour_between_plan_and_load_makes_it_wait_and_never_changes_the_precision(
    tiny, expected, nvml, fault, tmp_path
):
    nvml.set(card())
    (tmp_path / "loading").touch()
    fault("slow", seconds=600, while_exists=tmp_path / "loading")  # the first worker never ends its warm-up
    with pool_of(tiny("llama"), look=cards_run_by_the_cpu) as driven:
        nvml.set(card(processes=[(ALICE, 47.499)]))
        driven.until(lambda: driven.told("waiting"))
        assert not driven.pool.replicas
        assert f"pid {ALICE}" in driven.told("waiting")[0].text
        (tmp_path / "loading").unlink()
        nvml.set(card())
        assert driven.answer(REQUESTS) == expected


@pytest.mark.parametrize("grow", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_card_that_frees_up_gets_a_replica_only_with_grow_and_time_to_repay_it(tiny, nvml, grow):
    nvml.set(card(), card(processes=[(ALICE, 47.499)]))
    with pool_of(tiny("llama"), look=cards_run_by_the_cpu, pool_config=PoolConfig(grow=grow)) as driven:
        driven.until(lambda: driven.pool.ready)
        nvml.set(card(), card())
        for rows_left in (3, 10**7):
            assert len(driven.pool.replicas) == 1
            driven.pool.set_demand(Demand(rows_left=rows_left))
            for _ in range(5):
                driven.pool.poll(0.5)
        assert len(driven.pool.replicas) == 1 + grow
        assert len(driven.told("grown")) == grow


def placer_for(shape, events=None, **constraints):
    return Placer(
        shape,
        Workload(200, 200, 50, rows=10),
        Constraints(**constraints),
        snapshot,
        (events if events is not None else []).append,
    )


def test_two_runs_at_the_same_moment_do_not_count_the_same_memory(nvml):
    nvml.set(card(24), card(24))
    placers = [
        placer_for(shape_of("meta-llama/Llama-2-7b-hf"), quantize="never", offload=False, max_gpus=1) for _ in range(3)
    ]
    taken = []
    threads = [threading.Thread(target=lambda p=p: taken.append(p.first(wait=False))) for p in placers[:2]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(plan.placements[0].device.index for plan in taken) == [0, 1]
    with pytest.raises(DoesNotFit, match="another gpuplan run"):
        placers[2].first(wait=False)
    placers[0].reservations.release()
    assert placers[2].first(wait=False).fits
    assert placers[0].board.folder.stat().st_mode & 0o7777 == 0o1777


def test_wait_queues_for_full_precision_where_a_plain_start_would_quantize(nvml):
    nvml.set(card(24, processes=[(ALICE, 12)]))
    shape, events, plans = shape_of("meta-llama/Llama-2-7b-hf"), [], []
    hasty = placer_for(shape)
    assert hasty.first(wait=False).precision.quantization
    hasty.reservations.release()
    thread = threading.Thread(target=lambda: plans.append(placer_for(shape, events).first(wait=True)))
    thread.start()
    assert "Waiting until" in until(lambda: events)[0].text
    nvml.set(card(24))
    thread.join()
    assert plans[0].precision.quantization is None


def test_wait_does_not_queue_for_what_could_never_fit(nvml):
    nvml.set(card(0.6))
    with pytest.raises(DoesNotFit):
        placer_for(model_of(read_job({"model": SMOL})).shape).first(wait=True)
