"""The output table's columns: which of the input's are kept, and what answers and metrics add."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuplan.job.metrics.spec import COLUMNS, Metric
from gpuplan.job.spec import Job, Task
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
    # "truncated", "thinking", "fields" (by name: the value, and its mean or probability), or a metric's scores
    extra: dict[str, Any] = field(default_factory=dict)


Value = Callable[[Answer], object]


@dataclass(frozen=True)
class Column:
    name: str
    type: type
    slot: int
    value: Value | None  # None: the slot's prompt
    summarised: bool = False  # a score or a choice


@dataclass(frozen=True)
class Comparison:
    """One metric of one prediction. The two sides are places among the input's and the answers' cells."""

    metric: Metric
    name: str
    reference: int
    prediction: int
    columns: tuple[str, ...]


_EXTRAS: dict[str, tuple[type, Value | None]] = {
    "prompt": (str, None),
    "raw": (str, lambda answer: answer.text),
    "tokens": (int, lambda answer: answer.new_tokens),
    "finish_reason": (str, lambda answer: answer.finish_reason),
}


def slots_of(job: Job) -> list[tuple[int, int]]:
    """The task and the sample number of each question that a row is asked."""
    return [(at, sample) for at, task in enumerate(job.questions.values()) for sample in range(task.n)]


class Outputs:
    def __init__(self, job: Job, inputs: Sequence[str], thinks: bool = False) -> None:
        self.kept = list(range(len(inputs))) if job.keep is None else [find_column(inputs, n) for n in job.keep]
        self.kept_names = tuple(inputs[at] for at in self.kept)
        self.notes: list[str] = []
        self.slots = slots_of(job)
        self._taken = {name.strip().casefold() for name in self.kept_names}
        self.columns: list[Column] = []
        named = list(job.questions.items())
        for slot, (at, sample) in enumerate(self.slots):
            prefix, suffix = f"{named[at][0]}_" if named[at][0] else "", f"_{sample + 1}" if named[at][1].n > 1 else ""
            for name, kind, value, summarised in _columns(named[at][1], job.include, thinks):
                self.columns.append(Column(self._free(prefix + name + suffix), kind, slot, value, summarised))
        self.comparisons = list(self._comparisons(job, inputs))
        scores = [name for comparison in self.comparisons for name in comparison.columns]
        self.names = (*(column.name for column in self.columns), *scores, self._free("error"))
        self.types = (*(column.type for column in self.columns), *(float for _ in scores), str)
        self.summarised = (*(column.name for column in self.columns if column.summarised), *scores)

    @property
    def generated(self) -> dict[int, type]:
        return dict(enumerate(self.types, len(self.kept)))

    def cells(self, answers: Sequence[Answer], prompt: Callable[[int], str]) -> tuple[object, ...]:
        """What a row's answers add, from the answer in each slot."""

        def cell(column: Column) -> object:
            answer = answers[column.slot]
            if answer.error:
                return None
            return column.value(answer) if column.value else prompt(self.slots[column.slot][0])

        return tuple(map(cell, self.columns))

    def _comparisons(self, job: Job, inputs: Sequence[str]) -> Iterator[Comparison]:
        generated = [column.name for column in self.columns]

        def place(name: str) -> int:
            return (
                len(inputs) + generated.index(name) if name in generated else find_column([*inputs, *generated], name)
            )

        for metric in job.metrics:
            for prediction in metric.prediction:
                for name in dict.fromkeys(metric.use):
                    columns = tuple(self._free(f"{prediction}_{column}") for column in COLUMNS[name])
                    yield Comparison(metric, name, place(metric.reference), place(prediction), columns)

    def _free(self, wanted: str) -> str:
        name = wanted
        while name.strip().casefold() in self._taken:
            name += "_new"
        if name != wanted:
            self.notes.append(f"There is already a column `{wanted}`, so the new one is called `{name}`.")
        self._taken.add(name.strip().casefold())
        return name


def _columns(task: Task, include: Sequence[str], thinks: bool) -> Iterator[tuple[str, type, Value | None, bool]]:
    def part(name: str, at: int) -> Value:
        return lambda answer: answer.extra["fields"][name][at]

    if thinks:
        yield "thinking", str, lambda answer: answer.extra.get("thinking"), False
    if not task.fields:
        yield task.output, str, lambda answer: (answer.text or "").strip(), False
    for one in task.answer_fields:
        yield one.name, int if one.kind == "integer" else str, part(one.name, 0), one.kind != "text"
        if one.kind != "text":
            yield f"{one.name}_{'mean' if one.kind == 'integer' else 'prob'}", float, part(one.name, 1), False
    for name in dict.fromkeys(include):
        yield name, *_EXTRAS[name], False
