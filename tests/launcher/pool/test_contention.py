from dataclasses import replace

from gpuplan.launcher.pool.contention import Neighbours
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Hardware, Process

GIB = 2**30
(CARD,) = load_profile("a100-40gb").devices
WORKER = 7


def arrivals(neighbours, *processes, loading=False):
    hardware = Hardware((replace(CARD, processes=processes),))
    found = neighbours.arrivals(hardware, CARD.uuid, {WORKER}, loading)
    return [(arrival.process.pid, arrival.taken_bytes // GIB) for arrival in found]


def test_only_growth_beyond_what_the_plan_knew_is_news_and_only_once():
    neighbours, worker = Neighbours(), Process(WORKER, "me", used_bytes=9 * GIB)
    neighbours.planned_beside([replace(CARD, processes=(Process(1, "alice", used_bytes=2 * GIB),))])
    assert arrivals(neighbours, worker, Process(1, "alice", used_bytes=2 * GIB + 2**20)) == []
    assert neighbours.culprit([CARD]) is None
    for expected in ([(1, 3)], []):
        assert arrivals(neighbours, worker, Process(1, "alice", used_bytes=5 * GIB)) == expected
    assert neighbours.culprit([CARD]) == "GPU 0: pid 1 (alice) took 3.0 GiB"
    assert arrivals(neighbours, worker, Process(1, "alice", used_bytes=GIB)) == []
    assert arrivals(neighbours, worker, Process(1, "alice", used_bytes=3 * GIB)) == [(1, 2)]


def test_in_a_container_a_nameless_process_that_appears_during_the_load_is_our_own_worker():
    neighbours = Neighbours()
    assert arrivals(neighbours, Process(4001, used_bytes=GIB), loading=True) == []
    assert arrivals(neighbours, Process(4001, used_bytes=9 * GIB), Process(4002, used_bytes=2 * GIB)) == [(4002, 2)]
