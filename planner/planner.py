"""The planner's entry point: a pure function from a model, a machine, a workload and constraints to a plan."""

from collections.abc import Sequence
from dataclasses import replace

from gpuplan.planner.backends import VLLM
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Plan, RuntimeOverrides, Workload
from gpuplan.planner.search import explain
from gpuplan.planner.search.layouts import Candidate, Search, best_of
from gpuplan.planner.search.options import check_constraints, offered_devices, tensor_obstacle
from gpuplan.units import size


def make_plan(
    shape: ModelShape,
    hardware: Hardware,
    workload: Workload,
    constraints: Constraints,
    overrides: RuntimeOverrides = NO_OVERRIDES,
) -> Plan:
    """Choose a backend, a precision, a layout and batch limits, and say why.

    If memory is short, the plan has no replicas and carries a refusal. Constraints that no amount of memory would
    satisfy raise BadInput.
    """
    stored = shape.stored_quantization
    if stored and stored.loader == "vllm" and constraints.engine != VLLM.name:
        return _needing_vllm(make_plan(shape, hardware, workload, replace(constraints, engine=VLLM.name), overrides))
    offered = offered_devices(hardware, constraints.devices)
    search = Search(shape, hardware, workload, constraints, overrides)
    best_tier = search.precision_tiers(offered)[0]
    check_constraints(shape, constraints, offered, best_tier[0].precision, search.backend)
    if candidates := search.run(offered):
        return _best_plan(search, offered, candidates)

    # A few very long rows should fail alone, not keep the rest from running.
    usual_tokens = 2 * workload.prompt_tokens
    if workload.longest_prompt_tokens > usual_tokens:
        usual = Search(shape, hardware, replace(workload, longest_prompt_tokens=usual_tokens), constraints, overrides)
        if candidates := usual.run(offered):
            plan = _best_plan(usual, offered, candidates)
            warning = f"The longest row ({workload.longest_prompt_tokens:,} tokens) may not fit, and then fails alone."
            return replace(plan, warnings=(*plan.warnings, warning))
    return _refused_plan(search, offered)


def _needing_vllm(plan: Plan) -> Plan:
    """Turn vLLM's plan into a refusal that names the flag. vLLM runs only when it is asked for."""
    weights = size(weight_bytes(plan.shape, plan.precision).total)
    cause = f"{plan.shape.name} is stored as {plan.precision.method} ({weights}), which only vLLM loads."
    outlook = plan.refusal or f"With that it fits, as {plan.layout}."
    return replace(plan, replicas=(), reasons=(), refusal=f"{cause} It needs --engine vllm.\n  {outlook}")


def _best_plan(search: Search, offered: Sequence[Device], candidates: Sequence[Candidate]) -> Plan:
    best = best_of(candidates)
    return Plan(
        shape=search.shape,
        workload=search.workload,
        precision=best.precision,
        path=search.backend.name,
        replicas=best.replicas,
        seconds=best.seconds,
        reasons=tuple(explain.reasons(search, offered, best)),
        warnings=tuple(explain.warnings(search, offered, best)),
        rejected=tuple(explain.rejected(search, offered, best, candidates)),
    )


def _refused_plan(search: Search, offered: Sequence[Device]) -> Plan:
    """A plan with no replicas, which states the shortfall in the smallest precision that was tried."""
    tensor = search.constraints.tensor or 1
    precisions = [tier[0].precision for tier in search.precision_tiers(offered)]
    tried = [p for p in precisions if not tensor_obstacle(search.shape, p, search.backend, tensor)]
    return Plan(
        shape=search.shape,
        workload=search.workload,
        precision=tried[-1],
        path=search.backend.name,
        replicas=(),
        rejected=tuple(explain.too_large(search, precision, offered) for precision in tried),
        refusal=explain.refusal(search, offered, tried[-1]),
    )
