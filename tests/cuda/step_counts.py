"""Count what the engine asks of the card in single steps. It runs on the stand-in, and prints JSON.

python -m tests.cuda.step_counts MODEL_FOLDER QUANTIZE
"""

import ctypes
import json
import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from gpuplan.launcher.request import GenerateRequest, Sampling
from gpuplan.planner.plan import Workload
from tests.support import nullcuda
from tests.support.card_engine import CardEngine

BATCH = 256
CONTEXT_TOKENS = 1000
NEW_TOKENS = 40
LAUNCHES = ("kernels", "gemms", "uploads", "downloads", "device_copies")


def launches():
    counts = nullcuda.counts()
    return sum(getattr(counts, name) for name in LAUNCHES)


def counted(action):
    """The stand-in's counters over an action, the names of its launches, and the memory that it held for a moment."""
    driver = ctypes.CDLL("libcuda.so.1")
    torch.cuda.reset_peak_memory_stats()
    with tempfile.NamedTemporaryFile() as trace:
        before = nullcuda.counts()
        driver.null_trace(trace.name.encode())
        action()
        driver.null_trace(None)
        after = nullcuda.counts()
        names = [line.split()[0] for line in Path(trace.name).read_text().splitlines()]
    counts = {name: new - old for name, new, old in zip(after._fields, after, before, strict=True)}
    counts["launches"] = sum(counts[name] for name in LAUNCHES)
    counts["temporary_bytes"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return counts | {"names": names}


class Steps(CardEngine):
    def __init__(self, folder, quantize):
        super().__init__(folder, Workload(CONTEXT_TOKENS, CONTEXT_TOKENS, NEW_TOKENS, rows=BATCH), quantize=quantize)
        assert all(status.used for status in self.statuses), self.statuses
        self.graphs = []  # what each recorded
        new_capture = self.rank.graphs.new_capture
        self.rank.graphs.new_capture = lambda: self._counting(new_capture())

    def _counting(self, capture):
        def counting_capture(forward):
            replay = capture(forward)
            self.graphs.append(counted(forward))
            return replay

        return counting_capture

    def start(self):
        self.engine = self.new_engine()

    def add(self, rows, own_tokens, **sampling):
        """Rows of `CONTEXT_TOKENS`, of which all but `own_tokens` are a prefix that they share."""
        for _ in range(rows):
            prompt = (9,) * (CONTEXT_TOKENS - own_tokens) + tuple(random.choices(range(10, 9999), k=own_tokens))
            request = GenerateRequest(len(self.engine.states), prompt, NEW_TOKENS, sampling=Sampling(**sampling))
            self.engine.add_request(request)

    def decode(self, rows, **sampling):
        """The worst of several decode steps, once all the rows have their graph."""
        self.start()
        self.add(rows, own_tokens=8, **sampling)
        for _ in range(4):
            self.engine.step()
        steps = [counted(self.engine.step) for _ in range(NEW_TOKENS - 6)]
        assert len(self.engine.scheduler.running) == rows
        return {name: max(step[name] for step in steps) for name in steps[0]} | {
            "min_replays": min(step["replays"] for step in steps)
        }

    def mixed(self, decoding, prompts, own_tokens):
        self.start()
        self.add(decoding, own_tokens=8)
        for _ in range(3):
            self.engine.step()
        self.add(prompts, own_tokens)
        by_layer = []
        with ExitStack() as hooks:
            for block in self.rank.runner.blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda *_: by_layer.append(launches())))
                hooks.enter_context(
                    block.register_forward_hook(lambda *_: by_layer.append(launches() - by_layer.pop()))
                )
            counts = counted(self.engine.step)
        # The first also uploads what all of them share, and the last picks out the tokens that get logits.
        counts["layer_launches"] = max(by_layer[1:-1])
        assert len(self.engine.scheduler.running) > decoding
        return counts


if __name__ == "__main__":
    random.seed(0)
    steps = Steps(*sys.argv[1:])
    report = {"fast_paths": [status.name for status in steps.statuses]}
    report["decode"] = {"greedy": steps.decode(BATCH), "top-p": steps.decode(BATCH, temperature=0.8, top_p=0.9)}
    report["graph"] = steps.graphs[-1]
    report["decode"] |= {f"{rows} rows": steps.decode(rows) for rows in (1, 33, 200)}
    report["mixed"] = [steps.mixed(200, 2, 900), steps.mixed(2, 254, 7), steps.mixed(100, 30, 50)]
    print(json.dumps(report))
