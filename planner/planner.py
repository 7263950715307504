"""The planner's entry point: a pure function from a model, a machine, a workload and constraints to a plan."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuplan.errors import BadInput
from gpuplan.planner.backends import VLLM
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Plan, RuntimeOverrides, Workload
from gpuplan.planner.search import alternatives, engine_choice, explain, variants
from gpuplan.planner.search.layouts import Candidate, Search, best_of, quickest_of
from gpuplan.planner.search.options import check_constraints, naming_config_files, offered_devices, tensor_obstacle
from gpuplan.units import duration, size


class _Choice(NamedTuple):
    plan: Plan
    search: Search  # that led to it
    best: Candidate | None  # None if nothing fits
    quickest: Candidate | None = None  # with no regard to the cards that it takes


def make_plan(
    shape: ModelShape,
    hardware: Hardware,
    workload: Workload,
    constraints: Constraints,
    overrides: RuntimeOverrides = NO_OVERRIDES,
) -> Plan:
    """Choose a backend, a precision, a layout and batch limits; say why, and what else could be done.

    If memory or time is short, the plan has no replicas and carries a refusal. Constraints that no amount of memory
    would satisfy raise BadInput.
    """
    with naming_config_files(constraints):
        choice = _choose(shape, hardware, workload, constraints, overrides)
    if overrides.dtype:  # a run has pinned its precision, so there is nothing more to choose
        return choice.plan
    if constraints.finish_within_seconds and choice.best:
        return _in_time(choice, constraints.finish_within_seconds)
    return _with_alternatives(choice)


def _with_alternatives(choice: _Choice) -> Plan:
    plan, search, best, quickest = choice
    found = alternatives.alternatives(search, offered_devices(search.hardware, search.constraints.devices), best)
    warnings = (*plan.warnings, *alternatives.warning(found))
    if best and quickest:
        found = (*alternatives.on_more_cards(search, best, quickest), *found)
    return replace(plan, alternatives=found, warnings=warnings)


def _in_time(first: _Choice, seconds: float) -> Plan:
    """The best precision that is predicted to finish within `seconds`, or else a refusal."""
    plan, search = first.plan, first.search
    if search.workload.rows is None:
        raise BadInput("--finish-within needs a job that ends. Give a table, or --rows.")
    if plan.seconds <= seconds:
        return _with_alternatives(first)
    within = f"within {duration(seconds)}"
    times = [f"{duration(plan.seconds)} in {plan.precision}"]
    for variant in variants.quantized(search) if search.constraints.quantize in (None, "auto") else ():
        constraints, overrides = variant.search.constraints, variant.search.overrides
        choice = _choose(search.shape, search.hardware, search.workload, constraints, overrides)
        precision = choice.plan.precision
        if not choice.best or precision.weight_bits >= plan.precision.weight_bits:
            continue
        if choice.plan.seconds <= seconds:
            warning = (
                f"Quantized to {precision.method} to finish {within}: it would take {times[0]}. Answers will differ."
            )
            quantized = _with_alternatives(choice)
            return replace(quantized, warnings=(warning, *quantized.warnings))
        times.append(f"{duration(choice.plan.seconds)} in {precision.method}")
    late = _with_alternatives(first)
    cures = [other.label for other in late.alternatives if other.seconds and other.seconds <= seconds]
    advice = f"It would with:  {'  |  '.join(cures)}" if cures else "Allow more time, or take fewer rows or tokens."
    refusal = f"{plan.shape.name} is not predicted to finish {within}: it takes {', '.join(times)}.\n  {advice}"
    return replace(late, replicas=(), reasons=(), refusal=refusal)


def _choose(
    shape: ModelShape, hardware: Hardware, workload: Workload, constraints: Constraints, overrides: RuntimeOverrides
) -> _Choice:
    """Choose the engine too, where the flags leave that open."""
    has_begun_on_vllm = bool(overrides.on_vllm)
    own = _choose_layout(shape, hardware, workload, constraints, replace(overrides, on_vllm=None))
    search = engine_choice.vllm_search(Search(shape, hardware, workload, constraints, overrides))
    if search is None:
        return own
    offered = offered_devices(hardware, constraints.devices)
    cards = engine_choice.cards_for_vllm(offered, has_begun_on_vllm)
    if not (candidates := search.run(cards) if cards else []):
        return own
    choice = _best_choice(search, offered, candidates)
    assert choice.best is not None
    if has_begun_on_vllm:
        why = "The run began on vLLM, and stays on it."
    elif not engine_choice.outdoes(choice.best, own.best):
        return own
    elif own.best:
        why = (
            f"vLLM is installed, and is predicted {own.best.seconds / choice.best.seconds:.1f} times as quick with its "
            "start. It samples, and rounds quantized activations, in its own way; --engine tuned keeps to gpuplan's."
        )
    else:
        why = "vLLM is installed, and only it can run the model here."
    return choice._replace(plan=replace(choice.plan, reasons=(*choice.plan.reasons, why)))


def _choose_layout(
    shape: ModelShape, hardware: Hardware, workload: Workload, constraints: Constraints, overrides: RuntimeOverrides
) -> _Choice:
    if shape.needs_vllm and constraints.engine != VLLM.name:
        on_vllm = _choose_layout(shape, hardware, workload, replace(constraints, engine=VLLM.name), overrides)
        return _Choice(_needing_vllm(on_vllm.plan), Search(shape, hardware, workload, constraints, overrides), None)
    offered = offered_devices(hardware, constraints.devices)
    search = Search(shape, hardware, workload, constraints, overrides)
    best_tier = search.precision_tiers(offered)[0]
    check_constraints(shape, constraints, offered, best_tier[0].precision, search.backend)
    if candidates := search.run(offered):
        return _best_choice(search, offered, candidates)

    # A few very long rows should fail alone, not keep the rest from running.
    usual_tokens = 2 * workload.prompt_tokens
    if workload.longest_prompt_tokens > usual_tokens:
        usual = Search(shape, hardware, replace(workload, longest_prompt_tokens=usual_tokens), constraints, overrides)
        if candidates := usual.run(offered):
            choice = _best_choice(usual, offered, candidates)
            warning = f"The longest row ({workload.longest_prompt_tokens:,} tokens) may not fit, and then fails alone."
            return choice._replace(plan=replace(choice.plan, warnings=(*choice.plan.warnings, warning)))
    return _Choice(_refused_plan(search, offered), search, None)


def _needing_vllm(plan: Plan) -> Plan:
    """Turn vLLM's plan into a refusal that names the flag."""
    weights = size(weight_bytes(plan.shape, plan.precision).total)
    cause = f"{plan.shape.name} is stored as {plan.precision.method} ({weights}), which only vLLM loads."
    outlook = plan.refusal or f"With that it fits, as {plan.layout}."
    return replace(plan, replicas=(), reasons=(), refusal=f"{cause} It needs --engine vllm.\n  {outlook}")


