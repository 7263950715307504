"""Read the GPUs through NVML. No CUDA context is opened, and one card's failure is its own."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from gpuplan.planner.hardware import gpu_specs
from gpuplan.planner.hardware.types import ComputeMode, CudaVersion, Device, Hardware, Host, Link, Pcie, Process, Speed
from gpuplan.planner.hardware.visible_devices import NvmlIndex, visibility_setting, visible

# pynvml raises more than NVMLError: a mismatch error of another base, and on some drivers a decode error.
_FAILURES = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError)
_MODES: dict[int, ComputeMode] = {2: "prohibited", 3: "exclusive"}
_ROUTES = {0: "same board", 10: "one switch", 20: "several switches", 30: "host bridge", 40: "one NUMA node"}
LOAD_SECONDS = 2  # a process with no sample so recent is idle
_P2P_READ, _P2P_NVLINK = 0, 2  # pynvml's own constant for the first is a tuple, which ctypes refuses


def read_gpus(host: Host, hidden_too: bool = False) -> Hardware:
    """The cards that CUDA_VISIBLE_DEVICES leaves, or with `hidden_too` all. There may be none."""
    try:
        pynvml.nvmlInit()
    except _FAILURES as error:
        missing = getattr(error, "value", None) == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        if missing and not any(Path("/dev").glob("nvidia[0-9]*")):
            return Hardware((), host)
        return Hardware((), host, fault=_driver_fault(error))
    try:
        return _Reader(host).read(None if hidden_too else visibility_setting(os.environ))
    except _FAILURES as error:
        return Hardware((), host, fault=_driver_fault(error))
    finally:
        _query(pynvml.nvmlShutdown)


def _driver_fault(error: Exception) -> str:
    mismatch = getattr(error, "value", None) == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    cure = "It was updated while loaded; a reboot cures that." if mismatch else "See what nvidia-smi says."
    return f"The NVIDIA driver does not answer (NVML: {error}). {cure}"


def _query(call: Callable[..., Any], *args: Any) -> Any:
    """The call's value, or None where this card or driver does not have it."""
    try:
        return call(*args)
    except _FAILURES:
        return None


