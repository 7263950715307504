"""An immutable snapshot of a machine: its devices, who holds their memory, and their links."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from gpuplan.planner.hardware.measured import MeasuredSpeed
from gpuplan.units import GIB, MIB

BUSY_PERCENT = 10  # below this a card is only being polled, or drawing a desktop
NODE_CARDS = 8  # the most that a usual machine holds
MAX_MORE_CARDS = 8  # that a plan proposes to add
MIN_HEADROOM_BYTES = 2 * GIB
HEADROOM_SHARE = 0.1  # of what the others hold
MIN_CONTEXT_BYTES = 64 * MIB  # less is no CUDA context, but a daemon or an idle display server
MAX_DESKTOP_BYTES = GIB
MIN_HIDDEN_BYTES = GIB  # less may be the driver's own
PCIE_3_LANE_BYTES_PER_SECOND = 0.985e9  # each generation doubles it
PINNED_LINK_SHARE = 0.78  # of that, after the packets' headers: about 25 GB/s on 16 lanes of PCIe 4
CudaVersion = tuple[int, int]
DeviceKind = Literal["cuda", "cpu"]
ComputeMode = Literal["default", "exclusive", "prohibited"]


def names_cpu(devices: str) -> bool:
    """True if this value of `--devices` asks for the CPU."""
    return devices.strip().lower().startswith("cpu")


def headroom_beside(others_bytes: int) -> int:
    """What to leave free on a card where others hold this much, for them to grow into."""
    return max(MIN_HEADROOM_BYTES, math.ceil(others_bytes * HEADROOM_SHARE))


@dataclass(frozen=True)
class Process:
    """A process that holds memory on a GPU."""

    pid: int
    user: str | None = None
    command: str | None = None
    used_bytes: int | None = None  # some drivers do not report it
    age_seconds: float | None = None
    ours: bool = False  # run by the current user
    graphics: bool = False
    gpu_percent: int | None = None  # of the card's multiprocessors, lately. MIG slices and some drivers do not say
    cpu_seconds: float | None = None  # since it started

    @property
    def is_neighbour(self) -> bool:
        """True if it is another user's, and more than a display server."""
        least_bytes = MAX_DESKTOP_BYTES if self.graphics else MIN_CONTEXT_BYTES
        return not self.ours and (not self.graphics if self.used_bytes is None else self.used_bytes >= least_bytes)

    @property
    def label(self) -> str:
        """Names the process in plans, logs and reports. Those get passed on, and its arguments may hold secrets."""
        program = os.path.basename(next(iter((self.command or "").split()), "")).partition("=")[0][:50]
        known = ", ".join(part for part in (self.user, program) if part)
        return f"pid {self.pid} ({known})" if known else f"pid {self.pid}"


@dataclass(frozen=True)
class Speed:
    bytes_per_second: float
    flops: float  # 16-bit on a GPU, float32 on a CPU


@dataclass(frozen=True)
class Pcie:
    """A card's link to host memory."""

    generation: int
    width: int

    @classmethod
    def usual(cls, capability: tuple[int, int] | None) -> "Pcie":
        major = capability[0] if capability else 8
        return cls(3 if major < 8 else 4 if major < 9 else 5, 16)

    @property
    def bytes_per_second(self) -> float:
        return PCIE_3_LANE_BYTES_PER_SECOND * 2.0 ** (self.generation - 3) * self.width

    def __str__(self) -> str:
        return f"PCIe {self.generation} x{self.width}"


