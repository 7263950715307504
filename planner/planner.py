"""The planner's one entry: a pure function from a model, a machine and a job to a plan."""

from dataclasses import replace

from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Plan, RuntimeOverrides, Workload
from gpuplan.planner.search import explain
from gpuplan.planner.search.layouts import Search, best_of
from gpuplan.planner.search.options import check_constraints, offered_devices, precision_tiers, tensor_obstacle


def make_plan(
    shape: ModelShape,
    hardware: Hardware,
    workload: Workload,
    constraints: Constraints,
    overrides: RuntimeOverrides = NO_OVERRIDES,
) -> Plan:
    offered = offered_devices(hardware, constraints.devices)
    search = Search(shape, hardware, workload, constraints, overrides)
    tiers = precision_tiers(shape, search.effective, search.backend, offered)
    check_constraints(shape, constraints, offered, tiers[0][0][0], search.backend)
    found = search.run(offered)
    outliers: tuple[str, ...] = ()
    if not found and workload.longest_prompt_tokens > 2 * workload.prompt_tokens:
        # A few very long rows should fail alone, not keep the rest from running.
        usual = Search(
            shape, hardware, replace(workload, longest_prompt_tokens=2 * workload.prompt_tokens), constraints, overrides
        )
        if found := usual.run(offered):
            search = usual
            outliers = (
                f"The longest row ({workload.longest_prompt_tokens:,} tokens) may not fit, and then fails alone.",
            )
    if not found:
        options = [
            tier[0][0]
            for tier in tiers
            if not tensor_obstacle(shape, tier[0][0], search.backend, constraints.tensor or 1)
        ]
        rejected = tuple(explain.too_large(search, precision, offered) for precision in options)
        refusal = explain.refusal(search, offered, options[-1])
        return Plan(shape, workload, options[-1], search.backend.name, (), rejected=rejected, refusal=refusal)
    best = best_of(found)
    return Plan(
        shape,
        search.workload,
        best.precision,
        search.backend.name,
        best.replicas,
        best.seconds,
        reasons=tuple(explain.reasons(search, offered, best)),
        warnings=(*explain.warnings(search, offered, best), *outliers),
        rejected=tuple(explain.rejected(search, offered, best, found)),
    )
