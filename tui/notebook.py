"""Plans and machines as HTML tables, for notebooks."""

from collections.abc import Iterable, Sequence
from html import escape

from gpuplan.launcher.sharing.overview import Sharing
from gpuplan.planner.hardware.types import Device, Hardware, Process
from gpuplan.planner.plan import Placement, Plan
from gpuplan.tui import plan_content
from gpuplan.tui.plain.render import printable, reading
from gpuplan.tui.sharing_content import sharing_lines
from gpuplan.units import size

_LEFT = 'style="text-align: left; white-space: pre-wrap"'


def plan_html(plan: Plan) -> str:
    if not plan.fits:
        return _table((), [("Does not fit", plan.refusal or "")])
    header = ("Device", "Layers", "Weights", "KV cache", "Activations and overhead", "Peak", "Margin", "Leaves")
    reasons = [(section.title, item) for section in plan_content.explanation(plan) for item in section.items]
    return (
        _table((), [*plan_content.overview(plan), ("Speed", plan_content.speed(plan))])
        + _table(header, map(_placement_cells, plan.placements))
        + _table((), reasons)
    )


def hardware_html(hardware: Hardware, sharing: Sharing) -> str:
    facts = [("Note", note) for note in (hardware.fault, *hardware.notes) if note]
    facts += sharing_lines(hardware, sharing)
    if host := hardware.host:
        facts.append(("Host memory", f"{size(host.free_bytes)} free of {size(host.total_bytes)}"))
    if hardware.driver:
        facts.append(("Driver", hardware.driver))
    processes = (_process_cells(device, process) for device in hardware.devices for process in device.processes)
    return (
        _table(
            ("Device", "Name", "Free", "Total", "Load", "Temperature", "Power"), map(_device_cells, hardware.devices)
        )
        + _table(("Device", "PID", "User", "Memory", "Command"), processes)
        + _table((), facts)
    )


def _placement_cells(placement: Placement) -> Sequence[str]:
    footprint = placement.footprint
    shares = (share.amount for share in plan_content.peak_shares(placement))
    sizes = (*shares, footprint.peak_bytes, footprint.margin_bytes)
    layers = f"{placement.layers.start}-{placement.layers.stop - 1}"
    return placement.device.label, layers, *map(size, sizes), size(placement.left_bytes)


def _device_cells(device: Device) -> Sequence[str]:
    return (
        device.label,
        device.name,
        size(device.free_bytes),
        size(device.total_bytes),
        reading(device.utilization_percent, "{}%"),
        reading(device.temperature_celsius, "{} °C"),
        reading(device.power_watts, "{:.0f} W"),
    )


def _process_cells(device: Device, process: Process) -> Sequence[str]:
    used = "unknown" if process.used_bytes is None else size(process.used_bytes)
    return device.label, str(process.pid), process.user or "?", used, process.command or ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Each row's first cell is its title. With no rows there is no table."""

    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag} {_LEFT}>{escape(printable(text))}</{tag}>" for text in texts)

    body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)
    head = f"<thead><tr>{cells('th', header)}</tr></thead>" if header else ""
    # The classes keep MathJax from reading what lies between two dollar signs in a command.
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>' if body else ""
