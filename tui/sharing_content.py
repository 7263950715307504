"""What is shown of asks and of the queue, as titled lines. Plain text, notebooks and the dashboard lay them out."""

import time
from collections.abc import Iterator

from gpuplan.launcher.sharing.overview import Sharing
from gpuplan.planner.hardware.types import Hardware
from gpuplan.units import count, duration, size

NOTABLE_SHARE = 0.02  # of a device: a smaller difference from what is free is only noise


def sharing_lines(hardware: Hardware, sharing: Sharing) -> Iterator[tuple[str, str]]:
    """There are none while no run holds memory that it could give, and nobody asks or waits."""
    askable = [(device, sharing.askable_bytes.get(device.uuid, device.free_bytes)) for device in hardware.devices]
    differing = [f"{d.label} {size(n)}" for d, n in askable if abs(n - d.free_bytes) > NOTABLE_SHARE * d.total_bytes]
    if differing:
        yield "By asking", f"{', '.join(differing)}; elsewhere, what is free"
    labels = {device.uuid: device.label for device in hardware.devices}
    for ask in sharing.asks:
        kept = f"{size(ask.size_bytes)} on {labels[ask.uuid]} for {ask.user} (pid {ask.pid})"
        yield "Asked", f"{kept}, {_ago(ask.since)}; {size(ask.used_bytes)} in use"
    for place, waiter in enumerate(sharing.queue, 1):
        needs = f"{size(sum(waiter.needs_bytes))} on {count(len(waiter.needs_bytes), 'card')}"
        yield f"Queue {place}", f"{waiter.user} (pid {waiter.pid}) came {_ago(waiter.since)}, for {needs}"


def _ago(since: float) -> str:
    return f"{duration(max(0.0, time.time() - since))} ago"
