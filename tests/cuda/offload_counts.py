"""Count what steps with offloaded weights ask of the card. It runs on the stand-in, and prints JSON.

python -m tests.cuda.offload_counts MODEL_FOLDER ROWS MAX_MEMORY_GIB
"""

import json
import sys

import torch

from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.plan import Workload
from tests.cuda.step_counts import counted
from tests.support.card_engine import CardEngine

PROMPT_TOKENS, NEW_TOKENS = 512, 256

if __name__ == "__main__":
    folder, rows, gib = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    workload = Workload(PROMPT_TOKENS, PROMPT_TOKENS, NEW_TOKENS, rows=rows)
    card = CardEngine(folder, workload, quantize="never", max_memory_bytes=int(gib * 2**30))
    assert all(status.used for status in card.statuses), card.statuses
    torch.cuda.empty_cache()
    engine = card.new_engine()

    def steps(rows, num_steps):
        for row in range(rows):
            engine.add_request(GenerateRequest(row, (row + 10,) * PROMPT_TOKENS, NEW_TOKENS))
        while engine.scheduler.waiting:
            engine.step()
        for _ in range(3):
            engine.step()
        counts = [counted_keeping_peak(engine.step) for _ in range(num_steps)]
        engine.abort(range(rows))
        return [{name: step[name] for name in ("syncs", "uploaded_bytes")} for step in counts]

    peaks = []

    def counted_keeping_peak(action):
        peaks.append(torch.cuda.max_memory_reserved())
        return counted(action)

    full, lone = steps(card.plan.batch.sequences, 3), steps(1, 1)
    (device,) = card.plan.to_json()["devices"]
    print(
        json.dumps({"device": device, "peak_bytes": max(peaks) + device["runtime_bytes"], "full": full, "lone": lone})
    )
