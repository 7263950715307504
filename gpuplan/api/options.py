"""Keyword arguments, which are the command line's flags by other names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gpuplan.errors import BadInput, nearest
from gpuplan.job.spec.job import Job
from gpuplan.job.table import ReadOptions
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.planner.fast_paths import paths_named
from gpuplan.planner.plan import Constraints
from gpuplan.units import parse_bytes, parse_duration
from gpuplan.yamlfile import validate

Count = Annotated[int, Field(ge=1, le=2**31)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)


def _fast_paths(value: Any) -> frozenset[str]:
    return paths_named(_joined(sorted(value) if isinstance(value, set | frozenset) else value).split(","))


class Options(BaseModel):
    """Every shared flag, with its default and its checks. The properties sort them by where they act."""

    model_config = ConfigDict(extra="forbid")

    devices: Annotated[str, BeforeValidator(_joined)] | None = None
    replicas: Count | None = None
    pipeline: Count | None = None
    tensor: Count | None = None
    quantize: Literal["auto", "never", "int8", "nf4"] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    max_gpus: Count | None = None
    batch: Count | None = None
    engine: Literal["auto", "tuned", "generate", "vllm"] = "auto"
    max_memory: Annotated[Bytes, Field(gt=0)] | None = None
    reserve: Bytes = 0
    offload: bool | None = None
    finish_within: Annotated[float, BeforeValidator(parse_duration), Field(gt=0)] | None = None
    without: Annotated[frozenset[str], BeforeValidator(_fast_paths)] = frozenset()
    wait: bool = False
    grow: bool = False
    hang_seconds: float = Field(PoolConfig.hang_seconds, gt=0)
    delimiter: str | None = None
    encoding: str | None = None
    header_row: Count | None = None
    sheet: str | None = None
    quoting: Literal["minimal", "none"] | None = None
    formula_guard: bool = True
    limit: Count | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        return validate(cls, {name: value for name, value in given.items() if value is not None}, "the options")

    @classmethod
    def and_job_keys(cls, given: Mapping[str, Any]) -> tuple["Options", dict[str, Any]]:
        """Divide a call's keywords into options and job keys. `dtype` and `quantize` count as options."""
        keys = {name: value for name, value in given.items() if name not in cls.model_fields}
        if unknown := [name for name in keys if name not in Job.model_fields]:
            raise BadInput(f"unknown key `{unknown[0]}`. {nearest(unknown[0], [*cls.model_fields, *Job.model_fields])}")
        return cls.of({name: value for name, value in given.items() if name not in keys}), keys

    @property
    def constraints(self) -> Constraints:
        return Constraints(
            devices=self.devices,
            replicas=self.replicas,
            pipeline=self.pipeline,
            tensor=self.tensor,
            quantize=self.quantize,
            dtype=self.dtype,
            max_gpus=self.max_gpus,
            batch=self.batch,
            engine=self.engine,
            max_memory_bytes=self.max_memory,
            reserve_bytes=self.reserve,
            offload=self.offload,
            finish_within_seconds=self.finish_within,
            without=self.without,
        )

    @property
    def pool_config(self) -> PoolConfig:
        return PoolConfig(wait=self.wait, grow=self.grow, hang_seconds=self.hang_seconds)

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(
            delimiter=self.delimiter,
            encoding=self.encoding,
            header_row=self.header_row,
            sheet=self.sheet,
            quoting=self.quoting,
        )
