"""One job over one table: make its steps, run them in turn, and write the output and the report."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from pathlib import Path

from gpuplan.errors import GpuplanError
from gpuplan.job.metrics.agreement import require_packages
from gpuplan.job.spec.task import ModelTask
from gpuplan.job.table import remove_draft, write_table
from gpuplan.job.table.table import Row
from gpuplan.launcher.frontend.deployments import job_models, share_deadline
from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.ipc.events import Emit, Event, Finished, Notice, Planned, Recovery
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.output import sheet_limits
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.output.output_file import OutputFile
from gpuplan.launcher.offline.output.output_rows import OutputRows, Tally
from gpuplan.launcher.offline.output.report import new_report, write_report
from gpuplan.launcher.offline.steps.base import Fingerprinter, JobStep, ModelThinks, RunContext, StartAgain
from gpuplan.launcher.offline.steps.metric_steps import metric_steps
from gpuplan.launcher.offline.steps.model_run import ModelRun
from gpuplan.launcher.offline.steps.model_step import ModelStep
from gpuplan.launcher.offline.storage import resume
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.pool.executor import Executor
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl, Stopped
from gpuplan.planner.hardware.host import user_cache
from gpuplan.planner.model.files.fingerprint import fingerprint
from gpuplan.privacy import OWNER, Readers, make_private_folder, readers_of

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
        fingerprint_of: Fingerprinter = fingerprint,
    ) -> None:
        self.run_dir = run_dir
        self._emit = emit
        self._recoveries: list[Recovery] = []
        self._warnings: list[str] = []
        self._said: set[Notice] = set()  # before the first step
        self._model_runs: list[ModelRun] = []
        self._model_steps: list[ModelStep] = []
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
            fingerprint_of=fingerprint_of,
        )
        self._thinkers = [] if config.fresh else resume.thinkers(journal)
        self._readers = {path: self._readers_at(path) for path in (config.output, config.report) if path}

    def emit(self, event: Event) -> None:
        if isinstance(event, Recovery):
            self._recoveries.append(event)
        elif isinstance(event, Notice) and event.warning:
            self._warnings.append(event.text)
        elif isinstance(event, Planned):
            self._warnings += event.plan.warnings
        self._emit(event)

    def run(self) -> Finished:
        while True:
            try:
                return self._run_job()
            except ModelThinks as found:
                self._thinkers.append(found.model)
                resume.note_thinkers(self.context.journal, self._thinkers)
                self.emit(Notice(f"{found.model} thinks before it answers, so that gets a budget and a column."))

    def _readers_at(self, destination: Path) -> Readers:
        """Who may read a file of this run's. A table in memory is its owner's alone."""
        config, tables = self.context.config, self.context.row_store.paths
        return OWNER if tables is None else readers_of([*tables, *filter(None, [config.job_file])], destination)

    def _run_job(self) -> Finished:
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
        model_steps = self._model_steps
        model_steps.clear()
        for index in range(len(chain.groups)):
            earlier = OutputRows(chain, context.journal, model_steps)
            model_steps.append(ModelStep(context, chain, index, self._model_runs, earlier))
        rows = OutputRows(chain, context.journal, model_steps)
        require_packages({name for agreement in chain.outputs.agreements for name in agreement.measures})
        steps = [*model_steps, *metric_steps(context, rows)]
        if config.fresh and not model_steps:  # with a model, this waits until its plan fits
            context.journal.clear()
        if config.output and sheet_limits.is_workbook(config.output):
            sheet_limits.check_fits_a_workbook(chain)
        notices = [Notice(note) for note in (*row_store.notes, *chain.notes)]
        notices += [Notice(warning, warning=True) for warning in (*row_store.warnings, *chain.warnings)]
        for notice in notices:
            if notice not in self._said:
                self.emit(notice)
        self._said.update(notices)
        for model_run in self._model_runs:
            if model_run.model is not chain.groups[0].model:
                model_run.check_ahead()
        return steps, rows

    def _make_chain(self) -> Chain:
        """Find the job's models, at the commits and with the date that the journal's answers have."""
        context = self.context
        job, journal = context.config.job, context.journal

        def stored(task: ModelTask) -> resume.RunFingerprint | None:
            return None if context.config.fresh else resume.pinned(journal, resume.note_name(job, task))

        def pinned_commit(task: ModelTask) -> str | None:
            return pinned.commit_for(task) if (pinned := stored(task)) else None

        now = datetime.now()
        date = (resume.pinned_date(journal) if any(map(stored, job.named_tasks.values())) else None) or now
        models = job_models(job, context.config.constraints, date, pinned_commit, self._thinkers)
        if date.date() != now.date() and any("strftime_now" in str(m.info.tokenizer.chat_template) for m in models):
            self.emit(Notice(f"The chat template's date stays {date.date()} for this output; --fresh starts again."))
        chain = Chain(job, context.row_store, models)
        share_deadline(models, chain.foreseen_prompts, context.executor.preview)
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
        is_workbook = config.output and sheet_limits.is_workbook(config.output)
        whole_table = sheet_limits.whole_table_beside(config.output) if config.output and is_workbook else None
        rows: Iterable[Row] = output_rows.rows(tally, whole_table.name if whole_table else None)
        if config.return_rows or not config.output:
            rows = list(rows)
        if self._output:
            readers = self._readers[self._output.path]
            notes = self._write(self._output, outputs, rows, readers)
            if whole_table and tally.overlong:
                make_private_folder(records := self.run_dir.path / "whole")
                beside = OutputFile(whole_table, records, config.overwrite)
                notes += self._write(beside, outputs, output_rows.rows(Tally()), readers)
            for note in notes:
                self.emit(Notice(note, warning=True))
        for agreement, pairs in tally.agreements.items():
            if not tally.not_reached and (doubt := pairs.doubt(agreement.measures)):
                self.emit(Notice(f"Agreement of `{agreement.title}`: {doubt}.", warning=True))
        report = new_report(
            self.context,
            output_rows.chain,
            tally,
            self._model_steps,
            self._model_runs,
            self._recoveries,
            self._warnings,
        )
        for step in steps:
            step.add_to_report(report)
        if config.report:
            write_report(config.report, report, self._readers[config.report])
        return Finished(report, outputs.kept_names, outputs.names, list(rows) if config.return_rows else [])

    def _write(self, output: OutputFile, outputs: Outputs, rows: Iterable[Row], readers: Readers) -> list[str]:
        """Write the table, and return notes. If its folder is gone for good, it goes into the user's cache."""
        row_store = self.context.row_store
        columns = (*outputs.kept_names, *outputs.names)
        guarded = outputs.free_text if self.context.config.formula_guard else ()
        write = partial(write_table, columns=columns, rows=rows, style=row_store.style, generated=outputs.generated)
        if not self.run_dir.keep():
            rescued = user_cache() / "gpuplan" / "rescued" / f"{time.time_ns()}-{output.path.name}"
            make_private_folder(rescued.parent)
            write(rescued, guarded=guarded)
            raise GpuplanError(f"the folder of {output.path} is gone, and cannot be made. The table is in {rescued}.")
        self.context.journal.keep()
        move = partial(output.replace, num_rows=row_store.n_rows, origin_of=self._origin)
        return write(output.path, guarded=guarded, move_into_place=move, readers=readers) + output.notes

    def _origin(self, num_rows: int) -> str:
        """A digest of all that a table of so many rows is made from."""
        job = self.context.config.job.model_dump_json(exclude_defaults=True)
        made_with = [model_run.answers.name for model_run in self._model_runs]
        return hashlib.sha256(ascii([job, made_with, self.context.row_store.digest(num_rows)]).encode()).hexdigest()
