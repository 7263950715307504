from dataclasses import replace

import pytest

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.ipc.messages import Assignment, Fault
from gpuplan.launcher.pool.recovery.policy import RecoveryPolicy
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from tests.support.published import shape_of


def started(**flags):
    constraints, workload = Constraints(replicas=1, **flags), Workload(200, 200, 50, rows=10)
    plan = make_plan(shape_of("meta-llama/Llama-2-7b-hf"), load_profile("2xa100-80gb"), workload, constraints)
    assignment = Assignment(
        checkpoint=None,
        shape=plan.shape,
        precision=plan.precision,
        backend=plan.backend,
        workload=workload,
        replica=plan.replicas[0],
        budgets_bytes=(),
        folder="",
    )
    return RecoveryPolicy(constraints), assignment


def test_out_of_memory_first_raises_the_budget_within_the_users_limit_and_then_halves_the_batch():
    policy, assignment = started(pipeline=1, max_memory_bytes=30 * 2**30)
    (placement,), fault = assignment.replica.placements, Fault("memory", "CUDA out of memory")
    assert policy.budget_bytes(placement) == placement.footprint.budget_bytes < 20 * 2**30
    for kind, blames, backoff in (("budget_raised", False, 0), ("out_of_memory", True, 1), ("out_of_memory", True, 2)):
        response = policy.respond(assignment, fault, None)
        assert (response.kind, response.blames, policy.oom_backoff([placement.device])) == (kind, blames, backoff)
        assert policy.budget_bytes(placement) == 30 * 2**30


def test_a_bad_link_takes_each_slower_route_once():
    policy, assignment = started(pipeline=2)
    fault = Fault("link", "corrupted")
    for route, told in (("nccl_without_p2p", False), ("host", True)):
        response = policy.respond(replace(assignment, route=policy.route), fault, None)
        assert (policy.route, response.links_through_host) == (route, told)
    policy.respond(assignment, fault, None)  # from another replica, which was started earlier
    assert policy.route == "host"
    with pytest.raises(GpuplanError, match="even through host memory"):
        policy.respond(replace(assignment, route="host"), fault, None)


def test_falling_back_to_generate_never_overrules_a_flag():
    fault = Fault("attention", "its attention is not causal")
    policy, assignment = started()
    assert policy.respond(assignment, fault, None).generate_because == fault.message
    for flags in ({"engine": "tuned"}, {"tensor": 2}):
        policy, assignment = started(**flags)
        with pytest.raises(BadInput, match="Leave out --engine and --tensor"):
            policy.respond(assignment, fault, None)


def test_a_device_is_due_to_be_dropped_after_three_failures_in_a_row_and_restored_over_a_poison_row():
    policy, assignment = started(pipeline=1)
    devices = assignment.replica.devices
    assert [policy.count_failure(devices) for _ in range(2)] == [False, False]
    policy.succeeded(devices)
    assert [policy.count_failure(devices) for _ in range(3)] == [False, False, True]
    policy.drop(devices[0], devices, lone_row=5)
    assert (policy.restore_devices_dropped_over(4), policy.dropped) == (False, {devices[0].uuid})
    assert (policy.restore_devices_dropped_over(5), policy.dropped) == (True, set())
