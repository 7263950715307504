"""Which of other users' cards a search may use, and how much headroom it leaves on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gpuplan.planner.hardware.types import Device

HEADROOM_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)  # of the wanted headroom
Fits = Callable[[list[Device]], bool]


def fairest_devices(devices: Sequence[Device], fits: Fits) -> list[Device]:
    """The idle devices, with as few taken ones as it needs to fit. Empty if it does not fit at all.

    Each taken one has its headroom set. That is cut only if no number of cards fits with all of it.
    """
    idle = [device for device in devices if not device.is_taken]
    taken = [device for device in devices if device.is_taken]
    if not taken or (idle and fits(idle)):
        return idle
    for share in (1.0, 0.0):
        cards = _with_headroom(taken, share)
        if not fits(idle + cards):
            continue
        fewest = next(subset for subset in _subsets(cards) if fits(idle + subset))
        if share:
            return idle + fewest
        widest_first = (idle + _with_headroom(fewest, share) for share in HEADROOM_SHARES)
        return next(filter(fits, widest_first))
    return []


def _with_headroom(devices: Sequence[Device], share: float) -> list[Device]:
    return [replace(device, headroom_bytes=int(share * device.wanted_headroom_bytes)) for device in devices]


def _subsets(cards: Sequence[Device]) -> Iterator[list[Device]]:
    """Ever more of the cards. Of each number: those on which nobody is computing, and then the roomiest."""
    roomiest = sorted(cards, key=lambda card: card.headroom_bytes - card.free_bytes)
    quietest = sorted(roomiest, key=lambda card: card.busy)
    for number in range(1, len(cards) + 1):
        if quietest[:number] != roomiest[:number]:
            yield quietest[:number]
        yield roomiest[:number]
