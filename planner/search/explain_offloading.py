"""What a plan says of the weights that it keeps in host memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.offload import distinct_bytes
from gpuplan.planner.plan import Rejected, host_bytes
from gpuplan.planner.search.layouts import Candidate, Search, best_of
from gpuplan.units import size


def warnings(search: Search, best: Candidate) -> Iterator[str]:
    if not best.offloads:
        return
    placements, host = best.placements, search.hardware.host
    total_bytes = host_bytes(placements, search.backend)
    kinds = {part.kind for placement in placements for part in placement.offload.parts}
    tokens = best.replicas[0].batch.step_tokens
    time = search.fitter(best.precision).time
    seconds, slowest = max(
        ((sum(time.copy_seconds(one, StepShape(tokens, 1, 1, False))), one.device) for one in placements),
        key=lambda pair: pair[0],
    )
    link = f" over {slowest.host_link}" if slowest.kind == "cuda" else ""
    text = (
        f"Offloaded: {size(total_bytes)} of {'experts' if kinds == {'experts'} else 'weights'} stay in host memory, "
        f"and copying them{link} takes about {seconds:.2f} s of every step. Answers do not change."
    )
    if host and host.is_assumed:
        text += f" The host is assumed to have {size(host.total_bytes)}; a profile's `host_memory` can say otherwise."
    yield text
    pinned_bytes = distinct_bytes(part for placement in placements for part in placement.offload.pinned)
    if search.backend.streams_weights and slowest.kind == "cuda" and pinned_bytes < total_bytes:
        yield (
            f"{size(total_bytes - pinned_bytes)} of those stay pageable, which is slower: "
            "all runs together pin at most half of the host's memory."
        )


def rejected(search: Search, offered: Sequence[Device], best: Candidate) -> Iterator[Rejected]:
    """The plan with every weight on the devices, if one fits in this precision."""
    if not best.offloads or search.overrides.dtype:
        return
    constraints = replace(search.constraints, offload=False)
    candidates = Search(search.shape, search.hardware, search.workload, constraints, coarse=True).run(offered)
    if candidates and (resident := best_of(candidates)).precision == best.precision:
        batch = resident.replicas[0].batch.sequences
        yield Rejected(
            f"{resident.layout}, with no offloading",
            f"at batch {batch}, predicted {resident.seconds / best.seconds:.1f} times as long",
        )
