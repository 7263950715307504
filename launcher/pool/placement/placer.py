"""Plan against the live machine: at the start, and again whenever a pool is short of replicas."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.ipc.commands import DEFAULT_POOL, PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Waiting
from gpuplan.launcher.pool.placement.reservations import Reservations, reservation_key
from gpuplan.launcher.sharing.board import LOCK_SECONDS, Board
from gpuplan.launcher.sharing.ledger import unasked
from gpuplan.launcher.sharing.queue import Queue
from gpuplan.planner.backends import VLLM
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import DType, ModelShape
from gpuplan.planner.offload import Part, distinct_bytes
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Placement, Plan, Replica, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.explain import holders
from gpuplan.planner.search.layouts import Search
from gpuplan.planner.search.options import naming_config_files, offered_devices
from gpuplan.planner.search.resizing import ReplicaSizes
from gpuplan.units import size

logger = logging.getLogger(__name__)

TakeSnapshot = Callable[[], Hardware]
SNAPSHOT_SECONDS = 2.0
PATIENCE_SECONDS = 30.0  # for which the board can hold up a run that has begun, and has no replica
MID_RUN_LOCK_SECONDS = 0.2  # replicas wait for rows meanwhile


class Pinned(Protocol):
    """A plan's precision, or a journal's."""

    @property
    def dtype(self) -> str: ...
    @property
    def method(self) -> str | None: ...
    @property
    def fp8_activations(self) -> bool: ...
    @property
    def fp8_cache(self) -> bool: ...


def with_precision(overrides: RuntimeOverrides, shape: ModelShape, precision: Pinned) -> RuntimeOverrides:
    """Pin a precision. A checkpoint that is stored quantized needs no quantization at load."""
    at_load = precision.method if precision.method and not shape.stored_quantization else "never"
    return replace(
        overrides,
        dtype=precision.dtype,
        quantize=at_load,
        fp8_activations=precision.fp8_activations,
        fp8_cache=precision.fp8_cache,
        on_trial=False,
    )


class Placer:
    """Makes one pool's plans, and reserves their memory against other runs.

    `constraints` are the user's, and never change. `overrides` are what the run has pinned or learnt since.
    """

    def __init__(
        self,
        shape: ModelShape,
        workload: Workload,
        constraints: Constraints,
        take_snapshot: TakeSnapshot,
        emit: Emit,
        overrides: RuntimeOverrides = NO_OVERRIDES,
        config: PoolConfig = DEFAULT_POOL,
        has_begun: bool = False,
    ) -> None:
        """A run `has_begun` if it has had a plan, for this model or an earlier one."""
        self.shape = shape
        self.workload = workload
        self.constraints = constraints
        self.overrides = overrides
        self.emit = emit
        self._take_snapshot = take_snapshot
        with naming_config_files(constraints):
            self._offered_uuids = {device.uuid for device in offered_devices(take_snapshot(), constraints.devices)}
        self._failed_paths: set[str] = set()  # in this run
        self._config = config
        self._loaded: Sequence[Placement] = ()  # whose weights are in the pool's host copy
        self._has_begun = has_begun
        self._stalled_at: float | None = None  # since when it has had no replica, and no plan for one
        self.heeds_asks = config.heeds_others
        self.board = Board()
        self.reservations = Reservations(self.board)
        self._queue = Queue(self.board)

    def hardware(self) -> Hardware:
        """The machine as it is now. A driver that has stopped answering offers no device."""
        try:
            return self._take_snapshot()
        except GpuplanError:
            return Hardware(())

    def learn(self, generate_because: str | None, links_through_host: bool) -> None:
        """Keep what a fault has shown, for later plans."""
        self.overrides = replace(
            self.overrides,
            generate_because=generate_because or self.overrides.generate_because,
            links_through_host=links_through_host or self.overrides.links_through_host,
        )

    def end_trial(self, dtype: DType) -> None:
        """Pin the dtype that an encoder's trial of float16 has led to."""
        self.overrides = replace(self.overrides, dtype=dtype, on_trial=False)

    def leave_vllm(self) -> None:
        """Plan on our own engines from now on. They may need host memory where vLLM did not."""
        self.overrides = replace(self.overrides, on_vllm=False, offload=None)

    def hold_host_weights(self, loaded: Sequence[Placement], loading: Sequence[Placement]) -> None:
        """Tell other runs what these placements pin, and are about to take, of the host's memory."""
        self._loaded = loaded
        on_cards = [placement for placement in (*loaded, *loading) if placement.device.kind == "cuda"]
        pinned_bytes = distinct_bytes(part for placement in on_cards for part in placement.offload.pinned)
        self.reservations.set_host_weights(pinned_bytes, distinct_bytes(_parts(on_cards) - _parts(loaded)))

    def leave_out(self, paths: Iterable[str]) -> None:
        """Plan without these fast paths from now on, on every device: a replica may come back on another."""
        self._failed_paths.update(paths)

    def first(self, wait: bool, why: str = "") -> Plan:
        """Make the first plan, reserve its memory, and pin its precision. Raises `DoesNotFit`.

        With `wait`, it waits for the precision that the machine would give if it were empty, if there is one.
        """
        ideal = self._plan_if_empty() if wait else None
        if ideal and ideal.fits:
            self._pin(ideal)
        takes_turns = self._config.heeds_others and not self._has_begun
        is_queued = takes_turns and self._config.wait and bool(ideal and ideal.fits)
        announced = False
        try:
            while True:
                with self.board.locked():
                    hardware = self._open_to_this_run(self._take_snapshot())
                    plan = self._plan_in_turn(hardware, is_queued) if takes_turns else self._plan_all(hardware)
                    self.reserve(_budgets(plan))
                    self.hold_host_weights((), plan.placements)
                    if ideal and ideal.fits and takes_turns and not plan.fits:
                        is_queued = True
                        needs = [n_bytes for _, n_bytes in _budgets(ideal)][: self._fewest_devices(ideal)]
                        self._queue.join(sorted(self._offered_uuids), needs, self.constraints.idle_only)
                if plan.fits:
                    self._pin(plan)
                    self.overrides = replace(self.overrides, on_vllm=plan.backend == VLLM)
                    self._has_begun, self._stalled_at = True, None
                    return plan
                if not (ideal and ideal.fits):
                    raise DoesNotFit(f"{plan.refusal}\n  {why}".rstrip())
                if not announced:
                    self.emit(Waiting(self.waiting_text(why)))
                    announced = True
                self._stalled_at = self._stalled_at or time.monotonic()
                time.sleep(SNAPSHOT_SECONDS)
        finally:
            self._queue.leave()

    def more(
        self,
        usable: Callable[[Device], bool],
        running: Collection[int],
        rows: int | None,
        reserved: Iterable[tuple[Device, int]],
        *,
        num_replicas: int | None = None,
        behind_queue: bool = False,
    ) -> Plan | None:
        """Plan further replicas in the pinned precision, and reserve their memory. None if none fits.

        `running` has the number of devices of each replica that there is, and `reserved` their reservations.
        `num_replicas` overrules the number that the flags leave.
        """
        left = replace(self.constraints, devices=None)  # of the user's allowance
        if left.max_gpus:
            left = replace(left, max_gpus=left.max_gpus - sum(running))
        counts: Sequence[int | None] = range(left.replicas - len(running), 0, -1) if left.replicas else [None]
        self._stalled_at = None if running else self._stalled_at or time.monotonic()
        with self.board.locked(MID_RUN_LOCK_SECONDS if running else LOCK_SECONDS):
            hardware = self._open_to_this_run(self.hardware())
            if behind_queue and self._config.heeds_others:
                hardware = self._queue.behind_others(hardware)
            hardware = replace(hardware, devices=tuple(filter(usable, self.offered(hardware))))
            if not hardware.devices or left.max_gpus == 0:
                return None
            for replicas in [num_replicas] if num_replicas else counts:
                try:
                    plan = self._plan(hardware, replace(self.workload, rows=rows), replace(left, replicas=replicas))
                except BadInput:  # too few devices are left for the layout
                    continue
                if plan.fits:
                    self.reserve([*reserved, *_budgets(plan)])
                    self.hold_host_weights(self._loaded, plan.placements)
                    self._stalled_at = None
                    return plan
        return None

    def unpromised(self, hardware: Hardware) -> Hardware:
        """The machine, less what other runs are about to take, and what is kept for askers."""
        hardware = self.reservations.subtracted_from(hardware)
        return unasked(hardware, self.board) if self.heeds_asks else hardware

    def sizes_of(self, plan: Plan, replica: Replica) -> ReplicaSizes:
        constraints = replace(self.constraints, engine=plan.backend.name)
        search = Search(plan.shape, Hardware(()), plan.workload, constraints, self.overrides)
        return ReplicaSizes(search.fitter(plan.precision, replica.tensor), replica)

    def reserve(self, amounts: Iterable[tuple[Device, int]]) -> None:
        """Replace this run's reservations."""
        totals: Counter[str] = Counter()
        for device, n_bytes in amounts:
            totals[reservation_key(device)] += n_bytes
        self.reservations.set(totals)

    def could_ever_fit(self, without: Collection[str]) -> bool:
        """True if the model would fit once everyone else had left, without the devices of these UUIDs."""
        try:
            return self._plan_if_empty(without).fits
        except BadInput:
            return False

    def waiting_text(self, why: str = "") -> str:
        pinned = self.overrides
        precision = pinned.dtype if pinned.quantize == "never" else pinned.quantize
        first_line = f"Waiting until {self.shape.name} fits in {precision}. {why}".rstrip()
        ahead = [f"Ahead in the queue: {waiter.label}" for waiter in self._queue.ahead]
        return "\n  ".join([first_line, *holders(self.offered(self.unpromised(self.hardware()))), *ahead])

    def offered(self, hardware: Hardware) -> list[Device]:
        return [device for device in hardware.devices if device.uuid in self._offered_uuids]

    def _open_to_this_run(self, hardware: Hardware) -> Hardware:
        """What it may plan on. Anyone can write on the board, so that holds up a run that has begun only briefly."""
        has_stalled = self._stalled_at is not None and time.monotonic() > self._stalled_at + PATIENCE_SECONDS
        if has_stalled and self._has_begun and not self._config.give_way:
            return hardware
        return self.unpromised(hardware)

    def _plan_in_turn(self, hardware: Hardware, is_queued: bool) -> Plan:
        """Plan so as to delay no run that waits. If that costs precision, a run that has not queued goes ahead."""
        behind = self._queue.behind_others(hardware)
        plan = self._plan_all(behind)
        if is_queued or behind == hardware:
            return plan
        ahead = self._plan_all(hardware)
        if plan.fits and (plan.precision, _offloads(plan)) == (ahead.precision, _offloads(ahead)):
            return plan
        if ahead.fits:
            waiters = ", ".join(waiter.label for waiter in self._queue.ahead)
            self.emit(Notice(f"Starting ahead of the runs that wait: {waiters}. With --wait, it would take its turn."))
        return ahead

    def _fewest_devices(self, plan: Plan) -> int:
        """How many of a plan's devices the run needs in order to start."""
        return len(plan.placements if self.constraints.replicas else plan.replicas[0].placements)

    def _plan_all(self, hardware: Hardware) -> Plan:
        return self._plan(hardware, self.workload, self.constraints)

    def _plan(self, hardware: Hardware, workload: Workload, constraints: Constraints) -> Plan:
        hardware = replace(hardware, devices=tuple(map(self._with_failed_paths, hardware.devices)))
        if hardware.host and self._loaded:  # a further replica shares them
            free_bytes = hardware.host.free_bytes + distinct_bytes(_parts(self._loaded))
            hardware = replace(hardware, host=replace(hardware.host, free_bytes=free_bytes))
        plan = make_plan(self.shape, hardware, workload, constraints, self.overrides)
        free = ", ".join(f"{size(device.free_bytes)} on {device.label}" for device in hardware.devices)
        logger.debug("planned %s for %s, with %s free and %s", plan.layout, workload, free, self.overrides)
        return plan

    def _with_failed_paths(self, device: Device) -> Device:
        return replace(device, failed_paths=tuple(sorted(self._failed_paths.union(device.failed_paths))))

    def _plan_if_empty(self, without: Collection[str] = ()) -> Plan:
        hardware = self.hardware()
        devices = tuple(device.emptied() for device in self.offered(hardware) if device.uuid not in without)
        constraints = replace(self.constraints, devices=None)
        if without:  # fewer replicas will do
            constraints = replace(constraints, replicas=None)
        return self._plan(replace(hardware, devices=devices), self.workload, constraints)

    def _pin(self, plan: Plan) -> None:
        """From here on, a neighbour can make the job wait, but never change its precision or make it offload."""
        offloads = self.overrides.offload or _offloads(plan)
        pinned = with_precision(self.overrides, plan.shape, plan.precision)
        self.overrides = replace(pinned, offload=offloads, on_trial=plan.precision.on_trial)


def _offloads(plan: Plan) -> bool:
    return any(replica.offloads for replica in plan.replicas)


def _parts(placements: Iterable[Placement]) -> set[Part]:
    return {part for placement in placements for part in placement.offload.parts}


def _budgets(plan: Plan) -> list[tuple[Device, int]]:
    return [(placement.device, placement.footprint.budget_bytes) for placement in plan.placements]
