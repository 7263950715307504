"""One job over one table: make its steps, run them in turn, and write the output and the report."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial

from gpuplan.errors import GpuplanError
from gpuplan.job.metrics.agreement import require_packages
from gpuplan.job.outputs import Outputs
from gpuplan.job.table import remove_draft, write_table
from gpuplan.job.table.table import Row
from gpuplan.job.task import ModelTask
from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.ipc.events import Emit, Event, Finished, Notice, Recovery
from gpuplan.launcher.offline import resume
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.job_models import job_models
from gpuplan.launcher.offline.journal import Journal
from gpuplan.launcher.offline.metric_steps import metric_steps
from gpuplan.launcher.offline.model_run import ModelRun
from gpuplan.launcher.offline.model_step import ModelStep
from gpuplan.launcher.offline.output_file import OutputFile
from gpuplan.launcher.offline.output_rows import OutputRows, Tally
from gpuplan.launcher.offline.report import new_report, write_report
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.steps import JobStep, RunContext, StartAgain
from gpuplan.launcher.pool.executor import Executor
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl, Stopped
from gpuplan.planner.hardware.host import user_cache

logger = logging.getLogger(__name__)


class OfflineRunner:
    """Runs on the supervisor's main thread, which alone writes the journal.

    Once a step has answered a row, the output is written however the run ends.
    """

    def __init__(
        self,
        config: RunConfig,
        row_store: RowStore,
        run_dir: RunDir,
        executor: Executor,
        control: RunControl,
        emit: Emit,
        on_launch: Callable[[], None] = lambda: None,
    ) -> None:
        self.run_dir = run_dir
        self._emit = emit
        self._recoveries: list[Recovery] = []
        self._model_runs: list[ModelRun] = []
        self._output = config.output and OutputFile(config.output, run_dir.path, config.overwrite)
        if self._output:
            remove_draft(self._output.path)
            self._output.check_replaceable()
            if config.fresh:
                self._output.forget_origin()
        journal = Journal(run_dir.journal, run_dir.keep)
        if journal.repair:
            self.emit(Recovery("journal_repaired", journal.repair))
        self.context = RunContext(
            config=config,
            row_store=row_store,
            journal=journal,
            executor=executor,
            control=control,
            emit=self.emit,
            on_launch=on_launch,
        )

    def emit(self, event: Event) -> None:
        if isinstance(event, Recovery):
            self._recoveries.append(event)
        self._emit(event)

    def run(self) -> Finished:
        steps, rows = self._make_steps()
        with self.context.control.deferred():
            try:
                self._run_steps(steps)
                self.context.on_launch()
            except Stopped:
                if any(step.waiting_to_begin for step in steps) and not any(step.has_new_answers for step in steps):
                    raise
            except GpuplanError as error:
                if not any(step.has_new_answers for step in steps):
                    raise
                raise self._after_writing_what_is_done(error, steps, rows) from error
            return self._finish(steps, rows)

    def _run_steps(self, steps: list[JobStep]) -> None:
        try:
            while True:
                with contextlib.suppress(StartAgain):
                    for step in steps:
                        logger.debug("running %s", type(step).__name__)
                        step.run()
                    return
                for step in steps:
                    step.reset()
        finally:
            for model_run in self._model_runs:
                model_run.close()

    def _make_steps(self) -> tuple[list[JobStep], OutputRows]:
        """The steps in their order, and the view that joins their results to the input's rows."""
        context = self.context
        config, row_store = context.config, context.row_store
        chain = self._make_chain()
        rows = OutputRows(chain, context.journal)
        model_steps = [ModelStep(context, chain, index, self._model_runs, rows) for index in range(len(chain.stages))]
        rows.sources = model_steps
        require_packages({name for agreement in chain.outputs.agreements for name in agreement.measures})
        steps = [*model_steps, *metric_steps(context, rows)]
        if config.fresh and not model_steps:  # with a model, this waits until its plan fits
            context.journal.clear()
        for note in (*row_store.notes, *chain.notes):
            self.emit(Notice(note))
        for warning in row_store.warnings:
            self.emit(Notice(warning, warning=True))
        for model_run in self._model_runs:
            if model_run.model is not chain.stages[0].model:
                model_run.check_ahead()
        return steps, rows

    def _make_chain(self) -> Chain:
        """Find the job's models, at the commits and with the date that the journal's answers have."""
        context = self.context
        job, journal = context.config.job, context.journal

        def stored(task: ModelTask) -> resume.RunFingerprint | None:
            return None if context.config.fresh else resume.pinned(journal, resume.note_name(job, task))

        def pinned_commit(task: ModelTask) -> str | None:
            return fingerprint.commit_for(task) if (fingerprint := stored(task)) else None

        now = datetime.now()
        date = (resume.pinned_date(journal) if any(map(stored, job.named_tasks.values())) else None) or now
        models = job_models(job, context.config.constraints, date, pinned_commit)
        if date.date() != now.date() and any("strftime_now" in str(m.info.tokenizer.chat_template) for m in models):
            self.emit(Notice(f"The chat template's date stays {date.date()} for this output; --fresh starts again."))
        chain = Chain(job, context.row_store, models)
        chain.share_deadline(context.executor.preview)
        self._model_runs = [ModelRun(context, model, date) for model in models]
        return chain

    def _after_writing_what_is_done(self, error: GpuplanError, steps: list[JobStep], rows: OutputRows) -> GpuplanError:
        """Write the partial output, and return the error with a word on where it is."""
        try:
            self._finish(steps, rows)
        except GpuplanError:
            return error
        output = self.context.config.output
        kept = f"The rows done so far are in {output}. " if output else ""
        return type(error)(f"{error}\n  {kept}The same command resumes.")

    def _finish(self, steps: list[JobStep], output_rows: OutputRows) -> Finished:
        config, outputs = self.context.config, output_rows.outputs
        tally = Tally()
        rows: Iterable[Row] = output_rows.rows(tally)
        if config.return_rows or not config.output:
            rows = list(rows)
        if self._output:
            for note in self._write(self._output, outputs, rows):
                self.emit(Notice(note, warning=True))
        for agreement, pairs in tally.agreements.items():
            if not tally.not_reached and (doubt := pairs.doubt(agreement.measures)):
                self.emit(Notice(f"Agreement of `{agreement.title}`: {doubt}.", warning=True))
        model_steps = [step for step in steps if isinstance(step, ModelStep)]
        checkpoints = [model_run.model.info.checkpoint for model_run in self._model_runs]
        report = new_report(self.context, tally, model_steps, checkpoints, self._recoveries)
        for step in steps:
            step.add_to_report(report)
        if config.report:
            write_report(config.report, report)
        return Finished(report, outputs.kept_names, outputs.names, list(rows) if config.return_rows else [])

    def _write(self, output: OutputFile, outputs: Outputs, rows: Iterable[Row]) -> list[str]:
        """Write the table, and return notes. If its folder is gone for good, it goes into the user's cache."""
        row_store = self.context.row_store
        columns = (*outputs.kept_names, *outputs.names)
        guarded = outputs.free_text if self.context.config.formula_guard else ()
        write = partial(write_table, columns=columns, rows=rows, style=row_store.style, generated=outputs.generated)
        if not self.run_dir.keep():
            rescued = user_cache() / "gpuplan" / "rescued" / f"{time.time_ns()}-{output.path.name}"
            rescued.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write(rescued, guarded=guarded)
            raise GpuplanError(f"the folder of {output.path} is gone, and cannot be made. The table is in {rescued}.")
        self.context.journal.keep()
        move = partial(output.replace, num_rows=row_store.n_rows, origin_of=self._origin)
        return write(output.path, guarded=guarded, move_into_place=move) + output.notes

    def _origin(self, num_rows: int) -> str:
        """A digest of all that a table of so many rows is made from."""
        job = self.context.config.job.model_dump_json(exclude_defaults=True)
        made_with = [model_run.answers.name for model_run in self._model_runs]
        return hashlib.sha256(ascii([job, made_with, self.context.row_store.digest(num_rows)]).encode()).hexdigest()
