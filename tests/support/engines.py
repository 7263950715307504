"""An engine in the test's own process, loaded as a worker loads it."""

import functools
import tempfile
from dataclasses import replace
from unittest import mock

import torch

from gpuplan.job.prompt.vision import load_image_processor
from gpuplan.job.spec.job import read_job
from gpuplan.job.spec.task import Task
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.model_calls import observe_calls
from gpuplan.launcher.engine.fast_paths.select import enable_fast_paths, use_lean_kernels
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.engine.proof import Proof
from gpuplan.launcher.engine.sampling import sampler
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.frontend.processor import ProcessorArgs
from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.launcher.pool.host_copy import HostCopy
from gpuplan.launcher.request import GenerateRequest
from gpuplan.launcher.worker.colocation import colocate_projections
from gpuplan.launcher.worker.engine_factory import EngineArgs, build_engine, engine_config
from gpuplan.launcher.worker.model_loader import EncoderLoader, Loader
from gpuplan.planner.cost.host_tier import HostTier
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.layouts import Search

CPU = torch.device("cpu")
SCRATCH_BYTES = 40_000  # small, so that attention and sampling work in several pieces


def generator_of(model, task):
    return GenerateProcessor.of(ProcessorArgs(model, task))


def planned(source, workload=None, devices="cpu", adapter=None, **constraints):
    model = model_of(read_job({"model": source, "adapter": adapter}))
    constraints = Constraints(devices=devices, **{"dtype": "float32"} | constraints)
    hardware = snapshot(devices, constraints.min_devices)
    return model, make_plan(model.shape, hardware, workload or Workload(60, 200, 20), constraints)


def assignment_of(model, plan, folder):
    replica = plan.replicas[0]
    budgets = tuple(placement.footprint.budget_bytes for placement in replica.placements)
    return Assignment(
        checkpoint=model.checkpoint,
        shape=plan.shape,
        precision=plan.precision,
        backend=plan.backend,
        workload=plan.workload,
        replica=replica,
        budgets_bytes=budgets,
        folder=folder,
    )


def offloading(assignment, num_parts):
    """The same, with so many parts of each stage in host memory, whatever there is room for."""
    constraints = Constraints(engine=assignment.backend.name)
    costs = Search(assignment.shape, Hardware(()), assignment.workload, constraints).fitter(assignment.precision).costs
    placements = []
    for placement in assignment.replica.placements:
        most = HostTier(costs, placement.layers).everything
        parts = most.parts[:num_parts]
        placements.append(replace(placement, offload=replace(most, parts=parts, num_pinned=len(parts))))
    replica = replace(assignment.replica, placements=tuple(placements))
    return replace(assignment, replica=replica, host_copy=HostCopy(replica.devices[0].kind).path)


def load(model, plan, rank=0):
    with tempfile.TemporaryDirectory() as folder:
        assignment = assignment_of(model, plan, folder)
        return Loader(assignment, rank).load([CPU] * len(assignment.placements(rank)), lambda *_: None)


def colocating(read_tensors):
    """`Loader._tensors`, made to lay projections out on the CPU as it does on a card."""

    def tensors(*arguments):
        plain, packed = read_tensors(*arguments)
        if packed:
            return plain, packed
        return colocate_projections({key: replace(t, may_map=False) for key, t in plain.items()}), None

    return tensors


