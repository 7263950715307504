"""An answer as the journal stores it, and a column that it fills."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gpuplan.job.spec.task import Task

EMPTY = "the prompt's cells are empty"
NOT_REACHED = "not reached: the run was stopped"
PASSED_OVER = "the row is not among those of `where`"  # no failure, and no table shows it
CUTS = ("input", "thinking", "answer")


@dataclass(frozen=True)
class Answer:
    """The result for one sample of one task on one row, as the journal stores it."""

    text: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    new_tokens: int = 0
    error: str | None = None
    # "truncated", "thinking", "thinking_cut", "has_own_limit" (a request in a batch file), "logprob",
    # "probabilities", "fields" (by name: the value, and its mean or probability), "value" (in a schema), "score",
    # "vector" (float32, in base64), a metric's scores, or "cells" (of several answers together)
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def cuts(self) -> list[str]:
        """What was cut short, of `CUTS`."""
        flags = ("truncated" in self.extra, "thinking_cut" in self.extra, self.finish_reason == "length")
        return [name for name, is_cut in zip(CUTS, flags, strict=True) if is_cut]

    @property
    def fills_cells(self) -> bool:
        """False if it has failed, unless that is for its length alone: then its text is kept."""
        return not self.error or (self.finish_reason == "length" and self.text is not None)


UNANSWERED = Answer(error=NOT_REACHED)


def judged(answer: Answer, unasked_limit: int | None) -> Answer:
    """A journalled answer as a table takes it: it fails at a limit that the job never set, and keeps its text."""
    if answer.error or answer.finish_reason != "length" or "has_own_limit" in answer.extra:
        return answer
    if unasked_limit is None or answer.new_tokens < unasked_limit:
        return answer
    cure = f"raise `max_new_tokens`, or set it to {unasked_limit} to accept that"
    return replace(answer, error=f"the answer was cut off at the default of {unasked_limit} tokens: {cure}")


CellGetter = Callable[[Answer], object]
# How the report sums a column up: by each value, in tenths from 0 to 1, or in bins that follow its range.
Binning = Literal["values", "tenths", "range"]
# How the cells of two runs are compared.
Likeness = Literal["exact", "word F1", "cosine", "pearson", "entities"]


@dataclass(frozen=True, kw_only=True)
class OutputColumn:
    """A column that an answer fills."""

    name: str
    type: type  # `array` for a vector, and `object` for any JSON value
    getter: CellGetter | None  # None: the cell is the prompt
    binning: Binning | None = None
    is_choice: bool = False  # its cells are the job's own words
    is_value: bool = False  # it is the answer itself, and not something about it
    options: tuple[str, ...] = ()  # all that it can hold, where the job lists them
    likeness: Likeness = "exact"
    answer_index: int = 0  # which of the row's answers fills it


def extra_column(name: str, kind: type) -> OutputColumn:
    """The column of one entry in `Answer.extra`."""
    return OutputColumn(name=name, type=kind, getter=lambda answer: answer.extra.get(name))


def value_name(task: Task, usual: str) -> str:
    """The name of the answer's own column: the task's `output`, or else what is usual for its kind."""
    return usual if task.output == Task.model_fields["output"].default else task.output


PROMPT_COLUMN = OutputColumn(name="prompt", type=str, getter=None)
TOKENS_COLUMN = OutputColumn(name="tokens", type=int, getter=lambda answer: answer.new_tokens)
