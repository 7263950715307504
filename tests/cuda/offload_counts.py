"""Count what steps with offloaded weights ask of the card. It runs on the stand-in, and prints JSON.

python -m tests.cuda.offload_counts WHOLE_MODEL FEW_LAYERS

The few layers run with the batch and the step that the whole model's plan has, and with as many bytes of cache.
"""

import json
import sys
from dataclasses import replace

import torch

from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.cost.host_tier import HostTier
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.layouts import Search
from tests.cuda.step_counts import counted
from tests.support.card_engine import CardEngine

JOB = Workload(512, 512, 256, rows=10_000)
PLAIN = Constraints(quantize="never")


def as_the_whole(plan):
    hardware = replace(snapshot(), host=load_profile("3xa6000").host)
    whole = make_plan(read_shape(find_checkpoint(sys.argv[1])), hardware, JOB, PLAIN)
    memory = Search(plan.shape, hardware, JOB, PLAIN).fitter(plan.precision).memory
    (placement,) = plan.placements
    most = HostTier(memory.costs, placement.layers).everything
    offload = replace(most, num_pinned=len(most.parts))
    batch = replace(whole.batch, kv_tokens=whole.batch.kv_tokens * len(whole.shape.layers) // len(placement.layers))
    footprint = memory.footprint(placement.device, placement.layers, batch, offload)
    placement = replace(placement, footprint=footprint, offload=offload)
    return replace(plan, replicas=(replace(plan.replicas[0], placements=(placement,), batch=batch),))


def steps(engine, rows, num_steps):
    """Prefill so many rows, and count some of their decode steps. Also gives the allocator's peak until then."""
    for row in range(rows):
        engine.add_request(GenerateRequest(row, (row + 10,) * JOB.prompt_tokens, JOB.new_tokens))
    while engine.scheduler.waiting:
        engine.step()
    for _ in range(3):
        engine.step()
    peak_bytes = torch.cuda.max_memory_reserved()
    counts = [counted(engine.step) for _ in range(num_steps)]
    engine.abort(range(rows))
    return [{name: step[name] for name in ("syncs", "uploaded_bytes")} for step in counts], peak_bytes


if __name__ == "__main__":
    card = CardEngine(sys.argv[2], JOB, replan=as_the_whole, quantize="never")
    assert all(status.used for status in card.statuses), card.statuses
    torch.cuda.empty_cache()
    engine = card.new_engine()
    (full, peak_bytes), (lone, _) = steps(engine, card.plan.batch.sequences, 3), steps(engine, 1, 1)
    (device,) = card.plan.to_json()["devices"]
    print(
        json.dumps({"device": device, "peak_bytes": peak_bytes + device["runtime_bytes"], "full": full, "lone": lone})
    )
