"""`gpuplan.load`: a model that stays loaded between calls."""

import contextlib
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from gpuplan.api.options import Options
from gpuplan.api.planner import PrintablePlan
from gpuplan.api.runner import EventPrinter, PathName, answered_table, refuse_extra_ranks, run_config
from gpuplan.api.tables import as_records
from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import Job, JobSource, read_job, read_job_or_model
from gpuplan.job.spec.task import MODEL_KEYS, Task
from gpuplan.job.table import cell_text
from gpuplan.launcher.client import SupervisorClient, error_of
from gpuplan.launcher.frontend.kinds import with_usual_input
from gpuplan.launcher.ipc.commands import (
    AbortCall,
    CallResult,
    GenerateCall,
    InMemoryTable,
    RunConfig,
    SessionConfig,
    TableCall,
    file_of,
    source_of,
)
from gpuplan.launcher.ipc.events import Failed, Finished, Planned, SessionReady
from gpuplan.planner.plan import Plan
from gpuplan.yamlfile import validate

Awaited = TypeVar("Awaited")
_OF_A_TABLE = {"delimiter", "encoding", "header_row", "sheet", "quoting", "formula_guard", "limit", "sample"}


class LoadedModel:
    """A model in workers of its own, until it is closed or collected. Calls from several threads take turns."""

    plan: Plan

    def __init__(self, config: SessionConfig, keys: Mapping[str, Any], quiet: bool) -> None:
        """`keys` are the job keys that were given to `load`."""
        self._config = config
        self._job = config.job
        self._inherited = config.job.model_dump(include=set(MODEL_KEYS), exclude_unset=True) | dict(keys)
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
        self._check_open()
        validate(Task, settings, "generate()")
        job = read_job(self._job, settings)
        if job.tasks or job.metrics or job.n > 1 or job.where or job.compare:
            raise BadInput("`tasks`, `metrics`, `n`, `where` and `compare` are about a table, so they need run().")
        if len(job.columns) != 1:
            raise BadInput("generate() fills one {column}. For a prompt with several, use run().")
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

    def run(
        self,
        job: JobSource,
        data: Any,
        *,
        output: PathName | None = None,
        report: PathName | None = None,
        fresh: bool = False,
        overwrite: bool = False,
        **options: Any,
    ) -> Any:
        """Answer every row as `gpuplan.run` does, with no second load. `job` may be just a prompt.

        The job inherits the model, and the keys that were given to `load`.
        """
        self._check_open()
        if fixed := options.keys() & Options.model_fields.keys() - _OF_A_TABLE:
            raise BadInput(f"`{min(fixed)}` was settled when the model was loaded. Pass it to load().")
        given, keys = Options.and_job_keys(options)
        is_prompt = isinstance(job, str) and "{" in job and not os.path.isfile(job)
        spec = read_job({"prompt": job} if is_prompt else job, keys, self._inherited)
        spec = with_usual_input(spec)
        if spec.models and os.path.abspath(self._job.model) not in map(os.path.abspath, spec.models):
            raise BadInput(f"the job is for {spec.models[0]}, but {self._job.model} is loaded. Leave `model` out.")
        records = as_records(spec, data)
        config = replace(
            run_config(spec, records, given, output, report), fresh=fresh, overwrite=overwrite, job_file=file_of(job)
        )
        config = replace(_from_any_folder(config), constraints=self._config.constraints)
        with self._lock:
            id = next(self._ids)
            self._client.send(TableCall(id, config))
            try:
                finished = self._await(Finished)
            except KeyboardInterrupt:
                self._stop_table(id)
                raise
            finally:
                self._printer.view.clear()
        self._printer.show(finished)
        return answered_table(config, records, finished)

    def close(self) -> None:
        """End the workers, and give their memory back."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise GpuplanError("the model has been closed. Load it again.")

    def _stop_table(self, id: int) -> None:
        """Wait for the run's last event, which the next call must not take for its own."""
        try:
            self._client.send(AbortCall(id))
            with contextlib.suppress(GpuplanError):
                self._await(Finished)
        except KeyboardInterrupt:
            self.close()
            raise

    def _await(self, kind: type[Awaited]) -> Awaited:
        while not isinstance(event := self._client.next_event(), kind):
            if isinstance(event, Failed):
                raise error_of(event)
            if isinstance(event, Planned) and (kind is not Finished or event.plan.shape == self.plan.shape):
                self.plan = PrintablePlan(**vars(event.plan))
            self._printer.show(event)
        return event


def load(model: JobSource, *, input_tokens: int | None = None, quiet: bool = False, **options: Any) -> LoadedModel:
    """Plan and load a model or a job file's. `options` are those of `run`, and job keys."""
    refuse_extra_ranks()
    keys = {name: options.pop(name) for name in list(options) if name in Job.model_fields}
    if hook := next((name for name in ("after", "notify") if options.get(name)), None):
        raise BadInput(f"`{hook}` is for a run or a server, which has an end. Pass it to gpuplan.run().")
    given, job = Options.of(options), read_job_or_model(model, keys)
    job = with_usual_input(job)
    if not (job.prompt or job.messages or job.media_columns):
        job = read_job(job, {"prompt": "{prompt}"})
    return LoadedModel(SessionConfig(job, given.constraints, given.pool_config, input_tokens), keys, quiet)


def _from_any_folder(config: RunConfig) -> RunConfig:
    """With absolute paths: the caller may have changed folders since the supervisor started."""
    source = config.data.source
    if source == "-":
        raise BadInput("a loaded model cannot read standard input. Read it, and pass the rows.")
    if not isinstance(source, InMemoryTable):
        paths = [source] if isinstance(source, str) else source
        source = source_of([os.path.abspath(os.path.expanduser(path)) for path in paths])
    return replace(
        config,
        data=replace(config.data, source=source, folder=Path.cwd()),
        folder=config.folder.absolute(),
        output=config.output and config.output.absolute(),
        report=config.report and config.report.absolute(),
    )


def _end(client: SupervisorClient) -> None:
    client.stop()
    client.close()
