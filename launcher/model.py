"""A job's model as the supervisor knows it: files, shape and tokenizer, but no weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpuplan.job.prompts import Prompt, Prompter
from gpuplan.job.spec import Job, Task
from gpuplan.job.tokens import answer_text, end_tokens, load_tokenizer
from gpuplan.launcher.messages import Request, Sampling
from gpuplan.planner.checkpoint import Checkpoint, find_checkpoint
from gpuplan.planner.shape import ModelShape


@dataclass
class Model:
    checkpoint: Checkpoint
    shape: ModelShape

    @classmethod
    def of(cls, job: Job, revision: str | None = None) -> "Model":
        checkpoint = find_checkpoint(job.model, revision or job.revision, job.trust_remote_code)
        import transformers

        from gpuplan.planner.introspect import read_shape

        transformers.logging.set_verbosity_error()
        return cls(checkpoint, read_shape(checkpoint))

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint.folder, self.checkpoint.trust_remote_code)

    def asker(self, task: Task) -> "Asker":
        shape, config = self.shape, self.checkpoint.json("config.json")
        prompter = Prompter(task, self.tokenizer, shape.context_tokens, shape.vocab_size, shape.encoder_decoder)
        configs = (self.checkpoint.json("generation_config.json"), config, config.get("text_config") or {})
        return Asker(prompter, end_tokens(self.tokenizer, configs, prompter.chat))


@dataclass(frozen=True)
class Asker:
    """Turns a task's prompts into requests, and the tokens that come back into text."""

    prompter: Prompter
    ends: tuple[int, ...]

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> Request:
        """The draws depend on the seed and on `identity` alone, not on where the row stands."""
        task = self.prompter.task
        seed = run_seed if task.seed is None else task.seed
        own_seed = int.from_bytes(hashlib.blake2b(b"%d:" % seed + identity, digest_size=8).digest(), "little")
        sampling = Sampling(task.temperature, task.top_p, task.top_k, task.repetition_penalty, own_seed)
        return Request(id, prompt.tokens, prompt.max_new_tokens, self.ends, task.stop, sampling)

    def text(self, tokens: Sequence[int]) -> str:
        return answer_text(self.prompter.tokenizer, tokens, self.ends, self.prompter.task.stop)
