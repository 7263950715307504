"""CUDA_VISIBLE_DEVICES, read as the CUDA driver reads it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuplan.planner.hardware.types import Device


@dataclass(frozen=True)
class NvmlIndex:
    """One of NVML's indices. A lost card keeps its index and has no devices; a MIG card has several."""

    uuid: str | None
    devices: tuple[Device, ...]
    instances: tuple[str, ...] = ()  # "<gi>/<ci>" of each MIG slice


def visibility_setting(environment: Mapping[str, str]) -> str | None:
    """CUDA_VISIBLE_DEVICES or, in its form, the cards that Univa's Grid Engine has granted, such as `gpu0 gpu2`."""
    granted = environment.get("SGE_HGR_gpu") or environment.get("SGE_HGR_GPU")
    if "CUDA_VISIBLE_DEVICES" in environment or not granted:
        return environment.get("CUDA_VISIBLE_DEVICES")
    return ",".join(re.sub(r"^[A-Za-z_]+(?=\d+$)", "", name) for name in granted.replace(",", " ").split())


def visible(cards: Sequence[NvmlIndex], setting: str | None) -> tuple[list[Device], str | None]:
    """The devices that the setting leaves, and a note if part of it has no effect."""
    if setting is None:
        return [device for card in cards for device in card.devices], None
    entries = [entry.strip() for entry in setting.split(",")] if setting.strip() else []
    chosen: list[tuple[int, tuple[Device, ...]]] = []
    note = None
    for entry in entries:
        found = _find(cards, entry) if _kind(entry) == _kind(entries[0]) else None
        if found is None:
            note = f"CUDA_VISIBLE_DEVICES={setting}: `{entry}` names no card, and CUDA ends the list there."
            break
        if found in chosen:
            return [], f"CUDA_VISIBLE_DEVICES={setting} names a card twice, so CUDA sees none."
        chosen.append(found)
    return [device for _, devices in chosen for device in devices], note


def _kind(entry: str) -> str:
    return entry[:4] if entry.startswith(("GPU-", "MIG-")) else "number"


def _find(cards: Sequence[NvmlIndex], entry: str) -> tuple[int, tuple[Device, ...]] | None:
    """The card's index and the devices that one entry names, or None if it names none or is ambiguous."""
    if _kind(entry) == "number":
        number = re.match(r"[+-]?\d+", entry)  # as strtoul: trailing letters are ignored
        index = int(number[0]) if number else -1
        return (index, cards[index].devices) if 0 <= index < len(cards) else None
    if _kind(entry) == "GPU-":
        matches = [(i, card.devices) for i, card in enumerate(cards) if (card.uuid or "").startswith(entry)]
    else:
        card_uuid, _, instance = entry.removeprefix("MIG-").partition("/")
        matches = [
            (i, (device,))
            for i, card in enumerate(cards)
            for device, ids in zip(card.devices, card.instances, strict=False)
            if device.uuid.startswith(entry) or (ids == instance and (card.uuid or "").startswith(card_uuid))
        ]
    return matches[0] if len(matches) == 1 else None
