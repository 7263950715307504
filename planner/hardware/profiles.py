"""Machines described in a file or by a name such as `8xa100-40gb`, to plan for without having them."""

import re
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gpuplan.errors import BadInput, nearest
from gpuplan.planner.hardware import gpu_specs, host
from gpuplan.planner.hardware.types import (
    NODE_CARDS,
    ComputeMode,
    Device,
    DeviceKind,
    Hardware,
    Host,
    Link,
    Pcie,
    Process,
    Speed,
)
from gpuplan.units import GIB, parse_bytes
from gpuplan.yamlfile import read_yaml, validate

VERSION = 1
RESERVED_SHARE = 0.01  # by the driver: an idle 47.99 GiB card offers 47.51 GiB
SIZE_SHORTFALL = 0.02  # of what a card offers, against the size in its name
MIN_ASSUMED_HOST_BYTES = 128 * GIB  # beside cards that are named alone, or twice their memory if that is more

Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Process(_Entry):
    pid: int
    used: Bytes | None = None
    user: str | None = None
    command: str | None = None
    graphics: bool = False


class _Device(_Entry):
    gpu: str
    count: int = Field(default=1, ge=1, le=256)
    index: int | None = Field(None, ge=0)
    memory: Annotated[Bytes, Field(gt=0)] | None = None
    free: Bytes | None = None
    reserved: Bytes | None = None
    processes: list[_Process] = []
    utilization: int | None = Field(None, ge=0, le=100)
    compute_mode: ComputeMode = "default"
    capability: str | None = Field(None, pattern=r"^[0-9]{1,3}(\.[0-9])?$")
    bandwidth_gb_s: Rate | None = None
    tflops: Rate | None = None
    pcie: str | None = Field(None, pattern=r"^[1-9]x[1-9][0-9]?$")
    mig_slice: int | None = None
    kind: DeviceKind = "cuda"
    bfloat16: bool | None = None


class _Profile(_Entry):
    version: int
    devices: list[_Device] = Field(min_length=1)
    nvlink: list[list[int]] | None = None
    host_memory: Bytes | None = None


def servers() -> dict[str, Path]:
    """The bundled profiles, by name."""
    folder = Path(str(resources.files("gpuplan.profiles"))) / "servers"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_profile(name: str) -> Hardware:
    """The machine that `--hardware` names: a file, a bundled server, or cards such as `2xt4+a10` or `2x24GB`."""
    path = Path(name) if Path(name).is_file() else servers().get(name)
    if path is None and name.endswith((".yaml", ".yml")):
        path = Path(name)
    data = read_yaml(path, "hardware profile") if path else _shorthand(name)
    if isinstance(data, dict) and str(data.get("version") or VERSION) != str(VERSION):
        raise BadInput(f"{name} is a version {data['version']} profile; this gpuplan reads version {VERSION}.")
    profile = validate(_Profile, data, name)
    if path:
        return _hardware(profile)
    if len(profile.devices) > 1:
        return _with_usual_host(_hardware(profile))
    cards = profile.devices[0]
    more = cards.model_copy(update={"count": max(cards.count, NODE_CARDS)})
    hardware = _with_usual_host(_hardware(profile))
    return replace(hardware, larger=replace(_hardware(_Profile(version=VERSION, devices=[more])), host=hardware.host))


