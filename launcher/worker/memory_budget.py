"""A worker's memory budget: keeping to it, and measuring the peak."""

import contextlib
import ctypes
import re
import resource
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.messages import Assignment, BudgetRaised
from gpuplan.planner.cost.sizing import SIZING
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.host import read_host
from gpuplan.planner.plan import Constraints, Placement
from gpuplan.units import MIB, size

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Address space that holds no memory: holes in the heap, and for each thread its stack and kernel buffers.
_UNTOUCHED_BYTES = 192 * MIB
_UNTOUCHED_BYTES_PER_THREAD = 32 * MIB


class CudaBudget:
    """Caps torch's allocator on each of a worker's cards."""

    def __init__(
        self,
        ordinals: Sequence[int],
        placements: Sequence[Placement],
        budgets_bytes: Sequence[int],
        constraints: Constraints,
    ) -> None:
        if not torch.cuda.is_available():
            raise GpuplanError(
                f"torch {torch.__version__} cannot start CUDA. Run `gpuplan doctor`, or use `--devices cpu`."
            )
        self.devices = [torch.device("cuda", ordinal) for ordinal in ordinals]
        torch.cuda.set_device(self.devices[0])  # before anything opens a context on the first card
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for every new shape
        # Context and NCCL buffers lie outside torch's allocator, which can neither cap nor count them.
        self.outside_bytes = [placement.footprint.runtime_bytes for placement in placements]
        self._offered_bytes = [constraints.offered_bytes(placement.device) for placement in placements]
        self._reserve_bytes = constraints.reserve_bytes
        self._cap(budgets_bytes)

    def finish_loading(self) -> None:
        torch.cuda.empty_cache()

    def check(self) -> None:
        """The allocator itself refuses to pass the budget."""

    def raise_budget(self) -> BudgetRaised | None:
        """Lift the caps to what is on offer now. None if that is no more, as when a neighbour has filled the card."""
        before = self._budgets_bytes
        budgets = []
        for i, device in enumerate(self.devices):
            held_bytes = torch.cuda.memory_reserved(device) + self.outside_bytes[i]
            free_bytes, _ = torch.cuda.mem_get_info(device)
            on_offer = min(self._offered_bytes[i], held_bytes + free_bytes - self._reserve_bytes)
            worthwhile = on_offer > before[i] + SIZING["cuda"].margin_bytes
            budgets.append(on_offer if worthwhile else before[i])
        if budgets == before:
            return None
        self._cap(budgets)
        return BudgetRaised(sum(before), sum(budgets))

    def peak_bytes(self) -> tuple[int, ...]:
        return tuple(
            torch.cuda.max_memory_reserved(d) + n for d, n in zip(self.devices, self.outside_bytes, strict=True)
        )

    def reserved_bytes(self) -> tuple[int, ...]:
        return tuple(map(torch.cuda.memory_reserved, self.devices))

    def _cap(self, budgets_bytes: Sequence[int]) -> None:
        self._budgets_bytes = list(budgets_bytes)
        for device, budget, outside in zip(self.devices, budgets_bytes, self.outside_bytes, strict=True):
            total_bytes = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, (budget - outside) / total_bytes), device)


