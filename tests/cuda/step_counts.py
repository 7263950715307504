"""Count what the engine asks of the card in single steps. It runs on the stand-in, and prints JSON.

python -m tests.cuda.step_counts MODEL_FOLDER QUANTIZE
"""

import ctypes
import json
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from gpuplan.launcher.engine.backends.native import NativeEngine
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.model_calls import observe_calls
from gpuplan.launcher.engine.fast_paths.select import enable_fast_paths, use_lean_kernels
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.request import GenerateRequest, Sampling
from gpuplan.launcher.worker.engine_factory import engine_config
from gpuplan.launcher.worker.memory_budget import open_budget
from gpuplan.launcher.worker.model_loader import Loader
from gpuplan.planner.cost.sizing import SIZING
from gpuplan.planner.plan import Workload
from tests.support import nullcuda
from tests.support.engines import assignment_of, planned

BATCH = 256
CONTEXT_TOKENS = 1000
NEW_TOKENS = 40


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
    counts["launches"] = sum(counts[name] for name in ("kernels", "gemms", "uploads", "downloads", "device_copies"))
    counts["temporary_bytes"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return counts | {"names": names}


class Steps:
    def __init__(self, folder, quantize):
        self.workload = Workload(CONTEXT_TOKENS, CONTEXT_TOKENS, NEW_TOKENS, rows=BATCH)
        model, self.plan = planned(folder, self.workload, devices="0", dtype="bfloat16", quantize=quantize)
        assignment = assignment_of(model, self.plan, "")
        config = engine_config(assignment, 0)
        (card,) = open_budget(assignment, 0).devices
        module = Loader(assignment, 0).load([card], lambda *_: None)
        sent = []
        trials = TrialRunner(card, config.fast_paths, sent.append)
        use_lean_kernels(module, config, trials)
        layers = range(len(self.plan.shape.layers))
        runner = ModelRunner(module, self.plan.shape, layers, card, SIZING["cuda"].scratch_bytes)
        self.rank = Rank(runner)
        enable_fast_paths(self.rank, config, observe_calls(runner), trials)
        self.statuses = [message for message in sent if isinstance(message, FastPathStatus)]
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
        self.engine = NativeEngine(self.rank, self.plan.batch, None, print, workload=self.workload, oom_backoff=0)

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
        counts = counted(self.engine.step)
        assert len(self.engine.scheduler.running) == decoding + prompts
        return counts


if __name__ == "__main__":
    random.seed(0)
    transformers.logging.disable_progress_bar()
    steps = Steps(*sys.argv[1:])
    report = {"fast_paths": [status.name for status in steps.statuses]}
    report["decode"] = {"greedy": steps.decode(BATCH), "top-p": steps.decode(BATCH, temperature=0.8, top_p=0.9)}
    report["graph"] = steps.graphs[-1]
    report["decode"] |= {f"{rows} rows": steps.decode(rows) for rows in (1, 33, 200)}
    report["mixed"] = [steps.mixed(200, 2, 900), steps.mixed(2, 254, 7), steps.mixed(100, 30, 50)]
    print(json.dumps(report))