def _with_usual_host(hardware: Hardware) -> Hardware:
    memory = max(MIN_ASSUMED_HOST_BYTES, 2 * sum(device.total_bytes for device in hardware.devices))
    return replace(hardware, host=Host(memory, memory, pinnable_bytes=memory // 2, is_assumed=True))


def _shorthand(name: str) -> dict[str, Any]:
    entries = []
    for part in re.split(r"[+,]", name):
        counted = re.fullmatch(r"(\d+)x(.+)", part.strip(), re.IGNORECASE)
        entry = {"gpu": counted[2], "count": counted[1]} if counted else {"gpu": part.strip()}
        if sized := re.fullmatch(r"(\d+(?:\.\d+)?) ?g(?:i?b)?", entry["gpu"], re.IGNORECASE):  # a card's GB are GiB
            entry |= {"memory": f"{float(sized[1]) * (1 - SIZE_SHORTFALL)}GiB", "capability": "8.6"}
        entries.append(entry)
    if len(entries) == 1 and entries[0].keys() == {"gpu"} and not gpu_specs.find_card(name):
        known = [*servers(), *(card.name for card in gpu_specs.cards())]
        raise BadInput(f"--hardware {name} is no file, server or card. {nearest(name, known)}")
    return {"version": VERSION, "devices": entries}


def _hardware(profile: _Profile) -> Hardware:
    devices: list[Device] = []
    for entry in profile.devices:
        next_index = devices[-1].index + 1 if devices else 0
        first = next_index if entry.index is None else entry.index
        devices += [_device(entry, first + n, len(devices) + n) for n in range(entry.count)]
    if len({device.number for device in devices}) < len(devices):
        raise BadInput("the profile gives two devices the same `index`.")
    whole = [device for device in devices if device.kind == "cuda" and device.mig_slice is None]
    groups = profile.nvlink
    if groups is None:
        groups = [[d.index for d in whole if (card := gpu_specs.find_card(d.name)) and card.nvlink]]
    links = {
        frozenset((one.uuid, other.uuid)): Link(
            "nvlink" if any(one.index in group and other.index in group for group in groups) else "pcie"
        )
        for i, one in enumerate(whole)
        for other in whole[:i]
    }
    memory = profile.host_memory
    return Hardware(tuple(devices), Host(memory, memory, pinnable_bytes=memory // 2) if memory else None, links)


def _device(entry: _Device, index: int, position: int) -> Device:
    """One device of a profile. What the entry leaves out comes from the card's data sheet."""
    card = gpu_specs.find_card(entry.gpu) if entry.memory else gpu_specs.card_named(entry.gpu)
    total_bytes = entry.memory or (card.total_bytes if card else 0)
    reserved_bytes = entry.reserved
    if reserved_bytes is None:
        reserved_bytes = 0 if entry.memory or entry.free is not None else int(total_bytes * RESERVED_SHARE)
    free_bytes = entry.free
    if free_bytes is None:
        free_bytes = max(0, total_bytes - reserved_bytes - sum(p.used or 0 for p in entry.processes))
    if free_bytes > total_bytes:
        raise BadInput(f"the profile gives {entry.gpu} more `free` than it has `memory`.")
    capability = card.capability if card else None
    if entry.capability:
        capability = gpu_specs.parse_capability(entry.capability)
    usual = card.speed if card else gpu_specs.unlisted_speed(entry.bandwidth_gb_s and entry.bandwidth_gb_s * 1e9)
    return Device(
        index=index,
        uuid=f"profile-{position}",
        name=entry.gpu,
        kind=entry.kind,
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        reserved_bytes=reserved_bytes,
        speed=Speed(
            entry.bandwidth_gb_s * 1e9 if entry.bandwidth_gb_s else usual.bytes_per_second,
            entry.tflops * 1e12 if entry.tflops else usual.flops,
        ),
        context_bytes=gpu_specs.context_bytes(capability) if entry.kind == "cuda" else host.CPU_CONTEXT_BYTES,
        bfloat16=gpu_specs.native_bfloat16(capability) if entry.bfloat16 is None else entry.bfloat16,
        float16=entry.kind == "cuda",
        capability=capability,
        processes=tuple(Process(p.pid, p.user, p.command, p.used, graphics=p.graphics) for p in entry.processes),
        utilization_percent=entry.utilization,
        compute_mode=entry.compute_mode,
        mig_slice=entry.mig_slice,
        pcie=Pcie(*map(int, entry.pcie.split("x"))) if entry.pcie else None,
    )


def save_profile(hardware: Hardware, path: Path) -> None:
    """Write a machine as a profile.

    Command lines are left out: they can hold tokens, and a profile is made to be passed on.
    """
    devices = hardware.devices
    profile = _Profile(
        version=VERSION,
        devices=[
            _Device(
                gpu=d.name,
                index=d.index,
                kind=d.kind,
                memory=d.total_bytes,
                free=d.free_bytes,
                reserved=d.reserved_bytes,
                processes=[
                    _Process(pid=p.pid, user=p.user, used=p.used_bytes, graphics=p.graphics) for p in d.processes
                ],
                utilization=d.utilization_percent,
                compute_mode=d.compute_mode,
                capability=d.capability and "{}.{}".format(*d.capability),
                bandwidth_gb_s=d.speed.bytes_per_second / 1e9,
                tflops=d.speed.flops / 1e12,
                pcie=f"{d.pcie.generation}x{d.pcie.width}" if d.pcie else None,
                mig_slice=d.mig_slice,
                bfloat16=d.bfloat16,
            )
            for d in devices
        ],
        nvlink=[[a.index, b.index] for i, b in enumerate(devices) for a in devices[:i] if hardware.nvlinked([a, b])],
        host_memory=hardware.host.free_bytes if hardware.host else None,
    )
    text = yaml.safe_dump(profile.model_dump(exclude_defaults=True), sort_keys=False, default_flow_style=None)
    try:
        path.write_text(text)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}.") from None
