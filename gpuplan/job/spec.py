"""The job file's schema, and reading it. docs/jobs.md describes each key."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gpuplan.errors import BadInput
from gpuplan.job.base_model import JobSection, Names, Text, listed
from gpuplan.job.fields import AnswerField, format_request, parse_field
from gpuplan.job.metrics.spec import Metric
from gpuplan.job.template import Template
from gpuplan.yamlfile import read_yaml, validate

Extra = Literal["prompt", "raw", "tokens", "finish_reason"]


class Message(JobSection):
    """One turn of `messages`."""

    role: Literal["system", "user", "assistant"]
    content: Text


class Task(JobSection):
    """A prompt and its sampling settings, applied to every row. The model's own sampling defaults play no part."""

    prompt: Text | None = None
    system: str | None = None
    messages: tuple[Message, ...] = ()
    chat: bool | None = None  # None: if the model has a template
    template_args: dict[str, Any] = Field(default_factory=dict)
    raw: bool = False
    too_long: Literal["error", "truncate"] = "error"
    fields: dict[str, Any] = Field(default_factory=dict)
    output: Text = "result"
    n: int = Field(1, ge=1, le=1000)
    max_new_tokens: int = Field(256, ge=1, le=10_000_000)
    thinking_budget: int | None = Field(None, ge=0, le=10_000_000)
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0, le=2**31)
    repetition_penalty: float = Field(1.0, gt=0)
    stop: Names = ()
    seed: int | None = None

    @field_validator("chat", mode="before")
    @classmethod
    def _auto_is_none(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @field_validator("template_args")
    @classmethod
    def _type_template_args(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn text into booleans and integers: no schema does, and to a template the word "false" is true."""
        return {name: _scalar(value) for name, value in arguments.items()}

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, kind in fields.items():
            parse_field(name, kind)
        return fields

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        return self.checked()

    def checked(self) -> Self:
        """Return this task, or raise `ValueError` if its keys contradict each other."""
        if self.raw and (self.system or self.chat or self.messages):
            raise ValueError("`raw` sends the prompt as it is, so `system`, `messages` and `chat` cannot go with it.")
        if self.messages and not self.prompt and self.messages[-1].role != "user":
            raise ValueError("the last of `messages` must be the user's, for the model to answer.")
        return self

    @property
    def answer_fields(self) -> tuple[AnswerField, ...]:
        return tuple(parse_field(name, kind) for name, kind in self.fields.items())

    @property
    def turns(self) -> tuple[tuple[str, Template], ...]:
        """Each message's role and template. If there are `fields`, the last message asks for them."""
        texts = [("system", self.system), *((m.role, m.content) for m in self.messages), ("user", self.prompt)]
        turns = [(role, Template.parse(text)) for role, text in texts if text]
        if turns and self.fields and not self.raw:
            role, template = turns[-1]
            turns[-1] = (role, template.followed_by(format_request(self.answer_fields)))
        return tuple(turns)

    @property
    def columns(self) -> tuple[str, ...]:
        """The input columns that the prompt uses, in order of first use."""
        return tuple(dict.fromkeys(column for _, template in self.turns for column in template.columns))

    @property
    def fixed_prefix_length(self) -> int:
        """How many characters of the turns come before the first cell."""
        length = 0
        for _, template in self.turns:
            length += len(template.texts[0])
            if template.columns:
                break
        return length


class Job(Task):
    """A whole job file: the model, the output's columns, and the task keys that its `tasks` inherit."""

    model: str = ""  # a job of metrics alone has none
    adapter: Text | None = None
    revision: Text = "main"
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal["auto", "never", "int8", "nf4"] = "auto"
    keep: Names | None = None  # None: all
    include: Annotated[tuple[Extra, ...], BeforeValidator(listed)] = ()
    tasks: dict[Text, Task] = Field(default_factory=dict)
    metrics: Annotated[tuple[Metric, ...], BeforeValidator(listed)] = ()

    @field_validator("keep", "include", mode="before")
    @classmethod
    def _all_or_none(cls, value: Any) -> Any:
        return {"all": None, "none": ()}.get(value, value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.named_tasks and not self.model:
            raise ValueError("the key `model` is missing.")
        return self

    @property
    def named_tasks(self) -> dict[str, Task]:
        """The tasks to run, by name, each with the keys that it inherits from the job.

        A job with no `tasks` is one task, named "". A job of metrics alone has none.
        """
        inherited = {key: getattr(self, key) for key in Task.model_fields}
        if not self.tasks:
            if self.metrics and not self.turns:
                return {}
            return {"": Task.model_construct(**inherited)}
        tasks = {}
        for name, task in self.tasks.items():
            keys = inherited | {key: getattr(task, key) for key in task.model_fields_set}
            if self.prompt and task.prompt:
                keys["prompt"] = self.prompt.removesuffix("\n") + "\n" + task.prompt
            tasks[name] = Task.model_construct(**keys).checked()
        return tasks


def _scalar(value: object) -> object:
    """Convert text that spells an integer or a boolean. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return int(value)
    return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value)


def read_job(source: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
    """Read a job from a YAML file or a mapping. A model folder is looked for beside the file first."""
    if isinstance(source, Mapping):
        keys = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in source.items()}
        return validate(Job, keys, "the job")
    path = Path(source)
    job = validate(Job, read_yaml(path, "job file"), str(path))

    def resolve(name: str | None) -> str | None:
        beside = path.parent / os.path.expanduser(name or "")
        return str(beside) if name and os.path.isdir(beside) else name

    metrics = tuple(
        m.model_copy(update={"bertscore_model": resolve(m.bertscore_model), "bertscore_layer": m.layer})
        for m in job.metrics
    )
    return job.model_copy(update={"model": resolve(job.model), "adapter": resolve(job.adapter), "metrics": metrics})


def read_job_or_model(source: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
    """Read a job, or make one with default settings if `source` is a model's name."""
    if isinstance(source, Mapping) or os.path.isfile(source) or str(source).endswith((".yaml", ".yml")):
        return read_job(source)
    return read_job({"model": source})


def read_model_job(source: str) -> Job:
    """Like `read_job_or_model`, for commands that need a model: a job of metrics alone is refused."""
    job = read_job_or_model(source)
    if not job.model:
        raise BadInput(f"{source} names no `model`. Give a job that has one, or a model's name.")
    return job
