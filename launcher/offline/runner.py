"""One job over one table: make its steps, run them in turn, and write the output and the report."""

import contextlib
import logging
import secrets
from collections.abc import Callable
from datetime import datetime

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.task import ModelTask
from gpuplan.launcher.frontend.deployments import job_models, share_deadline
from gpuplan.launcher.ipc.commands import RunConfig, folder_for
from gpuplan.launcher.ipc.events import Emit, Event, Finished, Notice, Planned, Recovery
from gpuplan.launcher.offline.browsing.saving import SavedStep, TableSaver
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.output import sheet_limits
from gpuplan.launcher.offline.output.output_rows import OutputRows
from gpuplan.launcher.offline.output.report import new_report
from gpuplan.launcher.offline.output.table_writer import TableWriter
from gpuplan.launcher.offline.output.tally import Tally
from gpuplan.launcher.offline.steps.base import (
    Fingerprinter,
    JobStep,
    ModelThinks,
    RunContext,
    ShardsDiffer,
    StartAgain,
)
from gpuplan.launcher.offline.steps.metric_steps import metric_steps
from gpuplan.launcher.offline.steps.model_run import ModelRun
from gpuplan.launcher.offline.steps.model_step import ModelStep
from gpuplan.launcher.offline.storage import resume
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.journal_reader import JournalReader
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.offline.storage.shards import Agreements, gather
from gpuplan.launcher.pool.executor import Executor
from gpuplan.launcher.run_dir import JOURNAL, LOCK, SAVED_TABLE, RunDir
from gpuplan.launcher.run_lock import refuse_if_held
from gpuplan.launcher.signals import RunControl, Stopped
from gpuplan.planner.model.files.fingerprint import fingerprint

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
        self._writer = TableWriter(config, row_store, run_dir)
        self._saver = TableSaver(run_dir.path / SAVED_TABLE, self.emit) if config.output else None
        self._chain: Chain | None = None
        journal, shard = self._open_journal(config)
        drawn_seed = secrets.randbits(63)
        self.context = RunContext(
            config=config,
            row_store=row_store,
            journal=journal,
            executor=executor,
            control=control,
            emit=self.emit,
            on_launch=on_launch,
            fingerprint_of=fingerprint_of,
            on_answering=self._save_for_viewers,
            drawn_seed=shard.propose("seed", drawn_seed) if shard else drawn_seed,
            shard=shard,
        )
        self._thinkers = [] if config.fresh else resume.thinkers(journal)
        seeds = (config.job.seed, None if config.fresh else journal.note("seed"), self.context.drawn_seed)
        row_store.choose(next(seed for seed in seeds if seed is not None))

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
            except ShardsDiffer:
                pass

    def _open_journal(self, config: RunConfig) -> tuple[Journal, Agreements | None]:
        """A shard's journal lies over the whole run's. The whole run's first takes in those of its shards."""
        run_dir = self.run_dir
        base = shard = None
        if config.output and config.data.shard:
            if config.fresh:
                raise BadInput(f"--fresh would act in every shard. Delete {folder_for(config.output)} instead.")
            whole_run = folder_for(config.output)
            refuse_if_held(whole_run / LOCK)
            shard = Agreements(whole_run)
            shard.check_job(config.job)
            base = JournalReader(whole_run / JOURNAL) if (whole_run / JOURNAL).exists() else None
        journal = Journal(run_dir.journal, run_dir.keep, base)
        if journal.repair:
            self.emit(Recovery("journal_repaired", journal.repair))
        if not shard:
            gather(run_dir.path, journal, None if config.fresh else config.job, self.emit)
        return journal, shard

    def _save_for_viewers(self) -> None:
        if self._saver and self._chain:
            begun = (step for step in self._model_steps if step.made_items)
            steps = [SavedStep(step.items, step.model_run.answers.name) for step in begun]
            self._saver.save(self._chain, steps, self.context.config)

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
        chain = self._chain = self._make_chain()
        if context.shard:
            context.shard.check_job(config.job, proposes=True)
        model_steps = self._model_steps
        model_steps.clear()
        for index in range(len(chain.groups)):
            earlier = OutputRows(chain, context.journal, model_steps)
            model_steps.append(ModelStep(context, chain, index, self._model_runs, earlier))
        rows = OutputRows(chain, context.journal, model_steps)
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
            pinned = resume.agreed(context.shard, resume.note_name(job, task)) or stored(task)
            return pinned.commit_for(task) if pinned else None

        now = datetime.now()
        date = (resume.pinned_date(journal) if any(map(stored, job.named_tasks.values())) else None) or now
        if context.shard:
            date = datetime.fromisoformat(context.shard.propose("date", date.isoformat()))
        models = job_models(job, context.config.constraints, date, pinned_commit, self._thinkers)
        templates = (model.info.tokenizer.chat_template for model in models if not model.info.shape.media)
        if date.date() != now.date() and any("strftime_now" in str(template) for template in templates):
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
        output = None if self.context.shard else self.context.config.output
        kept = f"The rows done so far are in {output}. " if output else ""
        return type(error)(f"{error}\n  {kept}The same command resumes.")

    def _finish(self, steps: list[JobStep], output_rows: OutputRows) -> Finished:
        context, config, outputs = self.context, self.context.config, output_rows.outputs
        if config.data.sample and config.job.seed is None:
            resume.run_seed(context.journal, context.drawn_seed)
        tally = Tally(outputs)
        made_with = [model_run.answers.name for model_run in self._model_runs]
        rows, notes = self._writer.write(output_rows, tally, context.journal, made_with)
        self._save_for_viewers()
        for note in (*notes, *([] if tally.not_reached else tally.statistics.doubts())):
            self.emit(Notice(note, warning=True))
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
        self._writer.write_report(report)
        results = (outputs.columns[index] for layout in outputs.layouts for index in layout.results)
        return Finished(
            report,
            kept=outputs.kept_names,
            columns=outputs.names,
            rows=rows,
            chosen=context.row_store.chosen if config.return_rows else (),
            results={column.name: column.likeness for column in results},
        )