def _best_choice(search: Search, offered: Sequence[Device], candidates: Sequence[Candidate]) -> _Choice:
    best = best_of(candidates, search.constraints.finish_within_seconds)
    time = search.fitter(best.precision, best.layout.tensor).time
    host_limit = search.host_limit(best.replicas)
    plan = Plan(
        shape=search.shape,
        workload=search.workload,
        precision=best.precision,
        backend=search.backend,
        replicas=best.replicas,
        seconds=best.seconds,
        seconds_at_limit=search.seconds_at_limit(best),
        uncertainty=max(map(time.uncertainty, best.devices)),
        reasons=tuple(explain.reasons(search, offered, best)),
        warnings=tuple(explain.warnings(search, offered, best)),
        rejected=tuple(explain.rejected(search, offered, best, candidates)),
        host_rows_per_second=host_limit if math.isfinite(host_limit) else None,
    )
    return _Choice(plan, search, best, quickest_of(candidates))


def _refused_plan(search: Search, offered: Sequence[Device]) -> Plan:
    """A plan with no replicas, which states the shortfall in the smallest precision that was tried."""
    tensor = search.constraints.tensor or 1
    precisions = [tier[0].precision for tier in search.precision_tiers(offered)]
    tried = [p for p in precisions if not tensor_obstacle(search.shape, p, search.backend, tensor)]
    return Plan(
        shape=search.shape,
        workload=search.workload,
        precision=tried[-1],
        backend=search.backend,
        replicas=(),
        rejected=tuple(explain.too_large(search, precision, offered) for precision in tried),
        refusal=explain.refusal(search, offered, tried[-1]),
    )