class _Reader:
    """One pass over NVML's devices, between its init and its shutdown. It collects notes on what does not answer."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.notes: list[str] = []
        self.handles: dict[str, Any] = {}

    def read(self, setting: str | None) -> Hardware:
        cards = [self._card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        devices, note = visible(cards, setting)
        fault = None
        if not devices and self.notes and setting != "" and not note:
            fault = "No GPU answers. See what nvidia-smi says."
        if note:
            self.notes.append(note)
        elif cards and not devices and not fault:
            self.notes.append("CUDA_VISIBLE_DEVICES is empty, which hides every GPU.")
        mixed = len({device.name for card in cards for device in card.devices if not card.instances}) > 1
        if mixed and setting and setting[0].isdigit() and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            self.notes.append("The cards differ, and CUDA_VISIBLE_DEVICES is read in nvidia-smi's order.")
        driver = _query(pynvml.nvmlSystemGetDriverVersion)
        links = self._links(devices)
        return Hardware(
            devices=tuple(devices),
            host=self.host,
            links=links,
            driver=driver,
            notes=tuple(self.notes),
            fault=fault,
            driver_cuda=_driver_cuda(),
        )

    def _card(self, index: int) -> NvmlIndex:
        uuid = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            if (_query(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
                return self._slices(index, uuid, handle)
            self.handles[uuid] = handle
            return NvmlIndex(uuid, (self._device(index, handle, handle),))
        except _FAILURES as error:
            self.notes.append(f"GPU {index} does not answer (NVML: {error}) and is left out.")
            return NvmlIndex(uuid, ())

    def _slices(self, index: int, uuid: str, card: Any) -> NvmlIndex:
        numbers = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
        handles = {n: h for n in numbers if (h := _query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, n))}
        if not handles:
            self.notes.append(f"GPU {index} is in MIG mode and has no slices.")
        return NvmlIndex(
            uuid,
            tuple(replace(self._device(index, handle, card), mig_slice=n) for n, handle in handles.items()),
            tuple(
                f"{_query(pynvml.nvmlDeviceGetGpuInstanceId, h)}/{_query(pynvml.nvmlDeviceGetComputeInstanceId, h)}"
                for h in handles.values()
            ),
        )

    def _device(self, index: int, handle: Any, card: Any) -> Device:
        """Read one device. `handle` is the card itself or one of its MIG slices."""
        name = _query(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
        total_bytes, free_bytes, reserved_bytes = self._memory(index, handle)
        capability = _query(pynvml.nvmlDeviceGetCudaComputeCapability, card)
        known = gpu_specs.find_card(name)
        capability = capability or (known.capability if known else None)
        speed = known.speed if known else gpu_specs.unlisted_speed(_bandwidth(card))
        if known and handle is not card:
            share = total_bytes / known.total_bytes
            speed = Speed(speed.bytes_per_second * share, speed.flops * share)
        load = _query(pynvml.nvmlDeviceGetUtilizationRates, handle)
        power = _query(pynvml.nvmlDeviceGetPowerUsage, card)
        power_limit = _query(pynvml.nvmlDeviceGetEnforcedPowerLimit, card)
        return Device(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=name,
            total_bytes=total_bytes,
            free_bytes=free_bytes,
            reserved_bytes=reserved_bytes,
            speed=speed,
            context_bytes=gpu_specs.context_bytes(capability),
            bfloat16=gpu_specs.native_bfloat16(capability),
            capability=capability,
            processes=_processes(handle),
            utilization_percent=load.gpu if load else None,
            temperature_celsius=_temperature(card),
            power_watts=None if power is None else power / 1000,
            power_limit_watts=None if power_limit is None else power_limit / 1000,
            compute_mode=_MODES.get(_query(pynvml.nvmlDeviceGetComputeMode, card), "default"),
            pcie=_pcie(card),
        )

    def _memory(self, index: int, handle: Any) -> tuple[int, int, int]:
        """Total, free and reserved bytes. Drivers differ on what `used` includes, so it is never read."""
        if memory := _query(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
            return memory.total, memory.free, memory.reserved
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            self.notes.append(f"GPU {index} reports no memory of its own; it shares the host's.")
            return self.host.total_bytes, self.host.free_bytes, 0
        return memory.total, memory.free, 0

    def _links(self, devices: list[Device]) -> dict[frozenset[str], Link]:
        whole = [device.uuid for device in devices if device.uuid in self.handles]
        return {
            frozenset((one, other)): _link(self.handles[one], self.handles[other])
            for i, one in enumerate(whole)
            for other in whole[:i]
        }


def _driver_cuda() -> CudaVersion | None:
    """The newest CUDA that the driver supports.

    The `_v2` call asks the libcuda that a worker would load, which may be a forward-compatibility package's.
    """
    number = _query(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    if not number:
        return None
    return number // 1000, number % 1000 // 10


def _link(one: Any, other: Any) -> Link:
    peer = _query(pynvml.nvmlDeviceGetP2PStatus, one, other, _P2P_READ)
    peer_access = None if peer is None else peer == 0
    if _query(pynvml.nvmlDeviceGetP2PStatus, one, other, _P2P_NVLINK) == 0 and _has_nvlink(one):
        return Link("nvlink", None, peer_access)
    level = _query(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    return Link("pcie", None if level is None else _ROUTES.get(level, "across NUMA nodes"), peer_access)


def _has_nvlink(handle: Any) -> bool:
    return any(_query(pynvml.nvmlDeviceGetNvLinkState, handle, n) for n in range(pynvml.NVML_NVLINK_MAX_LINKS))


def _bandwidth(handle: Any) -> float | None:
    """The memory bandwidth in bytes a second, from the bus width and the clock."""
    bus_bits = _query(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    megahertz = _query(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    return bus_bits / 8 * megahertz * 1e6 * 2 if bus_bits and megahertz else None  # double data rate


def _temperature(handle: Any) -> int | None:
    calls = (getattr(pynvml, name, None) for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"))
    readings = (_query(call, handle, pynvml.NVML_TEMPERATURE_GPU) for call in calls if call)
    return next((reading for reading in readings if reading is not None), None)


def _processes(handle: Any) -> tuple[Process, ...]:
    found: dict[int, Process] = {}
    for kind in ("Compute", "Graphics"):
        calls = (getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v{n}", None) for n in (3, 2))
        for entry in next(filter(None, (_query(call, handle) for call in calls if call)), ()):
            found.setdefault(entry.pid, _process(entry.pid, entry.usedGpuMemory, kind == "Graphics"))
    loads = _process_loads(handle) if found else None
    processes = (p if loads is None else replace(p, gpu_percent=loads.get(p.pid, 0)) for p in found.values())
    return tuple(sorted(processes, key=lambda process: -(process.used_bytes or 0)))


def _process_loads(handle: Any) -> dict[int, int] | None:
    """The latest sample of each process that has used the card lately, by pid. None if the driver keeps none."""
    since_microseconds = int((time.time() - LOAD_SECONDS) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_microseconds)
    except _FAILURES as error:
        return {} if getattr(error, "value", None) in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS) else None
    return {sample.pid: min(100, sample.smUtil) for sample in sorted(samples, key=lambda sample: sample.timeStamp)}


def _process(pid: int, used_bytes: int | None, graphics: bool) -> Process:
    """Describe a process. In a container NVML gives the host's pids, of which nothing more can be learnt."""
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid)
        info = process.as_dict(["username", "cmdline", "name", "create_time", "uids", "cpu_times"])
        return Process(
            pid,
            user=info["username"],
            command=" ".join(info["cmdline"] or ()) or info["name"],
            used_bytes=used_bytes,
            age_seconds=info["create_time"] and max(0.0, time.time() - info["create_time"]),
            ours=bool(info["uids"]) and info["uids"].real == os.getuid(),
            graphics=graphics,
            cpu_seconds=info["cpu_times"] and info["cpu_times"].user + info["cpu_times"].system,
        )
    return Process(pid, used_bytes=used_bytes, graphics=graphics)


def _pcie(card: Any) -> Pcie | None:
    """An idle card falls back to generation 1, so this takes the most that it and its slot allow."""
    generation = _query(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, card)
    width = _query(pynvml.nvmlDeviceGetCurrPcieLinkWidth, card)
    return Pcie(generation, width) if generation and width else None