@dataclass(frozen=True)
class Device:
    """A GPU, a MIG slice or a share of the CPU, at the moment of the snapshot."""

    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    speed: Speed
    context_bytes: int  # what a worker holds here before any tensor of the model
    bfloat16: bool  # done natively
    float16: bool = True
    kind: DeviceKind = "cuda"
    capability: tuple[int, int] | None = None
    reserved_bytes: int = 0  # by the driver
    claimed_bytes: int = 0  # by other gpuplan runs that are still loading; not part of `free_bytes`
    kept_bytes: int = 0  # for `gpuplan ask` and for runs that wait; not part of `free_bytes` either
    headroom_bytes: int = 0  # of `free_bytes`, what a plan leaves for the neighbours to grow into
    processes: tuple[Process, ...] = ()
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    compute_mode: ComputeMode = "default"
    mig_slice: int | None = None
    cores: tuple[int, ...] = ()
    node: str | None = None  # of a cluster
    failed_paths: tuple[str, ...] = ()  # fast paths that have stopped a worker here, and are left out
    pcie: Pcie | None = None  # None: not known
    link_share: float = PINNED_LINK_SHARE  # of that link's rate, which a copy from pinned memory reaches

    @property
    def host_link(self) -> Pcie:
        return self.pcie or Pcie.usual(self.capability)

    @property
    def copy_bytes_per_second(self) -> float:
        """The rate of copies from pinned host memory. A CPU reads and writes each byte."""
        if self.kind == "cpu":
            return self.speed.bytes_per_second / 2
        return self.host_link.bytes_per_second * self.link_share

    @property
    def number(self) -> str:
        return str(self.index) if self.mig_slice is None else f"{self.index}:{self.mig_slice}"

    @property
    def label(self) -> str:
        noun = "GPU" if self.kind == "cuda" else "CPU"
        where = f" on {self.node}" if self.node else ""
        return f"{noun} {self.number}{where}"

    @property
    def unaccounted_bytes(self) -> int:
        """Memory in use by no process that we can see: containers hide each other's."""
        listed = sum(process.used_bytes or 0 for process in self.processes)
        promised = self.claimed_bytes + self.kept_bytes
        return max(0, self.total_bytes - self.free_bytes - self.reserved_bytes - promised - listed)

    @property
    def neighbours(self) -> tuple[Process, ...]:
        return tuple(process for process in self.processes if process.is_neighbour)

    @property
    def others_bytes(self) -> int:
        """What other users hold on this card, or are about to."""
        if self.kind == "cpu":
            return 0
        hidden = self.unaccounted_bytes if self.unaccounted_bytes >= MIN_HIDDEN_BYTES else 0
        return sum(process.used_bytes or 0 for process in self.neighbours) + hidden + self.claimed_bytes

    @property
    def is_others(self) -> bool:
        """True if another user holds memory here, computing or not."""
        return bool(self.others_bytes or self.neighbours)

    @property
    def wanted_headroom_bytes(self) -> int:
        return headroom_beside(self.others_bytes) if self.is_others else 0

    @property
    def computing(self) -> bool:
        return any(not process.graphics for process in self.processes)

    @property
    def busy(self) -> bool:
        if self.utilization_percent is None:
            return self.computing
        return self.utilization_percent >= BUSY_PERCENT

    @property
    def is_taken(self) -> bool:
        """True if a plan should keep off it: it is others', or is promised to them, or someone is computing there."""
        return self.is_others or self.busy or (self.kind == "cuda" and self.kept_bytes > 0)

    @property
    def closed(self) -> bool:
        """True if the compute mode refuses a new process, whatever is free."""
        return self.compute_mode == "prohibited" or (self.compute_mode == "exclusive" and self.computing)

    def keeping(self, n_bytes: int) -> "Device":
        """This device with that much of its free memory kept for someone else."""
        kept_bytes = max(0, min(n_bytes, self.free_bytes))
        return replace(self, free_bytes=self.free_bytes - kept_bytes, kept_bytes=self.kept_bytes + kept_bytes)

    def emptied(self) -> "Device":
        """This device once everyone else has left."""
        free_bytes = self.total_bytes - self.reserved_bytes
        return replace(self, free_bytes=free_bytes, claimed_bytes=0, kept_bytes=0, processes=(), utilization_percent=0)


@dataclass(frozen=True)
class Link:
    kind: Literal["nvlink", "pcie"]
    route: str | None = None
    peer_access: bool | None = None


@dataclass(frozen=True)
class Host:
    total_bytes: int
    free_bytes: int
    cache_folder: str | None = None
    cache_free_bytes: int | None = None
    pinnable_bytes: int = 0  # half of the machine's memory, less what other runs have pinned
    is_assumed: bool = False  # for cards that were named without their machine
    num_cores: int | None = None


@dataclass(frozen=True)
class Hardware:
    """A machine at one moment. It is never refreshed: a later plan takes a new snapshot."""

    devices: tuple[Device, ...]
    host: Host | None = None
    links: dict[frozenset[str], Link] = field(default_factory=dict)  # by the two UUIDs
    driver: str | None = None
    notes: tuple[str, ...] = ()
    fault: str | None = None  # why cards that seem to be there cannot be used
    driver_cuda: CudaVersion | None = None  # the newest CUDA that the driver supports
    measured: tuple[MeasuredSpeed, ...] = ()  # by earlier runs on it
    # For a machine named like `3xa6000`: the same with more such cards, which a plan may propose.
    larger: "Hardware | None" = field(default=None, compare=False, repr=False)

    def emptied(self) -> "Hardware":
        """This machine once everyone else has left."""
        return replace(self, devices=tuple(device.emptied() for device in self.devices))

    def link(self, one: Device, other: Device) -> Link | None:
        return self.links.get(frozenset((one.uuid, other.uuid)))

    def nvlinked(self, devices: Sequence[Device]) -> bool:
        """True if NVLink joins every pair of these devices."""
        links = [self.link(one, other) for i, one in enumerate(devices) for other in devices[:i]]
        return all(link is not None and link.kind == "nvlink" for link in links)

    def to_json(self) -> dict[str, Any]:
        return {
            "devices": [self._device_json(device) for device in self.devices],
            "host": asdict(self.host) if self.host else None,
            "driver": self.driver,
            "notes": list(self.notes),
            "fault": self.fault,
        }

    def _device_json(self, device: Device) -> dict[str, Any]:
        internal = {"speed", "context_bytes", "claimed_bytes", "kept_bytes", "headroom_bytes", "node"}
        internal |= {"failed_paths", "link_share"}
        shown = {name: value for name, value in asdict(device).items() if name not in internal}
        links = [{"index": o.index} | asdict(link) for o in self.devices if (link := self.link(device, o))]
        return shown | {"unaccounted_bytes": device.unaccounted_bytes, "links": links}
