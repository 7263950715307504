"""A plan counts what the host can feed."""

from dataclasses import replace

from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from tests.support.published import shape_of

SHORT_ROWS = Workload(20, 20, 0, rows=50_000_000)


def small_encoder():
    shape = shape_of("meta-llama/Llama-3.2-3B-Instruct")
    return replace(shape, layers=shape.layers[:1], output="hidden_states", native_obstacle="it generates nothing")


def plan_on(num_cores, shape, workload):
    hardware = load_profile("8xh100")
    return make_plan(
        shape, replace(hardware, host=replace(hardware.host, num_cores=num_cores)), workload, Constraints()
    )


def says_so(plan):
    return any(reason.startswith("The host is the bottleneck") for reason in plan.reasons)


def test_it_promises_no_more_than_the_host_can_feed_and_takes_no_card_that_would_wait():
    many, one = (plan_on(num_cores, small_encoder(), SHORT_ROWS) for num_cores in (64, 1))
    assert (many.layout.replicas, says_so(many), says_so(one)) == (1, True, True)
    assert one.rows_per_second < many.rows_per_second < 10_000 < many.replicas[0].rows_per_second
    assert many.seconds > SHORT_ROWS.rows / many.rows_per_second


def test_a_job_that_the_cards_hold_back_is_not_told_of_the_host():
    plan = plan_on(64, shape_of("meta-llama/Llama-3.2-3B-Instruct"), Workload(500, 500, 100, rows=1_000_000))
    assert (plan.layout.replicas, says_so(plan)) == (8, False)
