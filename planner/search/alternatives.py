"""The few other ways to run a job that nothing else beats on time, cards and precision."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from typing import NamedTuple

from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Alternative
from gpuplan.planner.search import variants
from gpuplan.planner.search.layouts import Candidate, Search
from gpuplan.planner.search.variants import Variant
from gpuplan.units import count

MIN_SPEEDUP = 1.2  # less is within the time model's error
WARNING_SPEEDUP = 3


class _Option(NamedTuple):
    variant: Variant
    candidate: Candidate


def alternatives(search: Search, offered: Sequence[Device], best: Candidate | None) -> tuple[Alternative, ...]:
    """The most exact come first, and among them the quickest. `best` is the plan's, or None if nothing fits."""
    options = [option for option in _options(search, offered, best) if not best or _improves(option.candidate, best)]
    options.sort(key=lambda option: (-_exactness(option.candidate), option.candidate.seconds))
    kept: list[_Option] = []
    for option in options:  # only an earlier one can beat it
        rivals = (other for other in kept if other.variant.is_at_hand or not option.variant.is_at_hand)
        if not any(_dominates(rival.candidate, option.candidate) for rival in rivals):
            kept.append(option)
    return tuple(_alternative(search, option, best) for option in kept)


def on_more_cards(search: Search, best: Candidate, quickest: Candidate) -> Iterator[Alternative]:
    """The quickest layout, if the plan has passed it over because its further cards save too little."""
    if len(quickest.devices) > len(best.devices) and quickest.seconds < best.seconds:
        sizes = [(f"--{axis}", str(size)) for axis, size in asdict(quickest.layout).items() if size > 1]
        note = count(len(quickest.devices) - len(best.devices), "more card")
        yield _alternative(search, _Option(Variant(tuple(chain(*sizes)), search, note), quickest), best)


def warning(found: Sequence[Alternative]) -> Iterator[str]:
    """Name the most exact alternative that is much quicker, if there is one."""
    much_quicker = [alternative for alternative in found if (alternative.speedup or 0) >= WARNING_SPEEDUP]
    if much_quicker:
        first = next((a for a in much_quicker if not a.note), much_quicker[0])
        yield f"{first.label} is predicted to be {first.speedup:.0f} times as quick as this plan."


def _options(search: Search, offered: Sequence[Device], best: Candidate | None) -> Iterator[_Option]:
    precision = best.precision if best else None
    tried = [
        *variants.on_vllm(search),
        *(variant for variant in variants.quantized(search) if not precision or precision.method not in variant.flags),
        *(variants.unquantized(search) if precision and precision.quantization else ()),
        *variants.with_fp8_cache(search),
        *variants.with_more_cards(search, offered, 1),
        *variants.packed(search),
    ]
    for variant in tried:
        if candidate := variant.best():
            yield _Option(variant, candidate)
    for variant in variants.without_neighbours(search, offered):
        if not (candidate := variant.best()):
            continue
        # `--wait` waits only for a better precision. At the same one, a run starts at once and may gain replicas.
        if not best or _exactness(candidate) > _exactness(best) or (best.offloads and not candidate.offloads):
            yield _Option(variant, candidate)
        elif len(candidate.replicas) > len(best.replicas):
            yield _Option(variant._replace(flags=("--grow",)), candidate)


def _improves(one: Candidate, plan: Candidate) -> bool:
    """True if `one` is more exact than the plan, or much quicker, or as quick on fewer cards."""
    if _exactness(one) > _exactness(plan) or one.seconds * MIN_SPEEDUP < plan.seconds:
        return True
    return len(one.devices) < len(plan.devices) and one.seconds <= plan.seconds


def _dominates(one: Candidate, other: Candidate) -> bool:
    """True if `one` is at least as good as `other` on precision, time and cards."""
    is_as_exact = _exactness(one) >= _exactness(other)
    return is_as_exact and one.seconds <= other.seconds and len(one.devices) <= len(other.devices)


def _exactness(candidate: Candidate) -> int:
    """The weights' bits, less one for an FP8 cache."""
    return candidate.precision.weight_bits - candidate.precision.fp8_cache


def _alternative(search: Search, option: _Option, best: Candidate | None) -> Alternative:
    variant, candidate = option
    return Alternative(
        flags=variant.flags,
        precision=candidate.precision,
        backend=variant.search.backend,
        layout=candidate.layout,
        seconds=None if search.workload.rows is None else candidate.seconds,
        speedup=best.seconds / candidate.seconds if best else None,
        note=variant.note or ("with weights in host memory" if candidate.offloads else ""),
    )
