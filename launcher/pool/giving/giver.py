"""Decide how a pool gives way to askers and to neighbours that grow, and when it grows back."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Recovery, RecoveryKind
from gpuplan.launcher.pool.autoscaler import is_idle
from gpuplan.launcher.pool.contention import Neighbours
from gpuplan.launcher.pool.giving.pacing import Pacing
from gpuplan.launcher.pool.giving.tenancy import Tenancy
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.launcher.sharing.board import Post
from gpuplan.launcher.sharing.entries import Holding, Offer
from gpuplan.launcher.sharing.ledger import Ledger, read_asks, read_ledgers
from gpuplan.launcher.sharing.queue import read_waiters
from gpuplan.planner.hardware.types import MIN_HIDDEN_BYTES, Device, Hardware
from gpuplan.planner.plan import BatchLimits, Plan
from gpuplan.units import MIB, count, size

LOOK_SECONDS = 0.25  # between two looks at the asks
NOTABLE_BYTES = 256 * MIB  # a neighbour that takes less of its headroom changes nothing
NOTABLE_GROWTH = 1.25  # of the batch: less does not repay emptying the cache, unless it is all that was given
RESTART_GROWTH = 2  # of the batch: less does not repay starting vLLM again
MOVE_AGAIN_SECONDS = 60.0  # after a move for which no plan was found
OWN = ""  # this pool's holding in a ledger, if it has no offer on the board


@dataclass(frozen=True)
class _Verdict:
    """What one device allows a replica."""

    share_bytes: int  # 0: it should leave
    cause: str | None = None  # who wants its memory now, in words
    is_asked: bool = False


class Giver:
    """Owns a pool's offer on the board, and its replicas' sizes. It runs on the pool's thread.

    A replica's cache shrinks first. Then the replica leaves, if another is ready, or else once one has been started on
    other cards. So some replica always works, unless the user chose `--give-way`.
    """

    def __init__(
        self,
        placer: Placer,
        config: PoolConfig,
        neighbours: Neighbours,
        move: Callable[[ReplicaHandle], bool],
        emit: Emit,
    ) -> None:
        """`move` starts a replica's successor on idle cards, and says whether it could."""
        self._placer = placer
        self._config = config
        self._neighbours = neighbours
        self._move = move
        self._emit = emit
        self._post = Post(placer.board)
        self._since = time.time()
        self._at_start = {device.uuid: device for device in placer.hardware().devices}
        self._tenancies: dict[ReplicaHandle, Tenancy] = {}
        self._longest_tokens = 0
        self._pacing = Pacing()
        self._asked: list[tuple[str, int]] = []  # each live ask's device and size
        self._look_at = 0.0
        self._move_at = 0.0
        self._vacated: set[str] = set()
        self._restarted_for: dict[str, list[tuple[str, int]]] = {}  # the asks at each replica's last restart, by label
        self._wishes: dict[ReplicaHandle, bool] = {}  # True for more memory, False for less, as of the last review
        self.has_news = True

    def add(self, replica: ReplicaHandle, plan: Plan) -> None:
        self._tenancies[replica] = Tenancy(replica, self._placer.sizes_of(plan, replica.assignment.replica))
        if self._placer.workload.rows is None:  # it may be sent any row that its context holds
            self.expect(plan.shape.context_tokens or replica.batch.kv_tokens)
        self.has_news = True

    def remove(self, replica: ReplicaHandle) -> None:
        del self._tenancies[replica]
        self.has_news = True

    def expect(self, tokens: int) -> None:
        """Keep room for a request of this many tokens."""
        self._longest_tokens = max(self._longest_tokens, tokens)

    def close(self) -> None:
        self._post.remove()

    def is_due(self) -> bool:
        """True if a replica or an ask has changed since the last review."""
        if self._placer.heeds_asks and time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + LOOK_SECONDS
            asked = [(ask.entry.device, ask.entry.size_bytes) for ask in read_asks(self._placer.board)]
            self.has_news |= asked != self._asked
            self._asked = asked
        return self.has_news

    def excuses(self, replica: ReplicaHandle) -> bool:
        """True if the replica may have run out of memory because it gave some away. The pool then gives no more."""
        is_asked = any(uuid == device.uuid for uuid, _ in self._asked for device in replica.devices)
        if not self._placer.heeds_asks or not (is_asked or replica.limits != replica.batch):
            return False
        self._placer.heeds_asks = False
        return True

    def avoids(self, device: Device) -> bool:
        """True if no replica is to be started on this device for now."""
        if self._config.give_way and self._placer.heeds_asks and self._has_newcomer(device):
            return True
        return bool(self._tenancies) and device.uuid in self._vacated

    def review(self, hardware: Hardware) -> None:
        """Post what the pool holds. Then shrink, grow or move each replica, or mark it as leaving."""
        self.has_news = False
        devices = {device.uuid: device for device in hardware.devices}
        tenancies = [one for one in self._tenancies.values() if all(d.uuid in devices for d in one.replica.devices)]
        holdings = {uuid: held for one in tenancies for uuid, held in self._holdings(one, devices, hardware).items()}
        self._post.write(Offer(since=self._since, holdings=holdings))
        if self._vacated and self._pacing.may_take_back and any(replica.ready for replica in self._tenancies):
            self._take_back(self._vacated - {uuid for uuid, _ in self._asked})
        ledgers = {one.device.uuid: one for one in read_ledgers(self._placer.board, [devices[u] for u in holdings])}
        wishes, self._wishes = self._wishes, {}
        for tenancy in tenancies:
            replica = tenancy.replica
            if tenancy.is_moving and not replica.is_leaving and any(other.ready for other in self._others(replica)):
                self._leave(replica, "its successor has loaded")
            elif self._placer.heeds_asks:
                verdicts = [self._verdict(replica, d, ledgers[d.uuid], holdings[d.uuid]) for d in replica.devices]
                self._act(tenancy, verdicts, wishes.get(replica))
            elif replica.limits.sequences < replica.batch.sequences or tenancy.lacks_room:
                self._resize(tenancy, replica.batch, "regrown", "taking its memory back")

    def _take_back(self, uuids: Collection[str]) -> None:
        if uuids:
            self._vacated.difference_update(uuids)
            self._pacing.took_back()

    def _holdings(self, tenancy: Tenancy, devices: dict[str, Device], hardware: Hardware) -> dict[str, Holding]:
        replica = tenancy.replica
        tenancy.make_room_for(self._longest_tokens)
        uuids = [device.uuid for device in replica.devices]
        used_bytes = [self._own_view(replica, devices[uuid])[1] for uuid in uuids]
        can_leave = self._config.give_way or bool(self._others(replica)) or self._could_move(tenancy, hardware)
        holdings = tenancy.holdings(used_bytes, can_leave)
        return {
            uuid: one if self._placer.heeds_asks else one.fixed() for uuid, one in zip(uuids, holdings, strict=True)
        }

    def _own_view(self, replica: ReplicaHandle, device: Device) -> tuple[Device, int]:
        index = [planned.uuid for planned in replica.devices].index(device.uuid)
        loaded_bytes = (
            replica.assignment.replica.placements[index].footprint.budget_bytes - replica.unallocated_bytes()[index]
        )
        return self._neighbours.apart_from_own(device, replica.held_bytes[index] if replica.ready else loaded_bytes)

    def _others(self, replica: ReplicaHandle) -> list[ReplicaHandle]:
        return [other for other in self._tenancies if other is not replica and not other.is_leaving]

    def _could_move(self, tenancy: Tenancy, hardware: Hardware) -> bool:
        """True if the flags allow further cards, and enough idle ones have room for the replica at its smallest."""
        replica, constraints = tenancy.replica, self._placer.constraints
        in_use = {device.uuid for other in self._tenancies for device in other.devices}
        cards = [d for d in self._placer.offered(hardware) if d.uuid not in in_use and not self.avoids(d)]
        has_allowance = constraints.max_devices(len(in_use) + len(cards)) >= len(in_use) + len(replica.devices)
        if not replica.ready or not has_allowance or time.monotonic() < self._move_at:
            return False
        cards = [card for card in self._placer.unpromised(hardware).devices if card.uuid in {d.uuid for d in cards}]
        rooms = [constraints.offered_bytes(card) for card in cards if is_idle(card)]
        floors = sorted(tenancy.budgets(tenancy.limits_within([0] * len(replica.devices))), reverse=True)
        return sum(room >= floor for room, floor in zip(sorted(rooms)[::-1], floors, strict=False)) == len(floors)

    def _has_newcomer(self, device: Device) -> bool:
        """True if someone else has started on the device since the pool did."""
        before = self._at_start.get(device.uuid, device)
        has_new_pid = bool({one.pid for one in device.neighbours} - {one.pid for one in before.processes})
        is_hidden = device.kind == "cuda" and device.unaccounted_bytes >= before.unaccounted_bytes + MIN_HIDDEN_BYTES
        return has_new_pid or is_hidden

    def _verdict(self, replica: ReplicaHandle, planned: Device, ledger: Ledger, holding: Holding) -> _Verdict:
        others, _ = self._own_view(replica, ledger.device)
        headroom_bytes = 0
        if replica.ready:  # while it loads, a container cannot tell its memory from a stranger's
            keeps_off = self._config.give_way or self._placer.constraints.idle_only
            if keeps_off and holding.can_leave and self._has_newcomer(others):
                return _Verdict(0, f"someone else has started on {planned.label}")
            forgone_bytes = planned.wanted_headroom_bytes - planned.headroom_bytes
            headroom_bytes = max(0, others.wanted_headroom_bytes - forgone_bytes)
        name = self._post.name or OWN
        ledger = ledger.for_one(name, holding)
        share_bytes = ledger.pressing().shares(headroom_bytes)[name]
        is_asked = any(not ask.entry.is_met or planned.kind == "cpu" for ask in ledger.asks)
        if is_asked and share_bytes < holding.budget_bytes:
            asks = ", and ".join(f"{ask.label} asked for {size(ask.entry.size_bytes)}" for ask in ledger.asks[-3:])
            return _Verdict(share_bytes, asks, is_asked=True)
        if headroom_bytes and share_bytes < holding.budget_bytes - NOTABLE_BYTES:
            return _Verdict(share_bytes, f"a neighbour needs its headroom on {planned.label}")
        return _Verdict(ledger.shares(headroom_bytes)[name])

    def _act(self, tenancy: Tenancy, verdicts: Sequence[_Verdict], last_wish: bool | None) -> None:
        """An ask is met at once. Anything else must hold for two reviews, as NVML and the workers' figures lag."""
        replica = tenancy.replica
        pressing = [verdict for verdict in verdicts if verdict.cause]
        now_bytes = tenancy.budgets(replica.limits)
        if pressing:
            self._wishes[replica] = False
            if last_wish is False or any(verdict.is_asked for verdict in pressing):
                budgets = [
                    min(now, v.share_bytes) if v.cause else now for v, now in zip(verdicts, now_bytes, strict=True)
                ]
                self._give(tenancy, budgets, cause=str(pressing[0].cause))
            return
        limits = tenancy.limits_within(self._growth_budgets(tenancy, verdicts))
        is_notable = limits == tenancy.sizes.full or limits.sequences >= NOTABLE_GROWTH * replica.limits.sequences
        if replica.assignment.backend.manages_memory:
            is_notable = limits.sequences >= RESTART_GROWTH * replica.limits.sequences
        if tenancy.lacks_room:
            self._resize(tenancy, tenancy.limits_within(now_bytes), "regrown", "making room for a long row")
        elif limits != replica.limits and limits.sequences >= replica.limits.sequences and is_notable:
            self._wishes[replica] = True
            if last_wish and replica.ready and not replica.is_leaving and self._pacing.may_take_back:
                self._pacing.took_back()
                self._resize(tenancy, limits, "regrown", "taking memory back")

    def _growth_budgets(self, tenancy: Tenancy, verdicts: Sequence[_Verdict]) -> list[int]:
        """Beyond its plan, a replica grows only while no run is waiting."""
        shares = [verdict.share_bytes for verdict in verdicts]
        if tenancy.sizes.full != tenancy.replica.batch and read_waiters(self._placer.board):
            return list(map(min, shares, tenancy.budgets(tenancy.replica.batch)))
        return shares

    def _give(self, tenancy: Tenancy, budgets_bytes: Sequence[int], cause: str) -> None:
        replica = tenancy.replica
        if not all(budgets_bytes) and not replica.is_leaving:
            others = self._others(replica)
            if self._config.give_way or any(other.ready or not replica.ready for other in others):
                self._leave(replica, cause)
            elif not others and self._move(replica):
                tenancy.is_moving = True
                self._report("gave_way", replica, f"{cause}; moving, and leaving once the model has loaded again")
            elif not others:
                self._move_at = time.monotonic() + MOVE_AGAIN_SECONDS
                self.has_news = True
        if replica.is_leaving:  # with a smaller batch, its streams would take longer to end
            return
        limits = tenancy.limits_within(budgets_bytes)
        if tenancy.lacks_room or tenancy.budgets(limits) < tenancy.budgets(replica.limits):
            self._pacing.gave()
            self._resize(tenancy, limits, "gave_way", cause)

    def _leave(self, replica: ReplicaHandle, cause: str) -> None:
        replica.is_leaving = True
        self._vacated.update(device.uuid for device in replica.devices)
        self._pacing.gave()
        redone = "" if replica.is_streaming else f", and redoing {count(len(replica.in_flight), 'row')}"
        self._report("gave_way", replica, f"{cause}; giving up this replica{redone if replica.in_flight else ''}")

    def _resize(self, tenancy: Tenancy, limits: BatchLimits, kind: RecoveryKind, why: str) -> None:
        replica = tenancy.replica
        if replica.assignment.backend.manages_memory:
            self._restart(replica, kind, why)
            return
        before_bytes, after_bytes = tenancy.budgets(replica.limits), tenancy.budgets(limits)
        batches = f"batch {replica.limits.sequences} -> {limits.sequences}"
        self._report(kind, replica, f"{why}; {size(sum(before_bytes))} -> {size(sum(after_bytes))}, {batches}")
        replica.rebudget(limits, after_bytes)
        self.has_news |= after_bytes > before_bytes  # a smaller budget is news once the workers have answered

    def _restart(self, replica: ReplicaHandle, kind: RecoveryKind, why: str) -> None:
        """Have vLLM, whose cache has one size, planned again on what is free. That takes minutes, so once will do."""
        if self._restarted_for.get(replica.label, []) != self._asked:
            self._restarted_for[replica.label] = self._asked
            replica.is_leaving = True
            self._report(
                kind,
                replica,
                f"{why}; starting vLLM again with a {'smaller' if kind == 'gave_way' else 'larger'} cache",
            )

    def _report(self, kind: RecoveryKind, replica: ReplicaHandle, text: str) -> None:
        self._emit(Recovery(kind, f"{replica.label}: {text}", tuple(device.index for device in replica.devices)))
