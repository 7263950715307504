"""The host's memory and cores, within its cgroup, and the CPU as a device."""

import contextlib
import math
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpuplan.planner.hardware.types import Device, Host, Speed
from gpuplan.units import MIB

# Library code that the first forward pass pages in, and the kernels and thread stacks it creates.
CPU_CONTEXT_BYTES = 32 * MIB
# Round figures for one server core; `gpuplan doctor` replaces them with measurements.
CORE_SPEED = Speed(bytes_per_second=8e9, flops=60e9)
MEMORY_CHANNEL_CORES = 12  # about this many cores use up a socket's bandwidth
RUNTIME_BYTES = 450 * MIB  # an idle worker: Python, torch and transformers

CGROUP_ROOT = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    """Where models are downloaded. transformers no longer reads TRANSFORMERS_CACHE, but clusters set it."""
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"):
        if os.environ.get(name):
            return _expanded(os.environ[name])
    return _expanded(os.environ.get("HF_HOME") or str(user_cache() / "huggingface")) / "hub"


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def _expanded(path: str) -> Path:
    """With `~` and `$NAME` expanded, as the Hub's client does."""
    return Path(os.path.expandvars(os.path.expanduser(path)))


def disk_free_bytes(folder: Path) -> int | None:
    """The free space of the file system where `folder` is, or would be made."""
    for existing in (folder.absolute(), *folder.absolute().parents):
        with contextlib.suppress(OSError):
            return shutil.disk_usage(existing).free
    return None


def read_host() -> Host:
    memory = psutil.virtual_memory()
    total_bytes = memory.total
    free_bytes = memory.available
    for limit_bytes, unused_bytes in (*cgroup_memory(CGROUP_ROOT, _read(Path("/proc/self/cgroup"))), *slurm_memory()):
        total_bytes = min(total_bytes, limit_bytes)
        free_bytes = min(free_bytes, unused_bytes)
    cache = cache_folder()
    return Host(
        total_bytes, free_bytes, str(cache), disk_free_bytes(cache), memory.total // 2, num_cores=len(usable_cores())
    )


def cgroup_memory(root: Path, membership: str) -> Iterator[tuple[int, int]]:
    """The limit of our cgroup and of each one above it, with what is left of it."""
    for folder in _cgroup_folders(root, membership, "memory"):
        limits = (_read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        limit = min(filter(str.isdigit, limits), key=int, default="")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
            # Cached files count as used, but the kernel gives them up before it kills anything.
            cached = sum(int(stat.get(f"total_{k}", stat.get(k, 0))) for k in ("inactive_file", "active_file"))
            yield int(limit), max(0, int(limit) - int(used) + cached)


def slurm_memory() -> Iterator[tuple[int, int]]:
    """What a Slurm job has asked for, with what is left of it. A site need not enforce that with a cgroup."""
    per_node, per_cpu, cpus = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if limit_bytes := (per_node or per_cpu * cpus) * MIB:
        own = psutil.Process()
        used_bytes = 0
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                used_bytes += memory.rss - getattr(memory, "shared", 0)
        yield limit_bytes, max(0, limit_bytes - used_bytes)


def _cgroup_folders(root: Path, membership: str, controller: str) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / folder for folder in (own, *own.parents))


def usable_cores() -> list[int]:
    """One hardware thread of each core that we may run on, and no more than the cgroup's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    by_core: dict[str, int] = {}
    for cpu in sorted(allowed):
        siblings = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        by_core.setdefault(siblings or str(cpu), cpu)
    cores = list(by_core.values())
    for folder in _cgroup_folders(CGROUP_ROOT, _read(Path("/proc/self/cgroup")), "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = cores[: math.ceil(int(quota) / int(period))]
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return cores[: int(threads)] if threads.isdigit() and int(threads) else cores


def cpu_model() -> tuple[str, set[str]]:
    """The processor's name and its instruction sets."""
    pairs = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines())
    about = {key.strip(): value.strip() for key, _, value in pairs}
    flags = (about.get("flags") or about.get("Features", "")).split()
    return about.get("model name") or platform.machine(), set(flags)


def cpu_devices(host: Host, count: int, budget_bytes: int | None, core_speed: Speed) -> tuple[Device, ...]:
    """The CPU as `count` devices, each with its own cores (shared, if there are too few) and memory."""
    name, flags = cpu_model()
    cores = usable_cores()
    cores_per_device = max(1, len(cores) // count)
    share = min(cores_per_device, len(cores) / count)
    speed = Speed(core_speed.bytes_per_second * min(share, MEMORY_CHANNEL_CORES / count), core_speed.flops * share)
    total_bytes = budget_bytes or host.total_bytes // count
    return tuple(
        Device(
            index=index,
            uuid=f"CPU-{index}",
            name=name,
            total_bytes=total_bytes,
            free_bytes=max(0, min(total_bytes, host.free_bytes // count - RUNTIME_BYTES)),
            speed=speed,
            context_bytes=CPU_CONTEXT_BYTES,
            bfloat16=bool(flags & {"avx512_bf16", "amx_bf16", "bf16"}),
            float16="amx_fp16" in flags,
            kind="cpu",
            cores=tuple(cores[(index * cores_per_device + n) % len(cores)] for n in range(cores_per_device)),
        )
        for index in range(count)
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
