"""The job file's schema, and reading it. docs/jobs.md describes each key."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gpuplan.errors import BadInput
from gpuplan.job.metrics.spec import Metric, MetricEncoder
from gpuplan.job.spec.base_model import Names, Text, listed
from gpuplan.job.spec.reports import job_in_report
from gpuplan.job.spec.task import ModelTask
from gpuplan.job.spec.template import Template
from gpuplan.yamlfile import read_yaml, validate

Extra = Literal["prompt", "raw", "tokens", "finish_reason", "logprob", "probabilities", "segments"]

# A task that names a model of its own does not inherit these.
_OF_ONE_MODEL = ("adapter", "revision", "trust_remote_code")


class Job(ModelTask):
    """A whole job file: the output's columns, and the model and task keys that its `tasks` inherit."""

    keep: Names | None = Field(None, description="The input columns to carry over, or `none`. By default, all.")
    include: Annotated[tuple[Extra, ...], BeforeValidator(listed)] = Field((), description="Extra columns.")
    kv_dtype: Literal["auto", "fp8"] = Field("auto", description="`fp8` halves the KV cache, and changes answers.")
    tasks: dict[Text, ModelTask] = Field(
        default_factory=dict, description="Several tasks, by name. Each inherits the keys that it leaves out."
    )
    metrics: Annotated[tuple[Metric, ...], BeforeValidator(listed)] = Field(
        (), description="Comparisons of prediction columns with a reference column."
    )

    @field_validator("keep", "include", mode="before")
    @classmethod
    def _all_or_none(cls, value: Any) -> Any:
        return {"all": None, "none": ()}.get(value, value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name, task in self.named_tasks.items():
            if not task.model:
                raise ValueError("the key `model` is missing" + (f", here or in the task `{name}`." if name else "."))
            names = list(self.tasks)
            if task.otherwise and task.otherwise not in names[: names.index(name) if name else 0]:
                raise ValueError(f"`otherwise` must name an earlier task, and `{task.otherwise}` is none.")
            if task.otherwise and not task.where:
                raise ValueError(f"the task `{name}` has `otherwise`, but no `where` that leaves rows to it.")
        return self

    @property
    def named_tasks(self) -> dict[str, ModelTask]:
        """The tasks to run, by name, each with the keys that it inherits from the job.

        A job with no `tasks` is one task, named "". A job of metrics alone has none.
        """
        inherited = {key: getattr(self, key) for key in ModelTask.model_fields}
        if not self.tasks:
            if self.metrics and not (self.turns or self.media_columns):
                return {}
            return {"": ModelTask.model_construct(self.model_fields_set & inherited.keys(), **inherited).with_verdict()}
        tasks = {}
        for name, task in self.tasks.items():
            own = {key: getattr(task, key) for key in task.model_fields_set}
            keys = inherited | own | {"where": self.where | task.where}
            if self.model and keys["model"] != self.model:
                keys |= {key: getattr(task, key) for key in _OF_ONE_MODEL}
            if self.prompt and task.prompt:
                if twice := set(Template.parse(self.prompt).columns) & set(Template.parse(task.prompt).columns):
                    raise ValueError(
                        f"the prompt of the task `{name}` follows the job's, and both name {{{min(twice)}}}, so the "
                        "model would read it twice. Leave it out of one, or give each task a whole prompt of its own."
                    )
                keys["prompt"] = self.prompt.removesuffix("\n") + "\n" + task.prompt
            # Only a task's own keys count as set, so that a classifier may inherit `max_new_tokens`.
            counted = {"too_long", "trust_remote_code"} if keys["model"] == self.model else {"too_long"}
            given = task.model_fields_set | (self.model_fields_set & counted)
            tasks[name] = ModelTask.model_construct(given, **keys).checked().with_verdict()
        return tasks

    def keys_given_to(self, task_name: str) -> frozenset[str]:
        """The keys that the user has set for a task, on it or on the job."""
        own = self.tasks[task_name].model_fields_set if task_name else ()
        return frozenset(self.model_fields_set.union(own))

    @property
    def input_columns(self) -> list[str]:
        """The columns that the tasks name, less those that look like a task's own."""
        names = list(dict.fromkeys(name for task in self.named_tasks.values() for name in task.source_columns))
        return [name for name in names if not name.startswith(tuple(f"{task}_" for task in self.tasks))] or names

    @property
    def metric_encoders(self) -> list[MetricEncoder]:
        encoders = {metric.encoder(name) for metric in self.metrics for name in metric.use}
        return sorted(filter(None, encoders))

    @property
    def models(self) -> list[str]:
        """The names of the tasks' models."""
        return list(dict.fromkeys(task.model for task in self.named_tasks.values()))


Keys = Mapping[str, Any]
JobSource = str | os.PathLike[str] | Keys | Job


def read_job(source: JobSource, changes: Keys | None = None, defaults: Keys | None = None) -> Job:
    """Read a job from a YAML file, a report or a mapping. Model folders and schemas are sought beside the file first.

    `changes` overrule its keys, and `defaults` fill in those that it lacks. A change's key may be a dotted path.
    """
    if isinstance(source, Job):
        source = source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        return validate(Job, _with_files(_changed({**(defaults or {}), **source}, changes), Path()), "the job")
    path = Path(source)
    keys = job_in_report(path) or read_yaml(path, "job file")
    if isinstance(keys, Mapping):
        keys = _with_files(_changed({**(defaults or {}), **keys}, changes), path.parent)
    job = validate(Job, keys, f"{path}, with the keys given beside it" if changes else str(path))

    def resolve(name: str | None) -> str | None:
        beside = path.parent / os.path.expanduser(name or "")
        return str(beside) if name and os.path.isdir(beside) else name

    def folders_of(task: ModelTask) -> dict[str, Any]:
        return {key: resolve(getattr(task, key)) for key in task.model_fields_set & {"model", "adapter"}}

    metrics = tuple(metric.with_model_found(resolve) for metric in job.metrics)
    tasks = {name: task.model_copy(update=folders_of(task)) for name, task in job.tasks.items()}
    return job.model_copy(update=folders_of(job) | {"metrics": metrics, "tasks": tasks})


def _with_files(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A job's or a task's keys, with paths as text and a schema's file read in."""
    plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in keys.items()}
    schema = plain.get("schema")
    if isinstance(schema, str) and not schema.lstrip().startswith("{"):
        beside = folder / os.path.expanduser(schema)
        plain["schema"] = read_yaml(beside if os.path.exists(beside) else Path(schema), "schema")
    if isinstance(tasks := plain.get("tasks"), Mapping):
        plain["tasks"] = {
            name: _with_files(task, folder) if isinstance(task, Mapping) else task for name, task in tasks.items()
        }
    return plain


def _changed(keys: Keys, changes: Keys | None) -> dict[str, Any]:
    changed = dict(keys)
    for path, value in (changes or {}).items():
        name, _, rest = path.partition(".")
        inner = changed.get(name) or {}
        if rest and not isinstance(inner, Mapping):
            raise BadInput(f"`{path}` cannot be set, since `{name}` holds no keys. Set all of `{name}`.")
        changed[name] = _changed(inner, {rest: value}) if rest else value
    return changed


def read_job_or_model(source: JobSource, changes: Keys | None = None) -> Job:
    """Read a job, or make one if `source` is a model's name."""
    if isinstance(source, Mapping | Job) or os.path.isfile(source) or str(source).endswith((".yaml", ".yml", ".json")):
        return read_job(source, changes)
    return read_job({"model": source}, changes)


def read_model_job(source: str, changes: Keys | None = None) -> Job:
    """Like `read_job_or_model`, for commands that need a model: a job of metrics alone is refused."""
    job = read_job_or_model(source, changes)
    if not job.model:
        raise BadInput(f"{source} names no `model`. Give a job that has one, or a model's name.")
    return job
