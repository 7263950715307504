"""Keyword arguments, which are the command line's flags by other names."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gpuplan.api.config import NOTIFY_URL, Setting, notify_url, read_config
from gpuplan.errors import BadInput, nearest
from gpuplan.job.spec.job import Job
from gpuplan.job.table import ReadOptions
from gpuplan.launcher.batch_job import is_scheduled
from gpuplan.launcher.ipc.commands import Data, Hooks, InMemoryTable, PoolConfig, ShardNumber
from gpuplan.planner.fast_paths import paths_named
from gpuplan.planner.hardware.detect import check_devices_syntax
from gpuplan.planner.plan import ConfiguredDefault, Constraints
from gpuplan.units import parse_bytes, parse_duration
from gpuplan.yamlfile import validate

Count = Annotated[int, Field(ge=1, le=2**31)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
_OF_ONE_RUN = ("limit", "sample", "shard", "after")  # so they can have no default in a config file


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)


def _fast_paths(value: Any) -> frozenset[str]:
    return paths_named(_joined(sorted(value) if isinstance(value, set | frozenset) else value).split(","))


def _shard(value: Any) -> ShardNumber:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", str(value).strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("write I/N, where I counts from 0 and is below N. The shards of four are 0/4 to 3/4.")
    return ShardNumber(int(match[1]), int(match[2]))


class Options(BaseModel):
    """Every shared flag, with its default and its checks. The properties sort them by where they act."""

    model_config = ConfigDict(extra="forbid")

    devices: Annotated[str, BeforeValidator(_joined)] | None = None
    replicas: Count | None = None
    pipeline: Count | None = None
    tensor: Count | None = None
    quantize: Literal["auto", "never", "int8", "nf4"] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    kv_dtype: Literal["auto", "fp8"] | None = None
    max_gpus: Count | None = None
    batch: Count | None = None
    engine: Literal["auto", "tuned", "generate", "vllm"] = "auto"
    max_memory: Annotated[Bytes, Field(gt=0)] | None = None
    reserve: Bytes = 0
    idle_only: bool = False
    offload: bool | None = None
    finish_within: Seconds | None = None
    without: Annotated[frozenset[str], BeforeValidator(_fast_paths)] = frozenset()
    wait: bool = False
    grow: bool = False
    give_way: bool = False
    idle: Seconds | None = None
    after: Annotated[str, BeforeValidator(str)] | None = None
    notify: bool = False
    hang_seconds: float = Field(PoolConfig.hang_seconds, gt=0)
    delimiter: str | None = None
    encoding: str | None = None
    header_row: Count | None = None
    sheet: str | None = None
    quoting: Literal["minimal", "none"] | None = None
    formula_guard: bool = True
    limit: Count | None = None
    sample: Count | None = None
    shard: Annotated[ShardNumber, BeforeValidator(_shard)] | None = None

    _configured: tuple[ConfiguredDefault, ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Any], runs_here: bool = True) -> "Options":
        """The given options, over the config files' defaults.

        A default for `devices` applies only where nothing else chooses the cards: Ray, a scheduler or the environment.
        """
        given = {name: value for name, value in given.items() if value is not None}
        settings = cls._checked_settings()
        if not runs_here or is_scheduled() or os.environ.get("CUDA_VISIBLE_DEVICES"):
            settings.pop("devices", None)
        used = [setting for setting in settings.values() if setting.key not in given and setting.value is not None]
        options = validate(cls, {setting.key: setting.value for setting in used} | given, "the options")
        options._configured = tuple(ConfiguredDefault(one.key, _joined(one.value), str(one.path)) for one in used)
        return options

    @classmethod
    def _checked_settings(cls) -> dict[str, Setting]:
        """The last setting of each key. One with no value takes back an earlier file's."""
        keys = [name for name in cls.model_fields if name not in _OF_ONE_RUN]
        settings: dict[str, Setting] = {}
        for setting in read_config():
            if setting.key == NOTIFY_URL:
                continue
            if setting.key in _OF_ONE_RUN:
                raise BadInput(f"{setting.location}: `{setting.key}` is for one run, so it can only be a flag.")
            if setting.key not in keys:
                hint = nearest(setting.key, [*keys, NOTIFY_URL])
                raise BadInput(f"{setting.location}: unknown key `{setting.key[:40]}`. {hint}")
            if setting.value is not None:
                cls._check(setting)
            settings.pop(setting.key, None)
            settings[setting.key] = setting
        return settings

    @classmethod
    def _check(cls, setting: Setting) -> None:
        try:
            devices = validate(cls, {setting.key: setting.value}, setting.location).devices
            check_devices_syntax(devices or "")
        except BadInput as error:
            message = str(error).removeprefix(f"{setting.location}: ")
            raise BadInput(f"{setting.location}: {message}") from None

    @classmethod
    def and_job_keys(cls, given: Mapping[str, Any], runs_here: bool = True) -> tuple["Options", dict[str, Any]]:
        """Divide a call's keywords into options and job keys. A name that is both counts as an option."""
        keys = {name: value for name, value in given.items() if name not in cls.model_fields}
        if unknown := [name for name in keys if name not in Job.model_fields]:
            raise BadInput(f"unknown key `{unknown[0]}`. {nearest(unknown[0], [*cls.model_fields, *Job.model_fields])}")
        return cls.of({name: value for name, value in given.items() if name not in keys}, runs_here), keys

    @property
    def constraints(self) -> Constraints:
        return Constraints(
            devices=self.devices,
            replicas=self.replicas,
            pipeline=self.pipeline,
            tensor=self.tensor,
            quantize=self.quantize,
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            max_gpus=self.max_gpus,
            batch=self.batch,
            engine=self.engine,
            max_memory_bytes=self.max_memory,
            reserve_bytes=self.reserve,
            idle_only=self.idle_only,
            offload=self.offload,
            finish_within_seconds=self.finish_within,
            without=self.without,
            configured=self._configured,
        )

    @property
    def pool_config(self) -> PoolConfig:
        return PoolConfig(
            wait=self.wait,
            grow=self.grow,
            hang_seconds=self.hang_seconds,
            heeds_others=not is_scheduled(),
            give_way=self.give_way,
            idle_seconds=self.idle,
        )

    def hooks(self) -> Hooks:
        """Find the run that `after` names, and check the address to notify. Either raises `BadInput`."""
        from gpuplan.launcher.monitor.notify import checked_address
        from gpuplan.launcher.monitor.registry import find_run

        return Hooks(
            after=find_run(self.after).id if self.after else None,
            notify_url=checked_address(notify_url()) if self.notify else None,
        )

    def data(self, source: str | tuple[str, ...] | InMemoryTable) -> Data:
        """A table, with how to read it and which of its rows to run."""
        reading = ReadOptions() if isinstance(source, InMemoryTable) else self.reading
        return Data(source, reading, self.limit, sample=self.sample, shard=self.shard)

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(
            delimiter=self.delimiter,
            encoding=self.encoding,
            header_row=self.header_row,
            sheet=self.sheet,
            quoting=self.quoting,
        )
