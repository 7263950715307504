"""The native engine on the first card, in this process, set up as a worker does it."""

from dataclasses import replace

import transformers

from gpuplan.launcher.engine.backends.native import NativeEngine
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.model_calls import observe_calls
from gpuplan.launcher.engine.fast_paths.race import Racer
from gpuplan.launcher.engine.fast_paths.select import enable_fast_paths, use_lean_kernels
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.pool.host_copy import HostCopy
from gpuplan.launcher.worker.engine_factory import engine_config
from gpuplan.launcher.worker.memory_budget import open_budget
from gpuplan.launcher.worker.model_loader import Loader
from gpuplan.planner.cost.sizing import SIZING
from gpuplan.planner.plan import Constraints
from tests.support.engines import assignment_of, planned


class CardEngine:
    def __init__(self, folder, workload, after_loading=lambda model: None, replan=lambda plan: plan, **constraints):
        transformers.logging.disable_progress_bar()
        model, self.plan = planned(folder, workload, devices="0", dtype="bfloat16", **constraints)
        self.plan = replan(self.plan)
        assignment = replace(assignment_of(model, self.plan, ""), constraints=Constraints(**constraints))
        if self.plan.host_bytes:
            assignment = replace(assignment, host_copy=HostCopy("cuda").path)
        config = engine_config(assignment, 0)
        (card,) = open_budget(assignment, 0).devices
        self.module = Loader(assignment, 0).load([card], lambda *_: None)
        after_loading(self.module)
        sent = []
        self.racer = Racer(config.placements[0].device)
        trials = TrialRunner(card, config.fast_paths, sent.append, racer=self.racer)
        use_lean_kernels(self.module, config, trials)
        layers = range(len(self.plan.shape.layers))
        runner = ModelRunner(
            self.module,
            self.plan.shape,
            layers,
            card,
            SIZING["cuda"].scratch_bytes,
            fp8_cache=self.plan.precision.fp8_cache,
        )
        self.rank = Rank(runner)
        enable_fast_paths(self.rank, config, observe_calls(runner), trials)
        self.statuses = [message for message in sent if isinstance(message, FastPathStatus)]

    def new_engine(self):
        return NativeEngine(self.rank, self.plan.batch, None, print, workload=self.plan.workload, oom_backoff=0)
