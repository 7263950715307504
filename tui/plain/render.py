"""Snapshots and plans as plain text."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuplan.launcher.sharing.overview import Sharing
from gpuplan.planner.hardware.types import Device, Hardware, Process
from gpuplan.planner.plan import Plan, devices_label
from gpuplan.tui import plan_content
from gpuplan.tui.bars import Share, shown_unaccounted_bytes, stack
from gpuplan.tui.sharing_content import sharing_lines
from gpuplan.units import count, duration, size

BAR_WIDTH = 30
TEXT_WIDTH = 80
MAX_COMMAND_WIDTH = 60
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace control characters with `?`. Cells and command lines must not steer the terminal."""
    return _CONTROL.sub("?", text)


def _bar(shares: Sequence[Share], total: int, width: int = BAR_WIDTH) -> str:
    marks = "".join(share.mark * cells for share, cells in stack(shares, total, width))
    return f"[{marks.ljust(width, plan_content.FREE_MARK)}]"


def hardware_text(hardware: Hardware, sharing: Sharing) -> str:
    lines = [hardware.fault] if hardware.fault else []
    lines += hardware.notes
    for device in hardware.devices:
        lines += _device_lines(hardware, device)
    lines += (f"{title}: {text}" for title, text in sharing_lines(hardware, sharing))
    if host := hardware.host:
        lines.append(f"Host memory: {size(host.free_bytes)} free of {size(host.total_bytes)}")
        if host.cache_free_bytes is not None:
            lines.append(f"Model cache: {size(host.cache_free_bytes)} free in {host.cache_folder}")
    if hardware.driver:
        lines.append(f"Driver: {hardware.driver}")
    return printable("\n".join(lines))


def _device_lines(hardware: Hardware, device: Device) -> Iterator[str]:
    shares = [
        Share(sum(process.used_bytes or 0 for process in device.processes if process.ours), "#"),
        Share(sum(process.used_bytes or 0 for process in device.processes if not process.ours), "x"),
        Share(device.unaccounted_bytes, "?" if device.kind == "cuda" else "x"),
    ]
    detail = count(len(device.cores), "core") if device.cores else device.uuid
    yield f"{device.label}  {device.name}  {detail}"
    yield f"  {_bar(shares, device.total_bytes)} {size(device.free_bytes)} free of {size(device.total_bytes)}"
    if device.kind == "cpu":
        return
    yield f"  {_status_text(device)}"
    if links := _links_text(hardware, device):
        yield f"  {links}"
    for process in device.processes:
        yield f"  {_process_text(process)}"
    if unaccounted_bytes := shown_unaccounted_bytes(device):
        yield f"  ? hidden  {size(unaccounted_bytes):>9}  held by no process that is visible here"


def _status_text(device: Device) -> str:
    power = reading(device.power_watts, "{:.0f} W")
    if device.power_limit_watts is not None:
        power += f" of {device.power_limit_watts:.0f} W"
    parts = [
        f"load {reading(device.utilization_percent, '{}%')}",
        f"temperature {reading(device.temperature_celsius, '{} C')}",
        f"power {power}",
        f"compute mode {device.compute_mode}",
    ]
    if device.mig_slice is not None:
        parts.append("MIG slice")
    return ", ".join(parts)


def reading(value: float | None, template: str) -> str:
    return "not reported" if value is None else template.format(value)


def _links_text(hardware: Hardware, device: Device) -> str:
    peers: dict[str, list[Device]] = defaultdict(list)
    for other in hardware.devices:
        link = hardware.link(device, other)
        if link is None:
            continue
        if link.kind == "nvlink":
            peers["NVLink"].append(other)
        else:
            peers[f"PCIe ({link.route})" if link.route else "PCIe"].append(other)
    return "; ".join(f"{kind} to {devices_label(others)}" for kind, others in peers.items())


def _process_text(process: Process) -> str:
    whose = "# ours" if process.ours else "x foreign"
    used = "unknown" if process.used_bytes is None else size(process.used_bytes)
    age = "" if process.age_seconds is None else duration(process.age_seconds)
    command = " ".join((process.command or "").split())[:MAX_COMMAND_WIDTH]
    return f"{whose:<9} {used:>9}  pid {process.pid:<8} {process.user or '?':<10} {age:>6}  {command}".rstrip()


def plan_text(plan: Plan) -> str:
    """The plan, within 80 columns."""
    lines = [_titled(title, text) for title, text in plan_content.overview(plan)]
    lines.append("")
    for placement in plan.placements:
        bar = _bar(plan_content.memory_shares(placement), placement.device.total_bytes, plan_content.BAR_WIDTH)
        lines.append(_titled(placement.device.label, f"{bar} {plan_content.memory_total(plan, placement)}"))
        lines.append(_titled("", plan_content.memory_terms(placement)))
    lines += [f"  {plan_content.LEGEND}", "", _titled("Speed", plan_content.speed(plan))]
    for section in plan_content.explanation(plan):
        lines += [_titled("" if index else section.title, item) for index, item in enumerate(section.items)]
    return printable("\n".join(lines))


def _titled(title: str, text: str) -> str:
    """Flags and paths are never broken, so that they can be copied."""
    return textwrap.fill(
        text,
        TEXT_WIDTH,
        initial_indent=f"{title:<7} ",
        subsequent_indent=" " * 10,
        break_on_hyphens=False,
        break_long_words=False,
    )
