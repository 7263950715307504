"""What is known about a GPU model beyond what NVML reports."""

import functools
import re
from dataclasses import dataclass
from importlib import resources

import yaml

from gpuplan.errors import BadInput, nearest
from gpuplan.planner.hardware.types import Speed
from gpuplan.units import MIB

Capability = tuple[int, int]


@dataclass(frozen=True)
class Card:
    """A GPU model's data sheet, from profiles/cards.yaml."""

    name: str
    match: str  # a regular expression for the name that NVML reports
    aliases: tuple[str, ...]
    total_bytes: int
    speed: Speed
    capability: Capability
    nvlink: bool
    desktop: bool


@functools.cache
def cards() -> tuple[Card, ...]:
    text = resources.files("gpuplan.profiles").joinpath("cards.yaml").read_text()
    return tuple(
        Card(
            name=name,
            match=entry["match"],
            aliases=tuple(map(str, entry.get("aliases", ()))),
            total_bytes=entry["memory_mib"] * MIB,
            speed=Speed(entry["bandwidth_gb_s"] * 1e9, entry["tflops"] * 1e12),
            capability=parse_capability(str(entry["capability"])),
            nvlink=entry.get("nvlink", False),
            desktop=entry.get("desktop", False),
        )
        for name, entry in yaml.safe_load(text)["cards"].items()
    )


def parse_capability(text: str) -> Capability:
    major, _, minor = text.partition(".")
    return int(major), int(minor or 0)


@functools.cache
def find_card(name: str) -> Card | None:
    """Look a card up by our name or alias, however punctuated, or by the name that NVML reports."""
    squeezed = _squeeze(name)
    named = (card for card in cards() if squeezed in map(_squeeze, (card.name, *card.aliases)))
    reported = (card for card in cards() if re.search(card.match, name, re.IGNORECASE))
    return next(named, None) or next(reported, None)


def card_named(name: str) -> Card:
    """As `find_card`, but an unknown name raises BadInput."""
    if card := find_card(name):
        return card
    names = [alias for card in cards() for alias in (card.name, *card.aliases)]
    raise BadInput(
        f"no card is called `{name}`. {nearest(name, names)} "
        "For a card that is not listed, give its `memory` in a profile file."
    )


def unlisted_speed(bytes_per_second: float | None) -> Speed:
    """A guess at an unlisted card's speed. The listed ones do 80 to 400 operations for each byte that they read."""
    bytes_per_second = bytes_per_second or 500e9
    return Speed(bytes_per_second, 150 * bytes_per_second)


def context_bytes(capability: Capability | None) -> int:
    """The CUDA context with its kernels loaded, and cuBLAS's workspace.

    Published figures are 130 to 510 MiB up to Ada, and 600 to 690 MiB from Hopper on. These lie
    above them; `gpuplan doctor` replaces them with a measurement.
    """
    return (600 if capability and capability < (9, 0) else 800) * MIB


def native_bfloat16(capability: Capability | None) -> bool:
    return capability is not None and capability >= (8, 0)


def _squeeze(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
