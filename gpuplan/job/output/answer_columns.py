"""The columns of a written answer: its text, its fields, or its schema's properties."""

from collections.abc import Iterator
from dataclasses import replace

from gpuplan.job.output.answers import TOKENS_COLUMN, Answer, Binning, CellGetter, OutputColumn, extra_column
from gpuplan.job.spec.fields import AnswerField
from gpuplan.job.spec.schema import JsonSchema, is_choice, property_types
from gpuplan.job.spec.task import Task


def written_columns(task: Task) -> list[OutputColumn]:
    columns = _whole_columns(task)
    return [_of_pieces(column, task) for column in columns] if task.too_long == "chunk" else columns


def _of_pieces(column: OutputColumn, task: Task) -> OutputColumn:
    """Under `too_long: chunk`, a column that has no probabilities holds a list, with an item for each piece."""
    getter = column.getter
    assert getter is not None
    if task.fields and (column.options or not column.is_value or column.name in _with_row_choices(task)):
        return column
    listed = replace(column, type=object, binning=None, is_choice=False, likeness="word F1")
    if task.schema is not None:
        return replace(listed, getter=lambda a: [getter(Answer(extra={"value": one})) for one in a.extra["value"]])
    return listed if task.fields else replace(listed, getter=lambda answer: answer.extra["texts"])


def _with_row_choices(task: Task) -> list[str]:
    return [field.name for field in task.answer_fields if field.templates]


def _whole_columns(task: Task) -> list[OutputColumn]:
    if task.schema is not None:
        return list(_schema_columns(task.schema, task.output))
    if task.fields:
        fields = task.answer_fields[:-1] if task.compare else task.answer_fields  # its verdict is of both orders
        return [column for field in fields for column in _field_columns(field)]
    return [
        OutputColumn(
            name=task.output, type=str, getter=lambda a: (a.text or "").strip(), is_value=True, likeness="word F1"
        )
    ]


def included_columns(task: Task) -> dict[str, list[OutputColumn]]:
    """The columns that each name under `include` adds."""
    return {
        "raw": [OutputColumn(name="raw", type=str, getter=lambda answer: answer.text)],
        "tokens": [TOKENS_COLUMN],
        "finish_reason": [OutputColumn(name="finish_reason", type=str, getter=lambda answer: answer.finish_reason)],
        "logprob": [extra_column("logprob", float)],
        "probabilities": [_probabilities_column(field.name) for field in task.answer_fields if field.options],
    }


def _probabilities_column(name: str) -> OutputColumn:
    return OutputColumn(name=f"{name}_probabilities", type=object, getter=lambda a: a.extra["probabilities"][name])


def _schema_columns(schema: JsonSchema, output: str) -> Iterator[OutputColumn]:
    types = property_types(schema)
    if not types:  # it is no object, or lists no properties
        yield replace(extra_column("value", object), name=output, is_value=True)
    for name, kind in types.items():
        binning: Binning | None = "range" if kind in (int, float) else None
        is_listed = kind in (str, bool) and is_choice(schema, name)
        getter = _property_getter(name, kind)
        yield OutputColumn(
            name=name,
            type=kind,
            getter=getter,
            binning="values" if is_listed else binning,
            is_choice=is_listed,
            is_value=True,
            likeness="word F1" if kind is str and not is_listed else "exact",
        )


def _field_columns(answer_field: AnswerField) -> Iterator[OutputColumn]:
    name = answer_field.name
    value = OutputColumn(name=name, type=str, getter=lambda a: a.extra["fields"][name][0], is_value=True)
    statistic = OutputColumn(name=name, type=float, getter=lambda a: a.extra["fields"][name][1])
    match answer_field.kind:
        case "integer":
            yield replace(value, type=int, binning="values", options=answer_field.options)
            yield replace(statistic, name=f"{name}_mean")
        case "choice":
            listed = replace(value, binning="values", is_choice=True, options=answer_field.options)
            yield value if answer_field.templates else listed
            yield replace(statistic, name=f"{name}_prob")
        case "number":
            yield replace(value, type=int if answer_field.is_whole else float, binning="range")
        case "text":
            yield replace(value, likeness="word F1")


def _property_getter(name: str, kind: type) -> CellGetter:
    def cell(answer: Answer) -> object:
        whole = answer.extra["value"]
        value = whole.get(name) if isinstance(whole, dict) else None
        return kind(value) if kind in (int, float) and value is not None else value

    return cell
