"""The output table's columns: which of the input's are kept, and what each answer adds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuplan.job.spec import Job
from gpuplan.job.table import find_column

EMPTY = "the prompt's cells are empty"
NOT_REACHED = "not reached: the run was stopped"


@dataclass(frozen=True)
class Answer:
    text: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    new_tokens: int = 0
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Column:
    name: str
    type: type
    slot: int
    value: Callable[[Answer], object] | None  # None: the slot's prompt


_EXTRAS: dict[str, tuple[type, Callable[[Answer], object] | None]] = {
    "prompt": (str, None),
    "raw": (str, lambda answer: answer.text),
    "tokens": (int, lambda answer: answer.new_tokens),
    "finish_reason": (str, lambda answer: answer.finish_reason),
}


class Outputs:
    def __init__(self, job: Job, inputs: Sequence[str]) -> None:
        self.kept = list(range(len(inputs))) if job.keep is None else [find_column(inputs, n) for n in job.keep]
        self.kept_names = tuple(inputs[at] for at in self.kept)
        self.notes: list[str] = []
        self.slots = [(0, 0)]  # the task and the sample number of each question that a row is asked
        self._taken = {name.strip().casefold() for name in self.kept_names}
        self.columns = [Column(self._free(job.output), str, 0, lambda answer: (answer.text or "").strip())]
        for name in dict.fromkeys(job.include):
            self.columns.append(Column(self._free(name), _EXTRAS[name][0], 0, _EXTRAS[name][1]))
        self.names = (*(column.name for column in self.columns), self._free("error"))

    @property
    def generated(self) -> dict[int, type]:
        types = [*(column.type for column in self.columns), str]
        return dict(enumerate(types, len(self.kept)))

    def cells(self, answers: Sequence[Answer], prompt: Callable[[int], str]) -> tuple[object, ...]:
        """The new cells of a row, from its answer in each slot."""

        def cell(column: Column) -> object:
            answer = answers[column.slot]
            if answer.error:
                return None
            return column.value(answer) if column.value else prompt(self.slots[column.slot][0])

        errors = dict.fromkeys(answer.error for answer in answers if answer.error)
        return (*map(cell, self.columns), "; ".join(errors) or None)

    def _free(self, wanted: str) -> str:
        name = wanted
        while name.strip().casefold() in self._taken:
            name += "_new"
        if name != wanted:
            self.notes.append(f"There is already a column `{wanted}`, so the new one is called `{name}`.")
        self._taken.add(name.strip().casefold())
        return name
