"""One job over one table: make its steps, run them in turn, and write the output and the report."""

import logging
from collections.abc import Callable, Iterable

from gpuplan.errors import GpuplanError
from gpuplan.job.outputs import Outputs
from gpuplan.job.table import write_table
from gpuplan.launcher.frontend.workload import job_constraints
from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.ipc.events import Emit, Event, Finished, Notice, Recovery
from gpuplan.launcher.offline.generate_step import GenerateStep
from gpuplan.launcher.offline.journal import Journal
from gpuplan.launcher.offline.metric_steps import metric_steps
from gpuplan.launcher.offline.output_rows import OutputRows, Tally
from gpuplan.launcher.offline.report import new_report, write_report
from gpuplan.launcher.offline.row_store import Row, RowStore
from gpuplan.launcher.offline.steps import JobStep, RunContext
from gpuplan.launcher.pool.executor import Executor
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl, Stopped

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
        constraints = job_constraints(config.job, config.constraints)
        if config.output and not config.overwrite:
            run_dir.check_replaceable(config.output)
        journal = Journal(run_dir.journal)
        if journal.repair:
            self.emit(Recovery("journal_repaired", journal.repair))
        self.context = RunContext(
            config=config,
            constraints=constraints,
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
                for step in steps:
                    logger.debug("running %s", type(step).__name__)
                    step.run()
                self.context.on_launch()
            except Stopped:
                if any(step.waiting_to_begin for step in steps):
                    raise
            except GpuplanError as error:
                if not any(step.has_new_answers for step in steps):
                    raise
                raise self._after_writing_what_is_done(error, steps, rows) from error
            return self._finish(steps, rows)

    def _make_steps(self) -> tuple[list[JobStep], OutputRows]:
        """The steps in their order, and the view that joins their results to the input's rows."""
        context = self.context
        job, row_store = context.config.job, context.row_store
        generate = GenerateStep(context) if row_store.tasks else None
        outputs = Outputs(job, row_store.columns, thinks=generate is not None and generate.thinks)
        rows = OutputRows(row_store, outputs, context.journal, generate)
        steps: list[JobStep] = [generate] if generate else []
        steps += metric_steps(context, rows)

        notes = [*row_store.notes, *outputs.notes]
        if generate:
            notes += (note for processor in generate.processors for note in processor.notes)
        elif context.config.fresh:  # with a model, this waits until its plan fits
            context.journal.clear()
        for note in notes:
            self.emit(Notice(note))
        return steps, rows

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
        config, row_store, outputs = self.context.config, self.context.row_store, output_rows.outputs
        tally = Tally()
        rows: Iterable[Row] = output_rows.rows(tally)
        if config.return_rows or not config.output:
            rows = list(rows)
        if config.output:
            columns = (*outputs.kept_names, *outputs.names)
            with self.run_dir.writing(config.output):
                notes = write_table(config.output, columns, rows, row_store.style, outputs.generated)
            for note in notes:
                self.emit(Notice(note, warning=True))
        report = new_report(row_store, tally, config.output, self._recoveries, self.context.journal.note("plan"))
        for step in steps:
            step.add_to_report(report)
        if config.report:
            write_report(config.report, report)
        return Finished(report, outputs.kept_names, outputs.names, list(rows) if config.return_rows else [])
