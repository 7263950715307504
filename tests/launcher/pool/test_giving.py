"""How a pool of real workers gives way unasked, and when it stops replicas."""

import pytest

from gpuplan.launcher.pool.giving import pacing
from gpuplan.launcher.pool.interface import Demand
from gpuplan.launcher.sharing.board import Board, Post
from gpuplan.launcher.sharing.entries import Ask
from gpuplan.planner.plan import Workload
from tests.support.engines import Local, requests_for
from tests.support.models import prompts
from tests.support.pools import pool_of

MIB = 2**20
REQUESTS = requests_for(prompts(12), 4)


def test_a_replica_with_no_rows_left_exits_and_is_not_started_again(tiny, fault, tmp_path):
    fault("slow", seconds=0.5, while_exists=tmp_path / "brake")
    with pool_of(tiny("llama"), devices="cpu:2", replicas=2) as driven:
        pool = driven.pool
        driven.until(lambda: all(replica.ready for replica in pool.replicas))
        (tmp_path / "brake").touch()
        pool.submit(requests_for(prompts(1), 100))
        for is_last, num_replicas in ((False, 2), (True, 1), (True, 1)):
            pool.set_demand(Demand(rows_left=1, is_last=is_last))
            pool._snapshot_at = 0
            pool.poll(0.05)
            assert len(pool.replicas) == num_replicas
        assert pool.replicas[0].in_flight
        assert not driven.told()


def test_a_shrunk_replica_makes_room_for_a_longer_row_than_was_planned(tiny):
    workload, long_row = Workload(30, 40, 4, rows=1000), requests_for([[5] * 300], 4)
    with pool_of(tiny("llama"), devices="cpu:1x400MiB", workload=workload) as driven:
        Post(Board()).write(Ask(since=0, device="CPU-0", size_bytes=400 * MIB))
        driven.until(lambda: driven.told("gave_way"))
        assert driven.pool.replicas[0].limits.kv_tokens < 300
        assert driven.answer(long_row) == Local(tiny("llama")).run(long_row)
        assert driven.pool.replicas[0].limits.sequences < 64


def test_a_replica_that_was_planned_beside_an_ask_grows_once_that_has_ended(tiny):
    (ask := Post(Board())).write(Ask(since=0, device="CPU-0", size_bytes=270 * MIB))
    with pool_of(tiny("llama", head_dim=256), devices="cpu:1x400MiB") as driven:
        (replica,) = driven.pool.replicas
        expected = driven.answer(REQUESTS)
        assert replica.batch.sequences < 64
        ask.remove()
        driven.until(lambda: replica.limits.sequences == 64)
        assert driven.answer(REQUESTS) == expected
        assert [told.kind for told in driven.told()] == ["regrown"]


def test_no_row_is_blamed_if_what_a_replica_kept_for_itself_proves_too_little(tiny, fault):
    fault("underestimate", mib=300, over_tokens=8)
    with pool_of(tiny("llama"), devices="cpu:1x1GiB", workload=Workload(60, 200, 20, rows=99)) as driven:
        driven.until(lambda: driven.pool.ready)
        Post(Board()).write(Ask(since=0, device="CPU-0", size_bytes=1024 * MIB))
        driven.until(lambda: driven.told("gave_way"))
        assert driven.answer(REQUESTS) == Local(tiny("llama")).run(REQUESTS)
        assert "giving no more away" in driven.told("out_of_memory")[-1].text


def test_memory_is_taken_back_ever_later_while_asks_come_and_go(monkeypatch):
    now, waits = [1000.0], []
    monkeypatch.setattr(pacing.time, "monotonic", lambda: now[0])
    pace = pacing.Pacing()
    for calm_seconds in (0, 1, 1, 1, 500):
        now[0] += calm_seconds
        pace.gave()
        waits.append(0)
        while not pace.may_take_back:
            now[0] += 1
            waits[-1] += 1
        pace.took_back()
    assert waits == [2, 4, 8, 16, 2]


@pytest.mark.parametrize("flags", [{"engine": "generate"}, {"tensor": 2}], ids=str)
def test_other_backends_and_layouts_shrink_and_give_the_same_answers(flags, tiny):
    model, devices = tiny("llama", head_dim=256), f"cpu:{flags.get('tensor', 1)}x400MiB"
    with pool_of(model, devices=devices, workload=Workload(60, 200, 20, rows=99), **flags) as driven:
        expected, (replica,) = driven.answer(REQUESTS), driven.pool.replicas
        Post(Board()).write(Ask(since=0, device="CPU-0", size_bytes=400 * MIB))
        driven.until(lambda: driven.told("gave_way") and not replica.unanswered_rebudgets)
        assert replica.limits.kv_tokens == 220
        assert driven.answer(REQUESTS) == expected
        assert [told.kind for told in driven.told()] == ["gave_way"]
