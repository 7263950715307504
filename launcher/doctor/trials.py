"""Small jobs on a random model, through the same pool and workers as a real run."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpuplan.job.spec import read_job
from gpuplan.launcher.doctor.tiny import VOCAB_SIZE, byte_tokenizer
from gpuplan.launcher.events import Recovery
from gpuplan.launcher.messages import Request, Shortcut
from gpuplan.launcher.model import Model
from gpuplan.launcher.orders import Conduct
from gpuplan.launcher.placer import Placer
from gpuplan.launcher.pool import Pool
from gpuplan.planner.hardware import Device, Hardware
from gpuplan.planner.plan import Limits, Placement, Plan, Workload

LAYERS = 16  # a stage on each card of the largest servers
NEW_TOKENS = 8


@dataclass(frozen=True)
class Outcome:
    tokens: list[tuple[int, ...]]
    recoveries: list[Recovery]
    peaks: list[tuple[Placement, int]]
    shortcuts: dict[str, Shortcut]


class Trials:
    def __init__(self, folder: Path, hardware: Hardware) -> None:
        import torch
        import transformers

        self.hardware = hardware
        transformers.logging.disable_progress_bar()
        config = transformers.LlamaConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=256,
            intermediate_size=1024,
            num_hidden_layers=LAYERS,
            num_attention_heads=8,
            num_key_value_heads=4,
            initializer_range=0.05,
        )
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        self.model = Model.of(read_job({"model": folder}))
        rng = random.Random(0)
        prompts = (tuple(rng.choices(range(8, VOCAB_SIZE), k=rng.randint(20, 200))) for _ in range(16))
        self.requests = [Request(id, prompt, NEW_TOKENS) for id, prompt in enumerate(prompts)]

    def run(
        self,
        devices: Sequence[Device],
        limits: Limits,
        prompt_tokens: int = 200,
        alter: Callable[[Placement], Placement] = lambda placement: placement,
    ) -> Outcome:
        events: list[object] = []
        workload = Workload(prompt_tokens, prompt_tokens, NEW_TOKENS, rows=len(self.requests))
        hardware = replace(self.hardware, devices=tuple(devices))
        placer = Placer(
            self.model.shape,
            workload,
            replace(limits, quantize="never", offload=False),
            lambda: hardware,
            events.append,
        )
        pool = Pool(
            self.model.checkpoint,
            _altered(placer.first(wait=False), alter),
            placer,
            Conduct(hang_seconds=30),
            events.append,
        )
        try:
            pool.await_all()
            tokens = [result.tokens for result in pool.answer(self.requests)]
        finally:
            pool.close()
        recoveries = [event for event in events if isinstance(event, Recovery)]
        return Outcome(tokens, recoveries, list(pool.peaks.values()), pool.shortcuts)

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


def _altered(plan: Plan, alter: Callable[[Placement], Placement]) -> Plan:
    return replace(plan, replicas=tuple(replace(r, placements=tuple(map(alter, r.placements))) for r in plan.replicas))
