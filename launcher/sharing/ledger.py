"""One device's memory, divided between those who ask for it and the runs that hold it.

Every run and asker works this out alike from the board, so none has to tell another what to do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.launcher.sharing.board import Board, Posted
from gpuplan.launcher.sharing.entries import Ask, Claims, Holding, Offer
from gpuplan.planner.hardware.types import Device, Hardware

UNUSED_SECONDS = 600  # after which memory that was asked for, and has lain unused, is taken back
SILENT_SECONDS = 30  # after which a run counts as suspended, or busy with another step


@dataclass(frozen=True)
class Ledger:
    device: Device
    asks: tuple[Posted[Ask], ...]  # the oldest first
    holdings: Mapping[str, Holding]  # by their offers' names
    claimed_bytes: int = 0  # by runs that have no offer here yet

    @property
    def capacity_bytes(self) -> int:
        """What the runs may have between them, once every ask is met."""
        held_bytes = sum(holding.used_bytes for holding in self.holdings.values())
        unused_bytes = sum(ask.entry.unused_bytes for ask in self.asks)
        by_use = self.device.free_bytes - self.claimed_bytes + held_bytes - unused_bytes
        # A CPU device's size is only a promise, and its free memory does not show what is used of it.
        by_size = self.device.total_bytes - sum(ask.entry.size_bytes for ask in self.asks)
        return min(by_use, by_size)

    @property
    def spare_bytes(self) -> int:
        """What is promised to nobody. Below zero, the runs have yet to give that much."""
        return self.capacity_bytes - sum(one.used_bytes + one.unused_bytes for one in self.holdings.values())

    @property
    def askable_bytes(self) -> int:
        """What a further ask could have. Below zero, those that there are cannot all be met."""
        return self.capacity_bytes - sum(holding.least_bytes for holding in self.holdings.values())

    def up_to(self, name: str | None) -> "Ledger":
        """Without the asks that came after the one of this name."""
        names = [ask.name for ask in self.asks]
        return replace(self, asks=self.asks[: names.index(name) + 1]) if name in names else self

    def pressing(self) -> "Ledger":
        """With what is unused of the asks that have been met left out.

        An asker's figure lags behind NVML's. So what it has just allocated counts twice, and would be given again.
        """

        def settled(ask: Posted[Ask]) -> Posted[Ask]:
            return replace(ask, entry=replace(ask.entry, used_bytes=ask.entry.size_bytes)) if ask.entry.is_met else ask

        return replace(self, asks=tuple(map(settled, self.asks)))

    def for_one(self, name: str, holding: Holding) -> "Ledger":
        """As one run sees it. With no ask there is nothing to divide, so other runs keep all that they may use."""
        if self.asks:
            return replace(self, holdings={**self.holdings, name: holding})
        unused_bytes = sum(other.unused_bytes for key, other in self.holdings.items() if key != name)
        return replace(self, holdings={name: holding}, claimed_bytes=self.claimed_bytes + unused_bytes)

    def shares(self, headroom_bytes: int = 0) -> dict[str, int]:
        """Each holding's budget, or 0 if it is to leave. All caches shrink alike before any replica leaves."""
        unused_bytes = sum(ask.entry.unused_bytes for ask in self.asks)
        capacity_bytes = self.capacity_bytes - max(0, headroom_bytes - unused_bytes)
        staying = dict(self.holdings)
        for name in sorted(staying, key=lambda name: (-staying[name].floor_bytes, name)):
            if staying[name].can_leave and sum(one.floor_bytes for one in staying.values()) > capacity_bytes:
                del staying[name]
        cache_bytes = {name: max(0, one.full_bytes - one.floor_bytes) for name, one in staying.items()}
        wanted_bytes = sum(cache_bytes.values())
        left_bytes = max(0, min(wanted_bytes, capacity_bytes - sum(one.floor_bytes for one in staying.values())))
        shares = dict.fromkeys(self.holdings, 0)
        for name, holding in staying.items():
            shares[name] = holding.floor_bytes + cache_bytes[name] * left_bytes // max(1, wanted_bytes)
        return shares


def read_asks(board: Board) -> list[Posted[Ask]]:
    """The oldest first. An asker that has been suspended loses its memory as one that does not use it would."""
    asks = (ask for ask in board.read(Ask) if ask.age_seconds < UNUSED_SECONDS and ask.entry.size_bytes)
    return sorted(asks, key=lambda ask: (ask.entry.since, ask.name))


def asks_for(device: Device, asks: Sequence[Posted[Ask]]) -> tuple[Posted[Ask], ...]:
    return tuple(a for a in asks if a.entry.device == device.uuid and a.entry.size_bytes <= device.total_bytes)


def less_asks(device: Device, asks: Sequence[Posted[Ask]]) -> Device:
    """The device, without the free memory that is kept for askers."""
    ledger = Ledger(device, asks_for(device, asks), holdings={})
    return device.keeping(device.free_bytes - ledger.capacity_bytes)


def unasked(hardware: Hardware, board: Board) -> Hardware:
    """The machine, without the free memory that is kept for askers."""
    asks = read_asks(board)
    return replace(hardware, devices=tuple(less_asks(device, asks) for device in hardware.devices))


def read_ledgers(board: Board, devices: Sequence[Device]) -> list[Ledger]:
    asks, offers, claims = read_asks(board), board.read(Offer), board.read(Claims)
    ledgers = []
    for device in devices:
        here = [offer for offer in offers if device.uuid in offer.entry.holdings]
        holdings = {offer.name: _holding(offer, device) for offer in here}
        offering_pids = {offer.pid for offer in here}
        claimed_bytes = sum(
            claim.entry.bytes_by_key.get(device.uuid, 0) for claim in claims if claim.pid not in offering_pids
        )
        ledgers.append(Ledger(device, asks_for(device, asks), holdings, claimed_bytes))
    return ledgers


def _holding(offer: Posted[Offer], device: Device) -> Holding:
    holding = offer.entry.holdings[device.uuid]
    return holding.fixed() if offer.age_seconds > SILENT_SECONDS else holding
