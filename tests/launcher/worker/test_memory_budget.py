from dataclasses import replace

import pytest

from gpuplan.launcher.sharing.board import Board, Post
from gpuplan.launcher.sharing.entries import Ask
from gpuplan.launcher.worker.memory_budget import Allowance
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Process
from gpuplan.planner.plan import Constraints

GIB = 2**30
IDLE = replace(load_profile("a100-80gb").devices[0], total_bytes=80 * GIB, free_bytes=80 * GIB, reserved_bytes=0)
SHARED = replace(IDLE, free_bytes=50 * GIB, headroom_bytes=3 * GIB, processes=(Process(7, used_bytes=30 * GIB),))


@pytest.mark.parametrize(
    ("planned", "free_gib", "asked_gib", "expected_gib"),
    [
        (IDLE, 70, 0, 80),
        (SHARED, 40, 0, 47),  # the plan's headroom
        (SHARED, 20, 0, 25),  # a tenth of the 50 GiB that they have grown to
        (IDLE, 65, 0, 73),  # for a neighbour that has come since the plan
        (IDLE, 70, 20, 60),
    ],
)
def test_a_lifted_budget_leaves_the_headroom_and_what_was_asked_for(planned, free_gib, asked_gib, expected_gib):
    Post(Board()).write(Ask(since=0, device=planned.uuid, size_bytes=asked_gib * GIB))
    allowance = Allowance(Constraints(), heeds_asks=True)
    assert allowance.on_offer(planned, held_bytes=10 * GIB, free_bytes=free_gib * GIB) == expected_gib * GIB
