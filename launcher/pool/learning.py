"""Keep the speed that a replica has shown, for later plans on this machine."""

import math
from dataclasses import replace

from gpuplan.launcher.pool.placement.placer import TakeSnapshot
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.planner.cost.backends import cost_model_of
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.hardware.calibration import save_speed
from gpuplan.planner.hardware.measured import MeasuredSpeed

MIN_SECONDS = 1.0  # of steps; less is mostly noise


def learn_speed(replica: ReplicaHandle, take_snapshot: TakeSnapshot) -> None:
    """Compare the replica's steps with the uncorrected time model, and save the ratios."""
    assignment, devices = replica.assignment, replica.devices
    placements = assignment.replica.placements
    all_totals = replica.heartbeat.steps
    # Offloading, a neighbour's kernels and a mix of cards say nothing of one card's own speed.
    is_typical = not any(p.offload or p.device.busy or p.device.name != devices[0].name for p in placements)
    is_typical &= not replica.was_rebudgeted  # it shared its card, and refilled its cache
    lacks_paths = assignment.constraints.without or any(device.failed_paths for device in devices)
    if not is_typical or lacks_paths or sum(totals.seconds for totals in all_totals) < MIN_SECONDS:
        return
    costs = cost_model_of(assignment.backend, assignment.shape)(
        assignment.shape,
        assignment.workload,
        assignment.constraints,
        assignment.precision,
        assignment.backend,
        assignment.replica.tensor,
    )
    time = TimeModel(costs, replace(take_snapshot(), measured=()), assignment.route == "host")
    factors = {}
    for totals in all_totals:
        step = totals.mean_step
        factors[math.log2(step.tokens)] = totals.mean_seconds / time.replica_step_seconds(
            placements, replica.batch, step
        )
    save_speed(MeasuredSpeed(time.setting(devices[0]), replica.load_seconds, factors))
