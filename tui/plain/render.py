"""Snapshots, plans and reports as plain text."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import Placement, Plan, devices_label
from gpuplan.units import count, duration, size

BAR_WIDTH = 30
_HEIGHTS = " ▁▂▃▄▅▆▇█"
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Cells and command lines are other people's text, and must not steer the terminal."""
    return _CONTROL.sub("?", text)


def bar(parts: Sequence[tuple[str, int]], total: int) -> str:
    drawn, reached = "", 0
    for mark, amount in parts:
        reached += max(0, amount)
        drawn += mark * (min(BAR_WIDTH, round(BAR_WIDTH * reached / max(1, total))) - len(drawn))
    return f"[{drawn.ljust(BAR_WIDTH, '.')}]"


def hardware_text(hardware: Hardware) -> str:
    lines = [*filter(None, [hardware.fault]), *hardware.notes]
    for device in hardware.devices:
        lines += _device_lines(hardware, device)
    if host := hardware.host:
        lines.append(f"Host memory: {size(host.free_bytes)} free of {size(host.total_bytes)}")
        if host.cache_free_bytes is not None:
            lines.append(f"Model cache: {size(host.cache_free_bytes)} free in {host.cache_folder}")
    if hardware.driver:
        lines.append(f"Driver: {hardware.driver}")
    return printable("\n".join(lines))


def _device_lines(hardware: Hardware, device: Device) -> Iterator[str]:
    ours = sum(process.used_bytes or 0 for process in device.processes if process.ours)
    others = sum(process.used_bytes or 0 for process in device.processes if not process.ours)
    parts = [("#", ours), ("x", others), ("?" if device.kind == "cuda" else "x", device.unaccounted_bytes)]
    detail = count(len(device.cores), "core") if device.cores else device.uuid
    yield f"{device.label}  {device.name}  {detail}"
    yield f"  {bar(parts, device.total_bytes)} {size(device.free_bytes)} free of {size(device.total_bytes)}"
    if device.kind == "cpu":
        return
    power = _known(device.power_watts, "{:.0f} W") + (
        "" if device.power_limit_watts is None else f" of {device.power_limit_watts:.0f} W"
    )
    load, heat = _known(device.utilization_percent, "{}%"), _known(device.temperature_celsius, "{} C")
    yield (
        f"  load {load}, temperature {heat}, "
        f"power {power}, compute mode {device.compute_mode}" + (", MIG slice" if device.mig_slice is not None else "")
    )
    by_kind: dict[str, list[Device]] = {}
    for other in hardware.devices:
        if link := hardware.link(device, other):
            kind = "NVLink" if link.kind == "nvlink" else f"PCIe ({link.route})" if link.route else "PCIe"
            by_kind.setdefault(kind, []).append(other)
    if by_kind:
        yield "  " + "; ".join(f"{kind} to {devices_label(others)}" for kind, others in by_kind.items())
    for p in device.processes:
        used = "unknown" if p.used_bytes is None else size(p.used_bytes)
        age = "" if p.age_seconds is None else duration(p.age_seconds)
        command = " ".join((p.command or "").split())[:60]
        whose = "# ours" if p.ours else "x foreign"
        yield f"  {whose:<9} {used:>9}  pid {p.pid:<8} {p.user or '?':<10} {age:>6}  {command}".rstrip()
    if device.unaccounted_bytes >= 2**28:
        yield f"  ? hidden  {size(device.unaccounted_bytes):>9}  held by no process that is visible here"


def _known(value: float | None, form: str) -> str:
    return "not reported" if value is None else form.format(value)


def plan_text(plan: Plan) -> str:
    shape, workload, batch = plan.shape, plan.workload, plan.batch
    rows = "a long job" if workload.rows is None else count(workload.rows, "prompt")
    shared = f", {workload.shared_tokens} shared" if workload.shared_tokens else ""
    parameters = f"{shape.parameters / 1e9:.1f}B" if shape.parameters >= 1e9 else f"{shape.parameters / 1e6:.3g}M"
    lines = [
        f"Model   {shape.name}: {parameters} parameters, {size(weight_bytes(shape, plan.precision).total)}",
        f"Job     {rows}; {workload.prompt_tokens:,} tokens in (longest {workload.longest_prompt_tokens:,}{shared}), "
        f"up to {workload.new_tokens:,} out",
        f"Plan    {plan.layout}, {plan.precision}, {plan.path} path",
        f"Batch   {count(batch.sequences, 'sequence')} a replica, {batch.kv_tokens:,} tokens of KV cache",
        "",
        *(line for placement in plan.placements for line in _placement_lines(plan, placement)),
        "  W weights  K KV cache  a activations and overhead  m margin  x others  . free",
        "",
        f"Speed   roughly {plan.rows_per_second * workload.new_tokens:,.0f} new tokens/s"
        + (f"; {duration(plan.seconds)} with loading, if every answer runs to its limit" if workload.rows else ""),
        *_section("Why", plan.reasons),
        *_section("Not", [f"{rejected.layout}: {rejected.reason}" for rejected in plan.rejected]),
        *_section("Warning", plan.warnings),
    ]
    return printable("\n".join(lines))


