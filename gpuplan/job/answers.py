"""An answer as the journal stores it, and the columns that it fills."""

import base64
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gpuplan.job.fields import AnswerField
from gpuplan.job.schema import is_choice, property_types
from gpuplan.job.task import Task

EMPTY = "the prompt's cells are empty"
NOT_REACHED = "not reached: the run was stopped"
CUTS = ("input", "thinking", "answer")
MAX_EXPONENT = 700  # beyond it, a float overflows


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
    # "vector" (float32, in base64), or a metric's scores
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

CellGetter = Callable[[Answer], object]
# How the report sums a column up: by each value, in tenths from 0 to 1, or in bins that follow its range.
Binning = Literal["values", "tenths", "range"]


@dataclass(frozen=True, kw_only=True)
class OutputColumn:
    """A column that an answer fills."""

    name: str
    type: type  # `array` for a vector, and `object` for any JSON value
    getter: CellGetter | None  # None: the cell is the prompt
    binning: Binning | None = None
    is_choice: bool = False  # its cells are the job's own words
    is_value: bool = False  # it is the answer itself, and not something about it
    answer_index: int = 0  # which of the row's answers fills it


def task_columns(task: Task, include: Sequence[str], thinks: bool) -> Iterator[OutputColumn]:
    """The columns that one answer to `task` fills, before a task's prefix or a sample's suffix is added."""
    if thinks:
        yield _extra("thinking", str)
    yield from _own_columns(task)
    for name in dict.fromkeys(include):
        if name == "probabilities":
            yield from _probability_columns(task)
        elif task.generates or name == "prompt" or (name == "tokens" and task.kind == "score"):
            yield _INCLUDED[name]


def answer_value(task: Task, answer: Answer) -> object:
    """An answer as one Python value: text, a vector, a number, or a dict of fields or properties."""
    if answer.error:
        return None
    if task.schema is not None:
        return answer.extra["value"]
    values = {column.name: column.getter(answer) for column in _own_columns(task) if column.is_value and column.getter}
    if task.fields:
        return values
    (value,) = values.values()
    return value.tolist() if isinstance(value, array) else value


def stored_extras(task: Task, include: Sequence[str]) -> tuple[str, ...]:
    """What `include` asks of this task that an answer holds only on request."""
    applies = {"logprob": task.generates, "probabilities": any(_probability_columns(task))}
    return tuple(name for name in applies if applies[name] and name in include)


def packed_vector(float32_bytes: bytes) -> str:
    return base64.b64encode(float32_bytes).decode()


def _own_columns(task: Task) -> Iterator[OutputColumn]:
    def named(usual: str) -> str:
        return usual if task.output == Task.model_fields["output"].default else task.output

    match task.kind:
        case "classify":
            label = named("label")
            yield OutputColumn(name=label, type=str, getter=lambda a: a.text, binning="values", is_value=True)
            yield replace(_extra("score", float), name=f"{label}_prob")
        case "embed":
            yield OutputColumn(name=named("embedding"), type=array, getter=_vector, is_value=True)
        case "rerank" | "regress":
            yield replace(_extra("score", float), name=named("score"), binning="range", is_value=True)
        case "score":
            yield replace(_extra("logprob", float), name=named("logprob"), binning="range", is_value=True)
            yield OutputColumn(name="perplexity", type=float, getter=_perplexity, binning="range")
        case _ if task.schema is not None:
            yield from _schema_columns(task.schema, task.output)
        case _ if task.fields:
            yield from (column for answer_field in task.answer_fields for column in _field_columns(answer_field))
        case _:
            yield OutputColumn(name=task.output, type=str, getter=lambda a: (a.text or "").strip(), is_value=True)


def _schema_columns(schema: dict[str, Any], output: str) -> Iterator[OutputColumn]:
    types = property_types(schema)
    if not types:  # it is no object, or lists no properties
        yield replace(_extra("value", object), name=output)
    for name, kind in types.items():
        binning: Binning | None = "range" if kind in (int, float) else None
        is_listed = kind in (str, bool) and is_choice(schema, name)
        getter = _property_getter(name, kind)
        yield OutputColumn(
            name=name, type=kind, getter=getter, binning="values" if is_listed else binning, is_choice=is_listed
        )


def _field_columns(answer_field: AnswerField) -> Iterator[OutputColumn]:
    name = answer_field.name
    value = OutputColumn(name=name, type=str, getter=lambda a: a.extra["fields"][name][0], is_value=True)
    statistic = OutputColumn(name=name, type=float, getter=lambda a: a.extra["fields"][name][1])
    match answer_field.kind:
        case "integer":
            yield replace(value, type=int, binning="values")
            yield replace(statistic, name=f"{name}_mean")
        case "choice":
            yield value if answer_field.templates else replace(value, binning="values", is_choice=True)
            yield replace(statistic, name=f"{name}_prob")
        case "number":
            yield replace(value, type=int if answer_field.is_whole else float, binning="range")
        case "text":
            yield value


def _probability_columns(task: Task) -> Iterator[OutputColumn]:
    def of_field(name: str) -> CellGetter:
        return lambda answer: answer.extra["probabilities"][name]

    if task.kind == "classify":
        yield _extra("probabilities", object)
    for answer_field in task.answer_fields:
        if answer_field.options:
            yield OutputColumn(
                name=f"{answer_field.name}_probabilities", type=object, getter=of_field(answer_field.name)
            )


def _extra(name: str, kind: type) -> OutputColumn:
    return OutputColumn(name=name, type=kind, getter=lambda answer: answer.extra.get(name))


def _property_getter(name: str, kind: type) -> CellGetter:
    def cell(answer: Answer) -> object:
        whole = answer.extra["value"]
        value = whole.get(name) if isinstance(whole, dict) else None
        return kind(value) if kind in (int, float) and value is not None else value

    return cell


def _vector(answer: Answer) -> "array[float]":
    return array("f", base64.b64decode(answer.extra["vector"]))


def _perplexity(answer: Answer) -> float:
    return math.exp(min(MAX_EXPONENT, -answer.extra["logprob"] / answer.new_tokens))


# The columns that `include` can name.
_INCLUDED = {
    column.name: column
    for column in (
        OutputColumn(name="prompt", type=str, getter=None),
        OutputColumn(name="raw", type=str, getter=lambda answer: answer.text),
        OutputColumn(name="tokens", type=int, getter=lambda answer: answer.new_tokens),
        OutputColumn(name="finish_reason", type=str, getter=lambda answer: answer.finish_reason),
        _extra("logprob", float),
    )
}
