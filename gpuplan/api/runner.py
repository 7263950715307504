"""`gpuplan.run`."""

import hashlib
import os
import pickle
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from gpuplan.api.options import Options
from gpuplan.api.tables import Records, as_records, to_data, with_answers
from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import Job, JobSource, read_job_or_model
from gpuplan.job.spec.task import MODEL_KEYS, ModelTask
from gpuplan.launcher.client import SupervisorClient, error_of
from gpuplan.launcher.frontend.kinds import with_usual_input
from gpuplan.launcher.ipc.commands import Data, InMemoryTable, RunConfig, file_of, folder_for
from gpuplan.launcher.ipc.events import Failed, Finished, Notice, Planned, Waiting
from gpuplan.launcher.torchrun import detect_external_launcher
from gpuplan.planner.hardware.host import user_cache
from gpuplan.tui.plain.progress import PlainView

PathName = str | os.PathLike[str]
Last = TypeVar("Last")
_VERSION_1_TASK_KEYS = (
    *("prompt", "system", "messages", "chat", "template_args", "raw", "too_long", "fields", "output", "n"),
    *("max_new_tokens", "thinking_budget", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed"),
)


def run(
    job: JobSource,
    data: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    ray: str | None = None,
    **options: Any,
) -> Any:
    """Answer every row. Returns a DataFrame, Arrow table or Dataset for one, and otherwise a list of dicts.

    `job` may be a model's name. `options` are the command's flags, and job keys, which overrule the job's own.
    A call that is interrupted keeps its finished rows, and the same call resumes.
    """
    given, keys = Options.and_job_keys(options, runs_here=not ray)
    spec = with_usual_input(read_job_or_model(job, keys))
    records = as_records(spec, data)
    config = replace(
        run_config(spec, records, given, output, report),
        fresh=fresh,
        overwrite=overwrite,
        ray=ray,
        hooks=given.hooks(),
        job_file=file_of(job),
    )
    refuse_extra_ranks(
        work=[cached_run_folder(spec, config.data), output, given.shard] if detect_external_launcher() else None
    )
    return answered_table(config, records, follow(SupervisorClient(config), EventPrinter(quiet), Finished))


def run_config(
    job: Job, records: Records, given: Options, output: PathName | None, report: PathName | None
) -> RunConfig:
    table = to_data(job, records, given)
    if table.shard and not output:
        raise BadInput("`shard` needs the `output` that all of the shards share.")
    return RunConfig(
        job=job,
        data=table,
        constraints=given.constraints,
        folder=folder_for(Path(output), table.shard) if output else cached_run_folder(job, table),
        output=Path(output) if output else None,
        pool_config=given.pool_config,
        report=Path(report) if report else None,
        formula_guard=given.formula_guard,
        return_rows=True,
    )


def answered_table(config: RunConfig, records: Records, finished: Finished) -> Any:
    """What a call returns. Its journal is removed, unless it belongs to an output."""
    if finished.report["rows_not_reached"]:
        raise GpuplanError("the run was stopped from outside. Finished rows are kept, and the same call resumes.")
    if not config.output:
        shutil.rmtree(config.folder, ignore_errors=True)
    return with_answers(config.job, records, finished)


def cached_run_folder(job: Job, data: Data) -> Path:
    """Where a call with no `output` keeps its journal, so that the same call finds it again.

    The name is part of the stored format: if the text that is hashed changes, interrupted calls start afresh.
    """
    source = repr(data.source)
    if isinstance(data.source, InMemoryTable):
        source = f"Rows(columns={data.source.columns!r}, rows={data.source.rows!r})"
    names = ["delimiter", "encoding", "header_row", "sheet", *(["quoting"] if data.options.quoting else [])]
    reading = (f"{name}={getattr(data.options, name)!r}" for name in names)
    table = f"Data(source={source}, options=ReadOptions({', '.join(reading)}), limit={data.limit!r})"
    if data.sample:
        table += f" sample={data.sample}"
    call = pickle.dumps((job.model_dump_json(exclude=_unused_new_keys(job)), table, os.getcwd()), protocol=4)
    return user_cache() / "gpuplan" / "journals" / hashlib.sha256(call).hexdigest()[:24]


def _unused_new_keys(job: Job) -> dict[str, Any]:
    """The keys that version 1 lacked and the job leaves alone, in the form of pydantic's `exclude`."""

    def unused(task: ModelTask, known: Collection[str]) -> dict[str, Any]:
        return {key: True for key in type(task).model_fields if key not in known and key not in task.model_fields_set}

    tasks = {name: unused(task, _VERSION_1_TASK_KEYS) for name, task in job.tasks.items()}
    metrics = {index: {"by": True} for index, metric in enumerate(job.metrics) if not metric.by}
    own = unused(job, (*_VERSION_1_TASK_KEYS, *MODEL_KEYS, "keep", "include", "metrics"))
    return own | {"tasks": tasks, "metrics": metrics}


def refuse_extra_ranks(work: Sequence[object] | None = None) -> None:
    """Exit, if torchrun or the like has started this copy beside the one that does the job."""
    if (launch := detect_external_launcher()) and launch.is_extra(work):
        print(launch, file=sys.stderr)
        raise SystemExit(0)


class EventPrinter:
    """Prints events on stderr. Even a quiet call prints waits, and what changes its answers."""

    def __init__(self, quiet: bool) -> None:
        self.view = PlainView(sys.stderr, redraw=sys.stderr.isatty() or "ipykernel" in sys.modules)
        self.quiet = quiet

    def show(self, event: object) -> None:
        if not self.quiet or isinstance(event, Waiting) or (isinstance(event, Notice) and event.warning):
            self.view.show(event)
        elif isinstance(event, Planned):
            for warning in event.plan.warnings:
                self.view.show(Notice(warning, warning=True))


def follow(client: SupervisorClient, printer: EventPrinter, last: type[Last]) -> Last:
    """Print events until one of the type `last`, and return that. Raises if the supervisor fails."""
    try:
        while not isinstance(event := client.next_event(), last | Failed):
            printer.show(event)
    except BaseException:
        client.stop()
        raise
    finally:
        printer.view.clear()
        client.close()
    if isinstance(event, Failed):
        raise error_of(event)
    printer.show(event)
    return event
