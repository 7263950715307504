"""The output table's columns: which of the input's are kept, and what answers and metrics add."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpuplan.job.metrics.spec import COLUMNS, Metric
from gpuplan.job.spec import Job, Task
from gpuplan.job.table import find_column

EMPTY = "the prompt's cells are empty"
NOT_REACHED = "not reached: the run was stopped"


@dataclass(frozen=True)
class Answer:
    """The result for one sample of one task on one row, as the journal stores it."""

    text: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    new_tokens: int = 0
    error: str | None = None
    # "truncated", "thinking", "fields" (by name: the value, and its mean or probability), or a metric's scores
    extra: dict[str, Any] = field(default_factory=dict)


CellGetter = Callable[[Answer], object]


@dataclass(frozen=True, kw_only=True)
class OutputColumn:
    """A column that an answer fills."""

    name: str
    type: type
    getter: CellGetter | None  # None: the cell is the prompt
    summarised: bool = False  # whether the report has its mean or histogram
    is_choice: bool = False  # its cells are the job's own words
    answer_index: int = 0  # which of the row's answers fills it


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One metric of one prediction column.

    `reference` and `prediction` index a row's input cells followed by the cells that its answers add.
    """

    metric: Metric
    name: str
    reference: int
    prediction: int
    columns: tuple[str, ...]


# The columns that `include` can name.
_EXTRA_COLUMNS = {
    column.name: column
    for column in (
        OutputColumn(name="prompt", type=str, getter=None),
        OutputColumn(name="raw", type=str, getter=lambda answer: answer.text),
        OutputColumn(name="tokens", type=int, getter=lambda answer: answer.new_tokens),
        OutputColumn(name="finish_reason", type=str, getter=lambda answer: answer.finish_reason),
    )
}


class Outputs:
    """The layout of the output table: kept input columns, then answers, then scores, then `error`.

    No new column takes the name of a kept one or of another new one; `notes` says where one was renamed.
    """

    def __init__(self, job: Job, inputs: Sequence[str], thinks: bool = False) -> None:
        self.kept = list(range(len(inputs))) if job.keep is None else [find_column(inputs, n) for n in job.keep]
        self.kept_names = tuple(inputs[i] for i in self.kept)
        self.notes: list[str] = []
        self._taken_names = {name.strip().casefold() for name in self.kept_names}

        self.slots: list[tuple[int, int]] = []  # the task index and the sample index of each of a row's answers
        self.columns: list[OutputColumn] = []
        for task_index, (task_name, task) in enumerate(job.named_tasks.items()):
            prefix = f"{task_name}_" if task_name else ""
            for sample in range(task.n):
                suffix = f"_{sample + 1}" if task.n > 1 else ""
                for column in _task_columns(task, job.include, thinks):
                    name = self._claim_name(prefix + column.name + suffix)
                    self.columns.append(replace(column, name=name, answer_index=len(self.slots)))
                self.slots.append((task_index, sample))

        self.comparisons = list(self._comparisons(job, inputs))
        scores = [name for comparison in self.comparisons for name in comparison.columns]
        self.names = (*(column.name for column in self.columns), *scores, self._claim_name("error"))
        self.types = (*(column.type for column in self.columns), *(float for _ in scores), str)
        self.summarised = (*(column.name for column in self.columns if column.summarised), *scores)

    @property
    def generated(self) -> dict[int, type]:
        """The type of each new column, by its index in the output table."""
        return dict(enumerate(self.types, len(self.kept)))

    @property
    def free_text(self) -> list[int]:
        """The indices in the output table of the new columns that may hold any text."""
        choices = {index for index, column in enumerate(self.columns, len(self.kept)) if column.is_choice}
        return [index for index, kind in self.generated.items() if kind is str and index not in choices]

    def cells(self, answers: Sequence[Answer], prompt: Callable[[int], str]) -> tuple[object, ...]:
        """The cells that a row's answers add. `answers` follows `slots`, and `prompt` takes a task's index."""

        def cell(column: OutputColumn) -> object:
            answer = answers[column.answer_index]
            if answer.error:
                return None
            if column.getter:
                return column.getter(answer)
            task_index, _ = self.slots[column.answer_index]
            return prompt(task_index)

        return tuple(map(cell, self.columns))

    def _comparisons(self, job: Job, inputs: Sequence[str]) -> Iterator[Comparison]:
        generated = [column.name for column in self.columns]

        def index_of(name: str) -> int:
            if name in generated:
                return len(inputs) + generated.index(name)
            return find_column([*inputs, *generated], name)

        for metric in job.metrics:
            for prediction in metric.prediction:
                for name in dict.fromkeys(metric.use):
                    yield Comparison(
                        metric=metric,
                        name=name,
                        columns=tuple(self._claim_name(f"{prediction}_{column}") for column in COLUMNS[name]),
                        reference=index_of(metric.reference),
                        prediction=index_of(prediction),
                    )

    def _claim_name(self, wanted: str) -> str:
        """Reserve a column name: `wanted`, with `_new` added for as long as it is taken."""
        name = wanted
        while name.strip().casefold() in self._taken_names:
            name += "_new"
        if name != wanted:
            self.notes.append(f"There is already a column `{wanted}`, so the new one is called `{name}`.")
        self._taken_names.add(name.strip().casefold())
        return name


def _task_columns(task: Task, include: Sequence[str], thinks: bool) -> Iterator[OutputColumn]:
    """The columns that one answer to `task` fills, before a task's prefix or a sample's suffix is added."""
    if thinks:
        yield OutputColumn(name="thinking", type=str, getter=lambda answer: answer.extra.get("thinking"))
    if not task.fields:
        yield OutputColumn(name=task.output, type=str, getter=lambda answer: (answer.text or "").strip())
    for answer_field in task.answer_fields:
        name = answer_field.name
        value = _field_getter(name, 0)
        statistic = _field_getter(name, 1)
        if answer_field.kind == "integer":
            yield OutputColumn(name=name, type=int, getter=value, summarised=True)
            yield OutputColumn(name=f"{name}_mean", type=float, getter=statistic)
        elif answer_field.kind == "choice":
            yield OutputColumn(name=name, type=str, getter=value, summarised=True, is_choice=True)
            yield OutputColumn(name=f"{name}_prob", type=float, getter=statistic)
        else:
            yield OutputColumn(name=name, type=str, getter=value)
    for name in dict.fromkeys(include):
        yield _EXTRA_COLUMNS[name]


def _field_getter(name: str, index: int) -> CellGetter:
    return lambda answer: answer.extra["fields"][name][index]
