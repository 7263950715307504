"""A worker's memory budget: keeping to it, and measuring the peak."""

import contextlib
import ctypes
import re
import resource
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import add
from pathlib import Path

import psutil
import torch

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.messages import Assignment, BudgetRaised
from gpuplan.launcher.sharing.board import Board
from gpuplan.launcher.sharing.ledger import less_asks, read_asks
from gpuplan.planner.cost.sizing import SIZING
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.host import read_host
from gpuplan.planner.hardware.types import MIN_HIDDEN_BYTES, Device, headroom_beside
from gpuplan.planner.plan import Constraints, Placement
from gpuplan.units import MIB, size

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Address space that holds no memory: holes in the heap, and for each thread its stack and kernel buffers.
_UNTOUCHED_BYTES = 192 * MIB
_UNTOUCHED_BYTES_PER_THREAD = 32 * MIB


class Allowance:
    """How far a budget may be lifted: within the flags, and leaving what is kept for neighbours and askers."""

    def __init__(self, constraints: Constraints, heeds_asks: bool) -> None:
        self._constraints = constraints
        self._heeds_asks = heeds_asks

    def on_offer(self, planned: Device, held_bytes: int, free_bytes: int) -> int:
        """For a worker that holds this much of a device, on which that much is free now."""
        planned_bytes = planned.free_bytes + planned.kept_bytes
        device = replace(planned, free_bytes=min(planned_bytes, held_bytes + free_bytes))
        grown_bytes = planned_bytes - device.free_bytes
        if device.kind == "cuda" and grown_bytes >= MIN_HIDDEN_BYTES:
            device = replace(device, headroom_bytes=headroom_beside(planned.others_bytes + grown_bytes))
        if self._heeds_asks:
            device = less_asks(device, read_asks(Board()))
        return self._constraints.offered_bytes(device)


class CudaBudget:
    """Caps torch's allocator on each of a worker's cards."""

    def __init__(
        self,
        ordinals: Sequence[int],
        placements: Sequence[Placement],
        budgets_bytes: Sequence[int],
        allowance: Allowance,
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
        self._planned = [placement.device for placement in placements]
        self._allowance = allowance
        self._cap(budgets_bytes)

    def finish_loading(self) -> None:
        torch.cuda.empty_cache()

    def check(self) -> None:
        """The allocator itself refuses to pass the budget."""

    def raise_budget(self) -> BudgetRaised | None:
        """Lift the caps to what is on offer now. None if that is no more, as when a neighbour has filled the card."""
        before = self._budgets_bytes
        budgets = []
        for i, held_bytes in enumerate(self.held_bytes()):
            free_bytes, _ = torch.cuda.mem_get_info(self.devices[i])
            on_offer = self._allowance.on_offer(self._planned[i], held_bytes, free_bytes)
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

    def held_bytes(self) -> tuple[int, ...]:
        return tuple(map(add, self.reserved_bytes(), self.outside_bytes))

    def resize(self, budgets_bytes: Sequence[int]) -> None:
        """Give what has been freed back to the driver, and keep to new budgets."""
        for device in self.devices:
            torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        self._cap(budgets_bytes)

    def _cap(self, budgets_bytes: Sequence[int]) -> None:
        self._budgets_bytes = list(budgets_bytes)
        for device, budget, outside in zip(self.devices, budgets_bytes, self.outside_bytes, strict=True):
            total_bytes = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, (budget - outside) / total_bytes), device)


class CpuBudget:
    """Counts what the process holds beyond what it held when this was made, mapped weights included."""

    def __init__(
        self, placements: Sequence[Placement], budgets_bytes: Sequence[int], allowance: Allowance, is_encoder: bool
    ) -> None:
        self.devices = [torch.device("cpu")] * len(placements)
        self._planned = [placement.device for placement in placements]
        self._allowance = allowance
        self._data_limit: int | None = None  # the address-space limit, where this has set it
        self.budget_bytes = sum(budgets_bytes)
        self._has_accelerate = any(part.kind == "layer" for one in placements for part in one.offload.parts)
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
        # Not if accelerate offloads. It makes new parameters in the middle of each layer, and they split the holes
        # that its activations leave. The heap would grow by a few of those for every layer of a step.
        if not self._has_accelerate:
            _mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
            _mallopt(_M_TRIM_THRESHOLD, 512 * MIB)
        self._limit_data()

    def resize(self, budgets_bytes: Sequence[int]) -> None:
        """Give what has been freed back to the system, and keep to new budgets."""
        _trim()
        self._trim_above_bytes = self._trim_above_bytes * sum(budgets_bytes) // self.budget_bytes
        self.budget_bytes = sum(budgets_bytes)
        self._limit_data()

    def _limit_data(self) -> None:
        """Have the system refuse address space far beyond the budget, unless someone else's limit is lower."""
        if data_bytes := _proc_status_bytes("VmData"):
            limit = data_bytes + self.budget_bytes - self._held_bytes() + _UNTOUCHED_BYTES
            limit += torch.get_num_threads() * _UNTOUCHED_BYTES_PER_THREAD
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if hard != resource.RLIM_INFINITY:
                limit = min(limit, hard)
            if soft in (resource.RLIM_INFINITY, self._data_limit) or limit < soft:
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
        free_bytes = read_host().free_bytes // len(self._planned)
        holdings = zip(self._planned, self.held_bytes(), strict=True)
        after = sum(self._allowance.on_offer(device, held_bytes, free_bytes) for device, held_bytes in holdings)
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

    def held_bytes(self) -> tuple[int, ...]:
        held_bytes = max(0, self._held_bytes())
        return tuple(int(held_bytes * share) for share in self.shares)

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

    def resize(self, budgets_bytes: Sequence[int]) -> None:
        raise NotImplementedError("vLLM's KV cache has one size")

    def held_bytes(self) -> tuple[int, ...]:
        return self.peak_bytes()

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
    allowance = Allowance(assignment.constraints, assignment.heeds_asks)
    if placements[0].device.kind == "cpu":
        return CpuBudget(placements, budgets, allowance, not assignment.shape.generates)
    visible = list(dict.fromkeys(device.uuid for device in assignment.replica.devices))
    ordinals = [visible.index(placement.device.uuid) for placement in placements]
    return CudaBudget(ordinals, placements, budgets, allowance)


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