class Local:
    """A loaded model, which gets a new engine for each `run`."""

    def __init__(self, source, fast_paths=True, scratch_bytes=SCRATCH_BYTES, offloaded=None, **constraints):
        """`source` is a model's name, or a model and its plan. So many parts are `offloaded`."""
        self.model, self.plan = source if isinstance(source, tuple) else planned(source, **constraints)
        self._folder = tempfile.TemporaryDirectory()
        self.assignment = assignment_of(self.model, self.plan, self._folder.name)
        if offloaded:
            self.assignment = offloading(self.assignment, offloaded)
        self.loader = (Loader if self.plan.shape.generates else EncoderLoader)(self.assignment, 0)
        self.image_processor = (
            load_image_processor(self.model.checkpoint.folder, False) if self.plan.shape.reads_images else None
        )
        self.module = self.loader.load([CPU] * len(self.assignment.placements(0)), lambda *_: None)
        self.scratch_bytes = scratch_bytes
        self.resizes = []
        self.rank = None
        trials = TrialRunner(CPU, self.assignment.fast_paths, lambda _: None)
        if fast_paths:
            use_lean_kernels(self.module, engine_config(self.assignment, 0), trials)
        if self.plan.backend.process_per_device:
            shape = self.plan.shape
            self.runner = ModelRunner(
                self.module,
                shape,
                range(len(shape.layers)),
                CPU,
                scratch_bytes,
                fp8_cache=self.plan.precision.fp8_cache,
            )
            self.rank = Rank(self.runner)
            proof = Proof(self.runner, self.plan.precision) if shape.needs_proof else None
            if fast_paths:
                if proof:
                    self.calls = proof.observe_calls()
                enable_fast_paths(self.rank, engine_config(self.assignment, 0), self.calls, trials)
            if proof:
                proof.check()
            if self.image_processor:
                self.runner.use_images(self.image_processor, self.plan.workload.cached_image_tokens)

    @functools.cached_property
    def calls(self):
        return observe_calls(self.runner)

    def ask(self, texts, batch=None, **keys):
        """Each text's answer to a task with these keys."""
        processor = generator_of(self.model, Task(**{"prompt": "{text}"} | keys))
        prompts = [processor.prompter.prompt({"text": text}) for text in texts]
        results = self.run([processor.request(n, p, b"%d" % n, 0) for n, p in enumerate(prompts)], **batch or {})
        return [processor.answer(result, prompt) for result, prompt in zip(results, prompts, strict=True)]

    def run(self, requests, raise_budget=lambda: False, **batch):
        """Each request's result, in order."""
        results = []
        replica = replace(self.assignment.replica, batch=replace(self.plan.batch, **batch))
        self.engine = build_engine(
            EngineArgs(
                assignment=replace(self.assignment, replica=replica),
                model=self.module,
                rank=self.rank,
                scratch_bytes=self.scratch_bytes,
                tokenizer=None if self.plan.shape.media else self.model.tokenizer,
                report=self.resizes.append,
                on_results=results.extend,
                image_processor=self.image_processor,
            )
        )
        for request in requests:
            self.engine.add_request(request)
        while self.engine.num_unfinished():
            results += self.engine.step_with_backoff(raise_budget=raise_budget)
        return sorted(results, key=lambda result: result.id)


def requests_for(prompts, new_tokens, **settings):
    return [
        GenerateRequest(n, prompt, new_tokens, **{"stop_token_ids": (2,)} | settings)
        for n, prompt in enumerate(prompts)
    ]


def held_bytes(model):
    """Of the loaded tensors, with bitsandbytes' scales and our own packed matrices."""
    total = 0
    for parameter in model.parameters():
        state = getattr(parameter, "quant_state", None)
        scales = state.absmax if state else getattr(parameter, "SCB", None)
        total += parameter.nbytes + (0 if scales is None else scales.nbytes)
    packed = [module.matrix for module in model.modules() if isinstance(module, PackedLinear)]
    packed += [
        stack for module in model.modules() for stacks in vars(module).get("packed", {}).values() for stack in stacks
    ]
    return total + sum(tensor.nbytes for matrix in packed for tensor in matrix.tensors.values())


def assert_equals_plain(local, plain, rows, new_tokens, runs=((None, {}),)):
    """The engine's tokens and logits are those of `generate`, with each pair of an attention backend and a batch."""
    expected = [plain.generate(prompt, new_tokens, eos_token_id=2) for prompt in rows]
    seen, choose = {}, sampler.choose

    def watched(logits, draws, *others):
        seen.update({tuple(draw.seen): row for draw, row in zip(draws, logits, strict=True)})
        return choose(logits, draws, *others)

    for backend, batch in runs:
        if backend:
            local.runner.use_attention(backend)
        seen.clear()
        with mock.patch.object(sampler, "choose", watched):
            results = local.run(requests_for(rows, new_tokens), **batch)
        assert [result.tokens for result in results] == [tokens for tokens, _ in expected]
        for prompt, (tokens, logits) in zip(rows, expected, strict=True):
            ours = torch.stack([seen[prompt + tokens[:n]] for n in range(len(tokens))])
            torch.testing.assert_close(ours, logits, atol=3e-4 * float(logits.std()), rtol=1e-4)
