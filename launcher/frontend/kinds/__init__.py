"""The kinds of task, a file for each. This finds a task's kind, and answers for it from its `KindSpec`."""

import importlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar, get_args

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.output.answers import PROMPT_COLUMN, Answer, OutputColumn, extra_column
from gpuplan.job.spec.job import Job, read_job
from gpuplan.job.spec.task import Kind, ModelTask, Task
from gpuplan.launcher.frontend.chunking import ChunkingProcessor
from gpuplan.launcher.frontend.kinds.base import OPTIONAL_KEYS, KindSpec
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.planner.model.files.checkpoint import Checkpoint, find_model
from gpuplan.planner.model.spec import AUTO_CLASSES

KINDS: tuple[Kind, ...] = get_args(Kind)[1:]
_STORED_ON_REQUEST = ("logprob", "probabilities", "segments")
_SAME_AS_THEIR_CODE = ("eurobert", "falcon", "nomic_bert", "phi3")  # transformers' class was ported from it
AnyTask = TypeVar("AnyTask", bound=ModelTask)


@cache
def kind_spec(kind: str) -> KindSpec:
    """A task whose kind is not settled yet is taken to generate."""
    return importlib.import_module(f"{__name__}.{'generate' if kind == 'auto' else kind}").KIND


def kind_of(task: Task, checkpoint: Checkpoint) -> Kind:
    """The task's kind. For `auto`, it is what the model's head and files say."""
    for kind in KINDS if task.kind == "auto" else filter(None, [kind_spec(task.kind).yields_to]):
        suits = kind_spec(kind).suits
        if suits and suits(task, checkpoint):
            return kind
    return "generate" if task.kind == "auto" else task.kind


def as_its_kind(task: AnyTask, checkpoint: Checkpoint, name: str = "") -> AnyTask:
    """Settle the task's kind, and drop the inherited keys that it has no use for. One of its own is refused."""
    kind = kind_of(task, checkpoint)
    spec = kind_spec(kind)
    if spec.is_pooling:
        _check_own_code(task, spec, checkpoint)
    changes: dict[str, object] = {"kind": kind}
    unused_keys = spec.unused_keys(checkpoint)
    for key in (key for key in OPTIONAL_KEYS if key not in spec.keys or key in unused_keys):
        changes[key] = Task.model_fields[key].get_default(call_default_factory=True)
        if key in task.model_fields_set and getattr(task, key) != changes[key]:
            where = f"in the task `{name}`, " if name else ""
            why = f" That is the kind of {checkpoint.name}; `kind` names another." if task.kind == "auto" else ""
            if key in spec.keys:
                raise BadInput(
                    f"{where}`{key}` has no meaning for {checkpoint.name}. Leave it out, or change the model."
                )
            raise BadInput(f"{where}`{key}` has no meaning under `kind: {kind}`. Leave it out.{why}")
    if spec.is_pooling and "too_long" not in task.model_fields_set:
        changes["too_long"] = spec.too_long or "truncate"  # as their own libraries do
    if task.too_long == "chunk" and (task.messages_column or not spec.can_chunk):
        raise BadInput(
            f"`too_long: chunk` cannot cut {'chats' if spec.can_chunk else f'for `kind: {kind}`'}. Leave it out."
        )
    return task.model_copy(update=changes)


def find_task_model(task: ModelTask, revision: str | None = None) -> Checkpoint:
    return find_model(task.model, revision or task.revision, task.trust_remote_code, task.adapter)


def model_of(task: ModelTask) -> ModelInfo:
    """The task's model, as its kind loads it."""
    checkpoint = find_task_model(task)
    return ModelInfo.read(checkpoint, kind_spec(kind_of(task, checkpoint)).output(checkpoint))


def new_processor(args: ProcessorArgs) -> Processor:
    task, make = args.task, kind_spec(args.task.kind).processor
    if task.too_long != "chunk" or not task.columns:
        return make(args)
    extras = (*args.extras, *(["probabilities"] if task.fields else []))  # pieces are merged by those
    base = make(replace(args, task=task.model_copy(update={"too_long": "error"}), extras=extras))
    return ChunkingProcessor(task, base, args.model.shape.context_tokens)


def with_usual_input(job: Job) -> Job:
    """Give a job that names no column the one that its model most likely reads, such as `image` or `audio`."""
    if job.tasks or job.turns or job.media_columns or not job.model:
        return job
    try:
        checkpoint = find_task_model(job)
    except GpuplanError:  # the run will say what it lacks
        return job
    keys = kind_spec(kind_of(job, checkpoint)).usual_input(checkpoint)
    return read_job(job, keys) if keys else job


def task_columns(task: Task, include: Sequence[str], thinks: bool) -> Iterator[OutputColumn]:
    """The columns that one answer to `task` fills, before a task's prefix or a sample's suffix is added."""
    spec = kind_spec(task.kind)
    if thinks:
        yield extra_column("thinking", str)
    yield from spec.columns(task)
    included = {"prompt": [PROMPT_COLUMN], **spec.included(task)}
    for name in dict.fromkeys(include):
        yield from included.get(name, ())


def stored_extras(task: Task, include: Sequence[str]) -> tuple[str, ...]:
    """What `include` asks of this task that an answer holds only on request."""
    included = kind_spec(task.kind).included(task)
    return tuple(name for name in _STORED_ON_REQUEST if name in include and included.get(name))


def answer_value(task: Task, answer: Answer) -> object:
    """An answer as one Python value: text, a vector, a number, or a dict of fields or properties."""
    if answer.error:
        return None
    if task.schema is not None:
        return answer.extra["value"]
    columns = kind_spec(task.kind).columns(task)
    values = {column.name: column.getter(answer) for column in columns if column.is_value and column.getter}
    if task.fields:
        return values
    (value,) = values.values()
    return value.tolist() if isinstance(value, array) else value


def _check_own_code(task: ModelTask, spec: KindSpec, checkpoint: Checkpoint) -> None:
    """Refuse an encoder that brings its own code under a stock model's name, until the job says which is to run.

    transformers would run the stock class, and the vectors or scores would look right.
    """
    config = checkpoint.json("config.json")
    if "trust_remote_code" in task.model_fields_set or config.get("model_type") in _SAME_AS_THEIR_CODE:
        return
    if own_class := (config.get("auto_map") or {}).get(AUTO_CLASSES[spec.output(checkpoint)]):
        raise BadInput(
            f"{checkpoint.name} brings its own code ({own_class}), and a stock class may give other results. Read that "
            "code and set `trust_remote_code: true`; or set `trust_remote_code: false` to run transformers' own."
        )