def _placement_lines(plan: Plan, placement: Placement) -> Iterator[str]:
    device, memory = placement.device, placement.footprint
    rest = memory.peak_bytes - memory.weights_bytes - memory.kv_bytes
    parts = [
        ("x", device.total_bytes - device.free_bytes),
        ("W", memory.weights_bytes),
        ("K", memory.kv_bytes),
        ("a", rest),
        ("m", memory.margin_bytes),
    ]
    layers = f", layers {placement.layers.start}-{placement.layers.stop - 1}" if plan.layout.pipeline > 1 else ""
    amounts = f"{size(memory.peak_bytes)} of {size(device.free_bytes)} free"
    yield f"{device.label:<7} {bar(parts, device.total_bytes)} {amounts}{layers}"
    terms = " + ".join(f"{mark} {size(amount)}" for mark, amount in parts[1:4])
    yield f"        {terms}; margin {size(memory.margin_bytes)}"


def _section(title: str, items: Sequence[str]) -> Iterator[str]:
    for at, item in enumerate(items):
        yield textwrap.fill(item, 100, initial_indent=f"{'' if at else title:<8}", subsequent_indent=" " * 10)


def summary_text(report: Mapping[str, Any]) -> str:
    answered = report["rows"] - report["rows_failed"] - report["rows_not_reached"] - report["rows_empty"]
    line = f"Answered {answered:,} of {count(report['rows'], 'row')}"
    if report["rows_resumed"]:
        line += f" ({report['rows_resumed']:,} from the journal)"
    if seconds := report["generate_seconds"]:
        line += f" in {duration(seconds)}, after a load of {duration(report['load_seconds'])}"
        line += f": {report['new_tokens'] / seconds:,.0f} new tokens/s"
    remarks = {
        "rows_empty": "passed over, as the prompt's cells are empty",
        "rows_with_empty_cells": "had an empty cell in the prompt",
        "rows_cut_off": "cut off at the token limit; raise `max_new_tokens` for whole answers",
        "rows_truncated": "with a cell shortened to fit the context",
        "rows_failed": "failed; the `error` column says why, and the same command tries again",
    }
    rows = dict(report) | {
        "rows_with_empty_cells": report["rows_with_empty_cells"] - report["rows_empty"]
    }  # each said once
    lines = [f"{line}.", *(f"  {count(rows[key], 'row')} {text}" for key, text in remarks.items() if rows[key] > 0)]
    lines += [f"    row {error['row']}: {error['error']}" for error in report["errors"]]
    lines += _score_lines(report["scores"])
    if report["rows_not_reached"]:
        lines.append(
            f"Stopped with {count(report['rows_not_reached'], 'row')} to go. "
            "Run the same command to resume (without --fresh)."
        )
    return printable("\n".join(lines))


def _score_lines(scores: dict[str, Any]) -> Iterator[str]:
    width = max(map(len, scores), default=0)
    for name, score in scores.items():
        bars, figures = score["histogram"], ""
        if score["mean"] is None:
            shape = ", ".join(f"{choice} {n:,}" for choice, n in sorted(bars.items(), key=lambda bar: -bar[1])[:6])
        else:
            figures = f"mean {score['mean']:.3f}  sd {score['std']:.3f}  "
            counts, each = list(bars.values()), -(-len(bars) // 20)
            counts = [sum(counts[at : at + each]) for at in range(0, len(counts), each)]
            first, last = next(iter(bars)), "1.0" if "0.9" in bars else next(reversed(bars))
            shape = f"{first} [{''.join(_HEIGHTS[-(-n * 8 // max(counts))] for n in counts)}] {last}"
        yield f"  {name:<{width}}  {figures}n {score['count']:,}  {shape}".rstrip()