class CpuBudget:
    """Counts what the process holds beyond what it held when this was made, mapped weights included."""

    def __init__(
        self, placements: Sequence[Placement], budgets_bytes: Sequence[int], constraints: Constraints, is_encoder: bool
    ) -> None:
        self.devices = [torch.device("cpu")] * len(placements)
        self._offered_bytes = sum(constraints.offered_bytes(placement.device) for placement in placements)
        self._reserve_bytes = constraints.reserve_bytes
        self._data_limit: int | None = None  # the address-space limit, where this has set it
        self.budget_bytes = sum(budgets_bytes)
        self._offloads = any(placement.offloaded for placement in placements)
        peaks = [placement.footprint.peak_bytes for placement in placements]
        self._trim_above_bytes = sum(peaks)
        if is_encoder:  # each step's shapes are new, so it would not fit into the holes that the last one left
            self._trim_above_bytes -= sum(placement.footprint.overhead_bytes for placement in placements)
        self.shares = [peak / sum(peaks) for peak in peaks]  # one process cannot tell its devices apart
        _mallopt(_M_MMAP_THRESHOLD, MIB // 4)  # whatever loading frees goes straight back to the system
        _trim()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # restarts the kernel's high-water mark
        self._process = psutil.Process()
        self.idle_bytes = int(self._process.memory_info().rss)

    def finish_loading(self) -> None:
        _trim()
        peak = sum(self.peak_bytes())
        if peak > self.budget_bytes:
            raise MemoryError(f"loading took {size(peak)} of a budget of {size(self.budget_bytes)}")
        # From here on, freed activations are kept: faulting their pages in again costs a fifth of a step.
        # Not with offloading. accelerate makes new parameters in the middle of each layer, and they split the holes
        # that its activations leave. The heap would grow by a few of those for every layer of a step.
        if not self._offloads:
            _mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
            _mallopt(_M_TRIM_THRESHOLD, 512 * MIB)
        if data_bytes := _proc_status_bytes("VmData"):
            limit = data_bytes + self.budget_bytes - self._held_bytes() + _UNTOUCHED_BYTES
            limit += torch.get_num_threads() * _UNTOUCHED_BYTES_PER_THREAD
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
                self._data_limit = limit

    def check(self) -> None:
        """Raise `MemoryError` if over budget. Linux cannot cap resident memory, so this is called between steps."""
        if self._held_bytes() > self._trim_above_bytes:
            _trim()
            held = self._held_bytes()
            if held > self.budget_bytes:
                raise MemoryError(f"the worker holds {size(held)} of a budget of {size(self.budget_bytes)}")

    def raise_budget(self) -> BudgetRaised | None:
        """Lift the budget to what is on offer now. None if that is no more, or if the limit is someone else's."""
        before = self.budget_bytes
        after = min(self._offered_bytes, self._held_bytes() + read_host().free_bytes - self._reserve_bytes)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if after <= before + SIZING["cpu"].margin_bytes or soft != self._data_limit:
            return None
        self.budget_bytes = after
        self._data_limit = soft + after - before
        if hard != resource.RLIM_INFINITY:
            self._data_limit = min(self._data_limit, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (self._data_limit, hard))
        return BudgetRaised(before, after)

    def reserved_bytes(self) -> tuple[int, ...]:
        return ()

    def _held_bytes(self) -> int:
        return int(self._process.memory_info().rss) - self.idle_bytes

    def peak_bytes(self) -> tuple[int, ...]:
        peak = (_proc_status_bytes("VmHWM") or self._process.memory_info().rss) - self.idle_bytes
        return tuple(int(peak * share) for share in self.shares)


class VllmBudget:
    """vLLM keeps to the sizes that it is given, partly in processes of its own. So its memory is only watched."""

    def __init__(self, placements: Sequence[Placement]) -> None:
        self.devices = [torch.device(placement.device.kind) for placement in placements]
        self._planned = [placement.device for placement in placements]
        self._peaks = [0] * len(placements)
        self._idle_bytes = psutil.Process().memory_info().rss
        self._next_poll_at = 0.0

    def finish_loading(self) -> None:
        pass

    def check(self) -> None:
        pass

    def raise_budget(self) -> None:
        pass

    def reserved_bytes(self) -> tuple[int, ...]:
        return ()

    def peak_bytes(self) -> tuple[int, ...]:
        if time.monotonic() >= self._next_poll_at:
            self._next_poll_at = time.monotonic() + 2
            with contextlib.suppress(psutil.Error, GpuplanError):
                self._peaks = list(map(max, self._peaks, self._held_bytes()))
        return tuple(self._peaks)

    def _held_bytes(self) -> list[int]:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        if self.devices[0].type == "cpu":
            held = sum(process.memory_info().rss for process in family) - self._idle_bytes
            return [held // len(self.devices)] * len(self.devices)
        pids = {process.pid for process in family}
        cards = {card.uuid: card.processes for card in snapshot().devices}
        return [sum(p.used_bytes or 0 for p in cards.get(d.uuid, ()) if p.pid in pids) for d in self._planned]


def open_budget(assignment: Assignment, rank: int) -> CudaBudget | CpuBudget | VllmBudget:
    """Start counting this rank's memory, and capping it where that is possible."""
    placements = assignment.placements(rank)
    if assignment.backend.manages_memory:
        return VllmBudget(placements)
    budgets = assignment.budgets_bytes[rank : rank + len(placements)]
    if placements[0].device.kind == "cpu":
        return CpuBudget(placements, budgets, assignment.constraints, not assignment.shape.generates)
    visible = list(dict.fromkeys(device.uuid for device in assignment.replica.devices))
    ordinals = [visible.index(placement.device.uuid) for placement in placements]
    return CudaBudget(ordinals, placements, budgets, assignment.constraints)


def _proc_status_bytes(field: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return None


def _mallopt(parameter: int, value: int) -> None:
    with contextlib.suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).mallopt(parameter, value)


def _trim() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
