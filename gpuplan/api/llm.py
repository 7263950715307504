"""`gpuplan.load`: a model that stays loaded between calls."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, Self, TypeVar

from gpuplan.api.options import JobSource, Options
from gpuplan.api.runner import EventPrinter, refuse_extra_ranks
from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec import Job, read_job, read_job_or_model
from gpuplan.job.table import cell_text
from gpuplan.job.task import Task
from gpuplan.launcher.client import SupervisorClient, error_of
from gpuplan.launcher.ipc.commands import AbortCall, CallResult, GenerateCall, SessionConfig
from gpuplan.launcher.ipc.events import Failed, Planned, SessionReady
from gpuplan.planner.plan import Plan
from gpuplan.yamlfile import validate

Awaited = TypeVar("Awaited")


class LoadedModel:
    """A model in workers of its own, until it is closed or collected. Calls from several threads take turns."""

    plan: Plan

    def __init__(self, config: SessionConfig, quiet: bool) -> None:
        self._job = config.job
        self._printer = EventPrinter(quiet)
        self._client = SupervisorClient(config)
        self._finalizer = weakref.finalize(self, _end, self._client)
        self._ids = itertools.count()
        self._lock = threading.Lock()
        try:
            self._await(SessionReady)
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Iterable[str] | str, **settings: Any) -> Any:
        """An answer for each prompt, or one for a single string. `settings` are job keys, for this call.

        A prompt that cannot be answered gets None, and a warning says why.
        """
        if not self._finalizer.alive:
            raise GpuplanError("the model has been closed. Load it again.")
        validate(Task, settings, "generate()")
        job = _with(self._job, settings)
        if job.tasks or job.metrics or job.n > 1:
            raise BadInput("`tasks`, `metrics` and `n` add columns to a table, so they need gpuplan.run().")
        if len(job.columns) != 1:
            raise BadInput("generate() fills one {column}. For a prompt with several, use gpuplan.run().")
        texts = (prompts,) if isinstance(prompts, str) else tuple(prompts)
        with self._lock:
            id = next(self._ids)
            self._client.send(GenerateCall(id, job, tuple(map(cell_text, texts))))
            try:
                while (reply := self._await(CallResult)).id != id:
                    pass
            except KeyboardInterrupt:
                self._client.send(AbortCall(id))
                raise
        for index, error in enumerate(reply.errors):
            if error:
                warnings.warn(f"prompt {index} has no answer: {error}", stacklevel=2)
        return reply.answers[0] if isinstance(prompts, str) else list(reply.answers)

    def close(self) -> None:
        """End the workers, and give their memory back."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await(self, kind: type[Awaited]) -> Awaited:
        while not isinstance(event := self._client.next_event(), kind):
            if isinstance(event, Failed):
                raise error_of(event)
            if isinstance(event, Planned):
                self.plan = event.plan
            self._printer.show(event)
        return event


def load(model: JobSource, *, input_tokens: int | None = None, quiet: bool = False, **options: Any) -> LoadedModel:
    """Plan and load a model or a job file's. `options` are those of `run`, and job keys."""
    refuse_extra_ranks()
    keys = {name: options.pop(name) for name in list(options) if name in Job.model_fields}
    given, job = Options.of(options), read_job_or_model(model)
    job = _with(job, keys if job.prompt or job.messages or "messages" in keys else {"prompt": "{prompt}"} | keys)
    return LoadedModel(SessionConfig(job, given.constraints, given.pool_config, input_tokens), quiet)


def _with(job: Job, settings: dict[str, Any]) -> Job:
    return read_job(job.model_dump(exclude_unset=True) | settings)


def _end(client: SupervisorClient) -> None:
    client.stop()
    client.close()
