"""The changes that a user could make to a job, each as flags and as the search that they lead to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpuplan.errors import BadInput
from gpuplan.planner.backends import VLLM
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape, Quantization
from gpuplan.planner.search.layouts import Candidate, Search, best_of
from gpuplan.planner.search.options import offered_devices

MAX_DEVICES_FOR_FULL_SEARCH = 9  # a server of eight, and one more card
AWQ = Quantization("awq", 4, 128)


class Variant(NamedTuple):
    flags: tuple[str, ...]
    search: Search
    note: str = ""  # what it takes beside the flags
    is_at_hand: bool = True  # False if it needs what may never come: another checkpoint, or the neighbours' leaving

    def best(self) -> Candidate | None:
        if self.search.shape.needs_vllm and self.search.backend != VLLM:
            return None
        try:
            candidates = self.search.run(offered_devices(self.search.hardware, self.search.constraints.devices))
        except BadInput:
            return None
        return best_of(candidates, self.search.constraints.finish_within_seconds) if candidates else None


def quantized(search: Search) -> Iterator[Variant]:
    is_open = search.backend.supports_load_quantization or search.constraints.engine == "auto"
    if not search.shape.stored_quantization and is_open:
        for method in ("int8", "nf4"):
            yield Variant(("--quantize", method), _changed(search, quantize=method))


def with_fp8_cache(search: Search) -> Iterator[Variant]:
    is_on_cards = any(device.kind == "cuda" for device in search.hardware.devices)  # on a CPU it is slower
    if (
        is_on_cards
        and search.shape.generates
        and search.backend.supports_fp8_cache
        and search.effective.kv_dtype != "fp8"
    ):
        yield Variant(("--kv-dtype", "fp8"), _changed(search, kv_dtype="fp8"))


def unquantized(search: Search) -> Iterator[Variant]:
    if not search.shape.stored_quantization:
        yield Variant(("--quantize", "never"), _changed(search, quantize="never"))


def on_vllm(search: Search) -> Iterator[Variant]:
    if search.backend != VLLM and _suits_vllm(search):
        yield Variant(("--engine", VLLM.name), _changed(search, engine=VLLM.name))


def packed(search: Search) -> Iterator[Variant]:
    """A 4-bit checkpoint of the same model."""
    if search.shape.stored_quantization or search.constraints.quantize in ("int8", "nf4") or not _suits_vllm(search):
        return
    changed = _changed(search, shape=replace(search.shape, stored_quantization=AWQ), engine=VLLM.name)
    yield Variant(("--engine", VLLM.name), changed, "with an AWQ or GPTQ checkpoint of this model", is_at_hand=False)


def with_more_cards(search: Search, offered: Sequence[Device], more: int) -> Iterator[Variant]:
    """Cards that the flags hold back; or, for a machine such as `3xa6000`, a larger one."""
    constraints = search.constraints
    others = [device for device in search.hardware.devices if device not in offered and not device.closed]
    note = "one more card" if more == 1 else f"{more} more cards"
    if constraints.max_gpus and constraints.max_gpus < len(offered):
        max_gpus = constraints.max_gpus + more
        yield Variant(("--max-gpus", str(max_gpus)), _changed(search, max_gpus=max_gpus), note)
    elif len(others) >= more:
        added = sorted(others, key=lambda device: (device.is_taken, -device.free_bytes))[:more]
        devices = ",".join(d.number for d in search.hardware.devices if d in offered or d in added)
        yield Variant(("--devices", devices), _changed(search, devices=devices), note)
    elif not constraints.devices and (larger := search.hardware.larger):
        cards = larger.devices[: len(offered) + more]
        if cards[: len(offered)] == tuple(offered) and len(cards) == len(offered) + more:
            flags = ("--hardware", f"{len(cards)}x{cards[0].name}")
            yield Variant(flags, _changed(search, hardware=replace(larger, devices=cards)), note)


def without_neighbours(search: Search, offered: Sequence[Device]) -> Iterator[Variant]:
    if any(device.kind == "cuda" and (device.computing or device.is_taken or _is_held(device)) for device in offered):
        changed = _changed(search, hardware=search.hardware.emptied())
        yield Variant(("--wait",), changed, "once the neighbours have left", is_at_hand=False)


def _is_held(device: Device) -> bool:
    return device.free_bytes < 0.95 * device.emptied().free_bytes


def _suits_vllm(search: Search) -> bool:
    """On a CPU it is no quicker, and so is never proposed."""
    constraints = search.constraints
    obstacle = VLLM.obstacle(search.shape, quantize=constraints.quantize, offload=constraints.offload)
    return constraints.suits_vllm and not obstacle and any(d.kind == "cuda" for d in search.hardware.devices)


def _changed(
    search: Search, *, shape: ModelShape | None = None, hardware: Hardware | None = None, **constraints: Any
) -> Search:
    changed = replace(search.constraints, **constraints)
    hardware = hardware or search.hardware
    coarse = len(hardware.devices) > MAX_DEVICES_FOR_FULL_SEARCH
    # Where `auto` has taken vLLM, that stands unless the change is one that vLLM does not make.
    overrides = replace(search.overrides, on_vllm=None) if "quantize" in constraints else search.overrides
    return Search(shape or search.shape, hardware, search.workload, changed, overrides, coarse)
