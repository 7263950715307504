"""The machine as a viewer sees it: its devices, their recent past, and the gpuplan runs on it."""

import contextlib
import logging
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import psutil
import pynvml

from gpuplan.errors import GpuplanError, first_line
from gpuplan.launcher.monitor.registry import list_runs
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.sharing.overview import Sharing, read_sharing
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Device, Hardware

logger = logging.getLogger(__name__)

SAMPLE_SECONDS = 2.0
MAX_SAMPLE_SECONDS = 10.0
MAX_READINGS = 200
MAX_BUSY_SHARE = 0.05  # of a core; a machine that is costly to read is read less often


@dataclass(frozen=True)
class Reading:
    used_bytes: int
    load_percent: int | None
    celsius: int | None
    watts: float | None

    @classmethod
    def of(cls, device: Device) -> "Reading":
        used_bytes = device.total_bytes - device.free_bytes
        return cls(used_bytes, device.utilization_percent, device.temperature_celsius, device.power_watts)


@dataclass(frozen=True)
class ForeignRun:
    """Another user's run. No more is known of it than `ps` shows."""

    pid: int
    user: str
    devices: tuple[Device, ...]


@dataclass(frozen=True)
class MachineView:
    host: str
    hardware: Hardware | None = None  # until the driver has answered
    history: dict[str, tuple[Reading, ...]] = field(default_factory=dict)  # by UUID
    runs: tuple[RunState, ...] = ()
    foreign_runs: tuple[ForeignRun, ...] = ()
    sharing: Sharing = field(default_factory=Sharing)
    error: str | None = None  # why the last sample failed
    cpu_percent: dict[int, int] = field(default_factory=dict)  # of a core, by pid, since the sample before

    def after(self, hardware: Hardware) -> "MachineView":
        """The view with one more sample."""
        history = {}
        for device in hardware.devices:
            readings = (*self.history.get(device.uuid, ()), Reading.of(device))
            history[device.uuid] = readings[-MAX_READINGS:]
        cpu_percent = dict(_cpu_loads(self.hardware, hardware)) if self.hardware else {}
        return replace(self, hardware=hardware, history=history, cpu_percent=cpu_percent)


class Machine(Protocol):
    view: MachineView
    wants_runs: bool  # whether the screen on top lists runs; if not, the registry is not read


class LiveMachine:
    """Owns the viewer's `MachineView`, and replaces it from a thread, since a faulty driver can block for minutes."""

    def __init__(self) -> None:
        self.view = MachineView(socket.gethostname())
        self.wants_runs = True

    def start(self) -> None:
        threading.Thread(target=self._sample_forever, daemon=True).start()

    def sample(self) -> None:
        try:
            hardware = _with_cpu_load(snapshot())
            self.view = replace(self.view.after(hardware), sharing=read_sharing(hardware))
            if self.wants_runs:
                self.view = replace(self.view, runs=tuple(list_runs()), foreign_runs=foreign_runs(hardware))
            self.view = replace(self.view, error=None)
        except (GpuplanError, OSError) as error:
            self.view = replace(self.view, error=first_line(error))

    def _sample_forever(self) -> None:
        try:
            pynvml.nvmlInit()  # held open: without persistence mode, each first call wakes every card
        except pynvml.NVMLError as error:
            logger.debug("cannot hold NVML open: %s", error)  # `snapshot` tells the user what is wrong
        while True:
            started = time.thread_time()
            self.sample()
            busy_seconds = time.thread_time() - started
            time.sleep(max(SAMPLE_SECONDS, min(MAX_SAMPLE_SECONDS, busy_seconds / MAX_BUSY_SHARE)))


def foreign_runs(hardware: Hardware) -> tuple[ForeignRun, ...]:
    """Other users' runs, each known by a process on a card whose parent is a supervisor."""
    found: dict[tuple[int, str], dict[str, Device]] = defaultdict(dict)
    for device in hardware.devices:
        for process in device.processes:
            if process.ours or not process.user:
                continue
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid).parent()
                if parent and "gpuplan.launcher.supervisor" in parent.cmdline():
                    found[parent.pid, process.user][device.uuid] = device
    return tuple(ForeignRun(pid, user, tuple(devices.values())) for (pid, user), devices in found.items())


def _cpu_loads(before: Hardware, now: Hardware) -> Iterator[tuple[int, int]]:
    earlier = {process.pid: process for device in before.devices for process in device.processes}
    for process in (process for device in now.devices for process in device.processes):
        old = earlier.get(process.pid)
        if old is None or old.cpu_seconds is None or process.cpu_seconds is None:
            continue
        seconds = (process.age_seconds or 0) - (old.age_seconds or 0)
        if seconds > 0:  # or its pid has gone to another
            yield process.pid, max(0, round(100 * (process.cpu_seconds - old.cpu_seconds) / seconds))


def _with_cpu_load(hardware: Hardware) -> Hardware:
    if any(device.kind != "cpu" for device in hardware.devices):
        return hardware
    load = round(psutil.cpu_percent())
    return replace(hardware, devices=tuple(replace(device, utilization_percent=load) for device in hardware.devices))
