"""What every kind of task has in the supervisor: from rows to requests, and from results to answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from gpuplan.errors import BadPrompt
from gpuplan.job.decoding.answer_format import AnswerFormat
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.request import FailedResult, Request, Result

DECIMALS = 6  # of a mean or a probability; float32 holds no more
MIN_PROBABILITY = 1e-300  # stands for 0, whose logarithm JSON cannot hold


def log_probability(probability: float) -> float:
    return math.log(max(probability, MIN_PROBABILITY))


@dataclass(frozen=True)
class ProcessorArgs:
    model: ModelInfo
    task: Task  # whose kind is settled
    date: datetime | None = None  # that a chat template takes for today
    extras: Sequence[str] = ()  # what answers are to hold besides, by its name under `include`
    given_keys: Collection[str] = ()  # that the user has set, on the task or on its job


class Processor(ABC):
    """One task on one model. It shares the model's tokenizer, so only one thread may use it at a time."""

    max_new_tokens = 0
    unasked_limit: int | None = None  # `max_new_tokens`, where the job has left it at its default
    dimensions = 0  # of an answer that is a vector
    answer_format: AnswerFormat | None = None  # of a task that generates

    def __init__(
        self, task: Task, tokenizer: Tokenizer, notes: Sequence[str] = (), warnings: Sequence[str] = ()
    ) -> None:
        """`notes` and `warnings` are what the user should know before the first prompt."""
        self.task = task
        self.tokenizer = tokenizer
        self.notes = list(notes)
        self.warnings = list(warnings)

    @abstractmethod
    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        """Each row's prompt, or why it has none. A batch is several times as fast as single rows."""

    @abstractmethod
    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> Request:
        """The request for a prompt. Its samples depend on the seed and `identity` alone, not on the row's position."""

    @abstractmethod
    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        """The answer in a result of the request's own kind."""

    def answer(self, result: Result, prompt: Prompt) -> Answer:
        if isinstance(result, FailedResult):
            answer = Answer(finish_reason=result.finish_reason, error=result.error)
        else:
            answer = self._answer(result, prompt)
        extra = {"truncated": True} | answer.extra if prompt.truncated else answer.extra
        return replace(answer, prompt_tokens=len(prompt.tokens), extra=extra)

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        """One answer from those of a row's pieces, none of which has failed. A kind that can be chunked has this."""
        raise NotImplementedError

    def shows_thinking(self, result: Result, prompt: Prompt) -> bool:
        """True if the answer opens with thinking that the model's files did not announce, and so must be redone."""
        return False

    def prompt_text(self, row: RowInput) -> str:
        """A row's prompt as the dashboard shows it. This must be quick."""
        return "\n".join(template.render(row.cells) for template in self.task.templates)

    def shown(self, row: RowInput) -> str:
        """Exactly what the model reads for a row, special tokens included."""
        (prompt,) = self.prompts([row])
        tokens = [] if isinstance(prompt, BadPrompt) else [*prompt.tokens, *prompt.continuation]
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
