"""What is shown of a plan, in words and bars. Plain text and the dashboard each lay it out in their own way."""

from typing import NamedTuple

from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import Alternative, Placement, Plan
from gpuplan.tui import styles
from gpuplan.tui.bars import Share
from gpuplan.units import count, duration, size

LEGEND = "W weights  K KV cache  a activations and overhead  m margin  x others  . free"
FREE_MARK = "."
BAR_WIDTH = 20  # so that a device's line fits 80 columns
NOTABLE_SAVING = 0.1  # of a prompt


class PlanSection(NamedTuple):
    title: str
    items: tuple[str, ...]
    style: str = ""


def overview(plan: Plan) -> list[tuple[str, str]]:
    """The titled lines above the bars."""
    shape = plan.shape
    workload = plan.workload
    parameters = f"{shape.parameters / 1e9:.1f}B" if shape.parameters >= 1e9 else f"{shape.parameters / 1e6:.3g}M"
    rows = "a long job" if workload.rows is None else count(workload.rows, "prompt")
    shared = f", {workload.shared_tokens} shared" if workload.shared_tokens else ""
    tokens_in = f"{workload.prompt_tokens:,} tokens in (longest {workload.longest_prompt_tokens:,}{shared})"
    savings = _savings(plan)
    tokens_out = f", up to {workload.new_tokens:,} out" if _writes(plan) else ""
    held = "tokens of KV cache" if shape.generates else "tokens a step"
    return [
        ("Model", f"{shape.name}: {parameters} parameters, {size(weight_bytes(shape, plan.precision).total)}"),
        ("Job", f"{rows}; {tokens_in}{tokens_out}"),
        *([("Saved", savings)] if savings else []),
        ("Plan", f"{plan.layout}, {plan.precision}, {plan.backend.name} path"),
        ("Batch", f"{count(plan.batch.sequences, 'sequence')} a replica, {plan.batch.kv_tokens:,} {held}"),
        *([("Host", f"{size(plan.host_bytes)} of the weights, copied in every step")] if plan.host_bytes else []),
    ]


def memory_shares(placement: Placement) -> list[Share]:
    """A device's bar, in the marks of `LEGEND`."""
    device = placement.device
    return [
        Share(device.total_bytes - device.free_bytes, "x", styles.NEIGHBOURS[0]),
        *peak_shares(placement),
        Share(placement.footprint.margin_bytes, "m"),
    ]


def memory_total(plan: Plan, placement: Placement) -> str:
    """The words beside a device's bar."""
    text = f"takes {size(placement.footprint.budget_bytes)}, leaves {size(placement.left_bytes)}"
    if plan.layout.pipeline > 1:
        text += f", layers {placement.layers.start}-{placement.layers.stop - 1}"
    return text


def memory_terms(placement: Placement) -> str:
    """The words below a device's bar."""
    terms = " + ".join(f"{share.mark} {size(share.amount)}" for share in peak_shares(placement))
    in_host = f"; {size(placement.offload.host_bytes)} in host memory" if placement.offload.host_bytes else ""
    return f"{terms} + m {size(placement.footprint.margin_bytes)}{in_host}"


def speed(plan: Plan) -> str:
    workload = plan.workload
    rate, unit = (plan.new_tokens_per_second, "new tokens/s") if _writes(plan) else (plan.rows_per_second, "rows/s")
    text = f"{_rounded(rate / plan.uncertainty)} to {_rounded(rate * plan.uncertainty)} {unit}"
    if not workload.rows:
        return text
    low, high = plan.seconds_range
    answers = " if every answer runs to its limit" if _writes(plan) else ""
    if workload.expected_new_tokens:
        answers = f" if answers average {workload.expected_new_tokens:,.0f} tokens, as they did before"
    return f"{duration(low)} to {duration(high)} with loading; about {duration(plan.seconds)}{answers}. {text}"


def explanation(plan: Plan) -> list[PlanSection]:
    return [
        PlanSection("Warning", plan.warnings, styles.WARNING),
        PlanSection("Or", tuple(map(_alternative, plan.alternatives))),
        PlanSection("Why", plan.reasons),
        PlanSection("Not", tuple(f"{rejected.layout}: {rejected.reason}" for rejected in plan.rejected)),
    ]


def _writes(plan: Plan) -> bool:
    """False for a job that only reads its prompts."""
    return plan.workload.new_tokens > (1 if plan.workload.scored_tokens else 0)


def _alternative(alternative: Alternative) -> str:
    facts = [str(alternative.layout), alternative.precision.method or alternative.precision.dtype]
    if speedup := alternative.speedup:
        ratio = _rounded(max(speedup, 1 / speedup))
        facts.insert(0, "as quick" if ratio == "1" else f"{ratio}x as {'quick' if speedup > 1 else 'slow'}")
    if alternative.seconds is not None:
        facts.insert(0, f"about {duration(alternative.seconds)}")
    return f"{alternative.label}: {', '.join(facts)}"


def _rounded(number: float) -> str:
    """To two significant digits."""
    return f"{float(f'{number:.2g}'):,.10g}"


def _savings(plan: Plan) -> str:
    """The work that knowing the whole table saves, if it is much."""
    workload = plan.workload
    savings = []
    if workload.repeated_rows:
        savings.append(f"{count(workload.repeated_rows, 'repeated prompt')} not run")
    beyond_common_prefix = workload.cached_tokens - workload.shared_tokens
    if plan.backend.prefix_caching and beyond_common_prefix >= NOTABLE_SAVING * workload.prompt_tokens:
        savings.append(f"{workload.cached_tokens / workload.prompt_tokens:.0%} of prompt tokens are cached prefixes")
    return "; ".join(savings)


def peak_shares(placement: Placement) -> list[Share]:
    footprint = placement.footprint
    return [
        Share(footprint.weights_bytes, "W", styles.OURS),
        Share(footprint.kv_bytes, "K", styles.ACCENT),
        Share(footprint.peak_bytes - footprint.weights_bytes - footprint.kv_bytes, "a", styles.WARNING),
    ]
