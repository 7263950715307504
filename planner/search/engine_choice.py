"""When `--engine auto` takes vLLM."""

from collections.abc import Sequence
from dataclasses import replace

from gpuplan.planner.backends import VLLM
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.search.layouts import Candidate, Search

MIN_SPEEDUP = 1.25  # with its start. vLLM cannot shrink in place, and its memory is not capped


def vllm_search(search: Search) -> Search | None:
    """The same search on vLLM. None if `auto` may not take that for this job."""
    shape, workload, constraints = search.shape, search.workload, search.effective
    if constraints.engine != "auto" or not constraints.may_take_vllm or search.overrides.on_vllm is False:
        return None
    # vLLM cuts a number to its bounds, and gives all rows one scale of RoPE.
    if workload.is_interactive or workload.has_grammar or shape.scaled_rope:
        return None
    if constraints.without or constraints.dtype == "float32":
        return None
    if VLLM.obstacle(shape, quantize=constraints.quantize, offload=search.constraints.offload):
        return None
    overrides = replace(search.overrides, on_vllm=True)
    return Search(shape, search.hardware, workload, search.constraints, overrides, search.coarse)


def cards_for_vllm(offered: Sequence[Device], has_begun_on_it: bool) -> list[Device]:
    """The cards that nobody else uses. A run that is on vLLM already may start again beside memory that is kept."""
    cards = (device for device in offered if device.kind == "cuda" and not device.is_others)
    return [card for card in cards if has_begun_on_it or not (card.is_taken or card.computing)]


def outdoes(on_vllm: Candidate, own: Candidate | None) -> bool:
    """True if vLLM's layout is no less exact than our own, and enough quicker."""
    if own is None:
        return True
    is_as_exact = on_vllm.precision.weight_bits >= own.precision.weight_bits
    return is_as_exact and on_vllm.seconds * MIN_SPEEDUP <= own.seconds
