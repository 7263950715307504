"""Small jobs on a random model, through the same pool and workers as a real run."""

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from gpuplan.job.spec.job import read_job
from gpuplan.launcher.doctor.memory import MemoryUse, measure_context
from gpuplan.launcher.doctor.tiny_models import write_dense
from gpuplan.launcher.doctor.tiny_tokenizer import VOCAB_SIZE
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Recovery
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.pool.driver import answer_all, wait_until_loaded
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.launcher.request import GenerateRequest, GenerateResult, Request, Result
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.plan import Constraints, Placement, Plan, Workload

NEW_TOKENS = 8
SETTLE_SECONDS = 0.3  # for the heartbeat that follows a worker's last answer
Alter = Callable[[Placement], Placement]
WriteModel = Callable[[Path], Path]


def unaltered(placement: Placement) -> Placement:
    return placement


class Trial:
    """One start of a model on `hardware`, watched for its recoveries and its memory. The caller closes it."""

    def __init__(
        self,
        model: ModelInfo,
        hardware: Hardware,
        workload: Workload,
        constraints: Constraints,
        alter: Alter = unaltered,
    ) -> None:
        self._events: list[object] = []
        self._cards_before = _cards_now(hardware.devices)
        placer = Placer(model.shape, workload, constraints, lambda: hardware, self._events.append)
        self.plan = _altered(placer.first(wait=False), alter)
        self.pool = Pool(
            model.checkpoint, self.plan, placer, PoolConfig(hang_seconds=30, heeds_others=False), self._events.append
        )

    @property
    def recoveries(self) -> list[Recovery]:
        return [event for event in self._events if isinstance(event, Recovery)]

    def answer(self, requests: Collection[Request]) -> list[Result]:
        wait_until_loaded(self.pool)
        return answer_all(self.pool, requests)

    def memory(self) -> list[MemoryUse]:
        """Each device's peak so far. The workers must be idle, so that NVML and their last heartbeats agree."""
        wait_until_loaded(self.pool, SETTLE_SECONDS)
        uses = []
        for replica in self.pool.replicas:
            contexts = self._contexts(replica)
            for placement, peak_bytes in zip(replica.assignment.replica.placements, replica.peaks_bytes, strict=True):
                uses.append(MemoryUse(placement, peak_bytes, contexts.get(placement.device.uuid)))
        return uses

    def close(self) -> None:
        self.pool.close()

    def _contexts(self, replica: ReplicaHandle) -> dict[str, int | None]:
        """By UUID, for the cards of the driver rank: the pool keeps no other rank's heartbeat."""
        rank = replica.assignment.driver
        cards = [placement.device for placement in replica.assignment.placements(rank)]
        before, after = self._cards_before, _cards_now(cards)
        return {
            card.uuid: measure_context(before[card.uuid], after[card.uuid], replica.pids[rank], reserved_bytes)
            for card, reserved_bytes in zip(cards, replica.heartbeat.reserved_bytes, strict=False)  # none on a CPU
            if card.uuid in before and card.uuid in after
        }


@dataclass(frozen=True)
class Outcome:
    tokens: list[tuple[int, ...]]
    recoveries: list[Recovery]
    memory: list[MemoryUse]
    fast_paths: dict[str, FastPathStatus]


class Trials:
    """The doctor's random models and their prompts. No job uses the fast paths in `without`."""

    def __init__(self, folder: Path, hardware: Hardware, without: frozenset[str] = frozenset()) -> None:
        self.hardware = hardware
        self.without = without
        self._folder = folder
        self._models: dict[WriteModel, ModelInfo] = {}
        self.model = self.model_from(write_dense)
        rng = random.Random(0)
        prompts = (tuple(rng.choices(range(8, VOCAB_SIZE), k=rng.randint(20, 200))) for _ in range(16))
        self.requests = [GenerateRequest(id, prompt, NEW_TOKENS) for id, prompt in enumerate(prompts)]

    def model_from(self, write: WriteModel) -> ModelInfo:
        if write not in self._models:
            folder = write(self._folder / f"model-{len(self._models)}")
            self._models[write] = model_of(read_job({"model": folder}))
        return self._models[write]

    def run(
        self,
        devices: Sequence[Device],
        constraints: Constraints,
        prompt_tokens: int = 200,
        alter: Alter = unaltered,
        model: ModelInfo | None = None,
    ) -> Outcome:
        """Answer the prompts. `prompt_tokens` is what the plan is told, and so sets the size of the KV cache."""
        workload = Workload(prompt_tokens, prompt_tokens, NEW_TOKENS, rows=len(self.requests))
        hardware = replace(self.hardware, devices=tuple(devices))
        constraints = replace(constraints, quantize="never", offload=False, without=constraints.without | self.without)
        with closing(Trial(model or self.model, hardware, workload, constraints, alter)) as trial:
            tokens = [r.tokens if isinstance(r, GenerateResult) else () for r in trial.answer(self.requests)]
            memory = trial.memory()
        return Outcome(tokens, trial.recoveries, memory, trial.pool.fast_paths)

    def plain_tokens(self) -> list[tuple[int, ...]]:
        """transformers' own answers, on the CPU."""
        import torch
        import transformers

        model = transformers.LlamaForCausalLM.from_pretrained(self.model.checkpoint.folder, use_kernels=False)
        model.generation_config.eos_token_id = None
        outputs = (
            model.generate(torch.tensor([r.prompt]), max_new_tokens=NEW_TOKENS, do_sample=False) for r in self.requests
        )
        return [tuple(output[0, -NEW_TOKENS:].tolist()) for output in outputs]


def _cards_now(devices: Sequence[Device]) -> dict[str, Device]:
    if devices[0].kind != "cuda":
        return {}
    return {device.uuid: device for device in snapshot().devices}


def _altered(plan: Plan, alter: Alter) -> Plan:
    return replace(plan, replicas=tuple(replace(r, placements=tuple(map(alter, r.placements))) for r in plan.replicas))
