"""The job file: what to ask of which model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from gpuplan.job.template import Template
from gpuplan.yamlfile import read_yaml, validate


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Extra = Literal["prompt", "raw", "tokens", "finish_reason"]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Generation(_Keys):
    """How answers are drawn. The model's own defaults play no part."""

    max_new_tokens: int = Field(256, ge=1, le=10_000_000)
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0, le=2**31)
    repetition_penalty: float = Field(1.0, gt=0)
    stop: Names = ()
    seed: int | None = None


class Task(Generation):
    """One question, put to every row."""

    prompt: Text | None = None
    system: str | None = None
    chat: bool | None = None  # None: if the model has a template
    raw: bool = False
    too_long: Literal["error", "truncate"] = "error"

    @field_validator("chat", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @model_validator(mode="after")
    def _raw_adds_nothing(self) -> Self:
        if self.raw and (self.system or self.chat):
            raise ValueError("`raw` sends the prompt as it is, so `system` and `chat` cannot go with it.")
        return self

    @property
    def turns(self) -> tuple[tuple[str, Template], ...]:
        """Each message's role and text."""
        texts = (("system", self.system), ("user", self.prompt))
        return tuple((role, Template.parse(text)) for role, text in texts if text)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for _, template in self.turns for column in template.columns))


class Job(Task):
    model: Text
    revision: Text = "main"
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal["auto", "never", "int8", "nf4"] = "auto"
    output: Text = "result"
    keep: Names | None = None  # None: all
    include: Annotated[tuple[Extra, ...], BeforeValidator(_listed)] = ()

    @field_validator("keep", "include", mode="before")
    @classmethod
    def _all_or_none(cls, value: Any) -> Any:
        return {"all": None, "none": ()}.get(value, value) if isinstance(value, str) else value

    @property
    def tasks(self) -> tuple[Task, ...]:
        return (self,)


def read_job(source: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
    if isinstance(source, Mapping):
        keys = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in source.items()}
        return validate(Job, keys, "the job")
    path = Path(source)
    job = validate(Job, read_yaml(path, "job file"), str(path))
    beside = path.parent / os.path.expanduser(job.model)
    return job.model_copy(update={"model": str(beside)}) if os.path.isdir(beside) else job


def read_job_or_model(source: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
    if isinstance(source, Mapping) or os.path.isfile(source) or str(source).endswith((".yaml", ".yml")):
        return read_job(source)
    return read_job({"model": source})
