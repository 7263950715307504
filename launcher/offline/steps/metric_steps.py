"""The steps that compute a job's metrics. Each score is journalled, so a rerun computes only new ones."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import cast

from gpuplan.job.metrics.lexical import lexical_scorer
from gpuplan.job.metrics.spec import MetricEncoder
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.table.table import Row
from gpuplan.launcher.frontend.deployments import JobModel, PromptSizes, metric_model
from gpuplan.launcher.frontend.download import fetch_weights
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, Event, Notice, Planned, Progress
from gpuplan.launcher.ipc.report import Report
from gpuplan.launcher.offline.feeding.answer_writer import AnswerWriter
from gpuplan.launcher.offline.output.assembly import Pair
from gpuplan.launcher.offline.output.output_rows import OutputRows
from gpuplan.launcher.offline.output.report import model_record
from gpuplan.launcher.offline.steps.base import JobStep, RunContext
from gpuplan.launcher.offline.steps.feeder import Feeder
from gpuplan.launcher.offline.steps.trackers import RowTracker
from gpuplan.launcher.offline.storage.journal import METRICS
from gpuplan.launcher.offline.storage.work_items import Earlier, Found, WorkItem, WorkItems
from gpuplan.launcher.offline.workload import measure_workload
from gpuplan.launcher.pool.driver import PoolDriver
from gpuplan.planner.plan import Plan, devices_label
from gpuplan.units import size

_KEY_DIGITS = 32  # of a pair's key, in hexadecimal
_PairCells = tuple[tuple[bytes, str, str], ...]  # each pair's key, prediction and reference


def metric_steps(context: RunContext, rows: OutputRows) -> list[JobStep]:
    """One step for all the lexical metrics, and one for each encoder that the others need."""
    steps: list[JobStep] = [EncoderStep(context, rows, encoder) for encoder in context.config.job.metric_encoders]
    if not all(comparison.encoder for comparison in rows.outputs.comparisons):
        steps.insert(0, LexicalStep(context, rows))
    return steps


def _open_pairs(context: RunContext, rows: OutputRows, encoder: MetricEncoder | None) -> Iterator[list[Pair]]:
    """Each row's unscored pairs, of the metrics that need this encoder."""
    is_scored = context.journal.section(METRICS).answered
    for pairs in rows.pairs_by_row():
        yield [pair for pair in pairs if pair.comparison.encoder == encoder and not is_scored(pair.key)]


class LexicalStep(JobStep):
    """ROUGE, BLEU and METEOR, in the supervisor itself."""

    def __init__(self, context: RunContext, rows: OutputRows) -> None:
        self.context = context
        self._rows = rows
        names = {comparison.name for comparison in rows.outputs.comparisons if not comparison.encoder}
        self._scorers = {name: lexical_scorer(name) for name in sorted(names)}

    def run(self) -> None:
        context = self.context
        context.on_launch()
        writer = AnswerWriter(context.journal.section(METRICS))
        show_at = 0.0
        try:
            for number, pairs in enumerate(_open_pairs(context, self._rows, None), 1):
                if context.control.stop_requested:
                    return
                for pair in pairs:
                    scores = self._scorers[pair.comparison.name](pair.reference, pair.prediction)
                    writer.unsaved.append((pair.key, Answer(extra=scores)))
                if pairs and time.monotonic() >= show_at:
                    writer.save()
                    show_at = time.monotonic() + PROGRESS_SECONDS
                    context.emit(Progress(number, context.row_store.n_rows, 0, 0.0, None, (), scoring=True))
        finally:
            writer.save()


class PairItems(WorkItems):
    """One item for each pair of texts that a metric's encoder is to read."""

    def __init__(self, num_rows: int, model: JobModel, pairs_by_row: Iterator[list[Pair]]) -> None:
        rows = (tuple((pair.key, pair.prediction, pair.reference) for pair in pairs) for pairs in pairs_by_row)
        super().__init__(num_rows, {0: model.source}, (((), Earlier(cells)) for cells in rows))

    def journal_key(self, item: WorkItem) -> bytes:
        return bytes.fromhex(item.key[:_KEY_DIGITS].decode())

    def _found(self, id: int, row: Row, earlier: Earlier) -> Iterator[Found]:
        for index, (key, prediction, reference) in enumerate(cast(_PairCells, earlier.cells)):
            yield Found(id, index, 0, key.hex(), key.hex(), len(f"{prediction}{reference}".encode()))

    def _input(self, row: int, task: int, answer_index: int, earlier: Row) -> RowInput:
        _, prediction, reference = cast(_PairCells, earlier)[answer_index]
        return RowInput({"prediction": prediction, "reference": reference})


class EncoderStep(JobStep):
    """A metric that needs a model. It is a kind of task, and is planned and fed as any other is."""

    def __init__(self, context: RunContext, rows: OutputRows, encoder: MetricEncoder) -> None:
        self.context = context
        self._rows = rows
        self._encoder = encoder
        self._model = metric_model(encoder, context.config.constraints)
        fetch_weights(self._model.info.checkpoint, context.emit)
        self._processors = self._model.processors
        self._plan: Plan | None = None

    def run(self) -> None:
        context, model = self.context, self._model
        context.on_launch()
        if context.control.stop_requested:
            return
        with context.control.deferred(False):
            items = PairItems(context.row_store.n_rows, model, _open_pairs(context, self._rows, self._encoder))
            workload = measure_workload(items, model.info.shape.name, self._processors)
            if workload is None:
                return
            launch = context.executor.prepare(model.deployment(PromptSizes(workload)), True, self._emit_but_the_plan)
        self._plan = plan = launch.plan
        where = devices_label([placement.device for placement in plan.placements])
        peak = size(plan.placements[0].footprint.peak_bytes)
        _, name, layer = self._encoder
        context.emit(Notice(f"BERTScore: {name}, layer {layer}, {plan.layout} of {peak} on {where}."))
        pool = launch.start(context.config.pool_config, self._emit_but_the_plan)
        feeder = Feeder(context, RowTracker(items, pool), context.journal.section(METRICS), model)
        with closing(feeder), closing(PoolDriver(pool, feeder)) as driver:
            driver.run()

    def add_to_report(self, report: Report) -> None:
        report["provenance"]["models"].append(model_record(self._model.info.checkpoint))
        if self._plan:
            report["bertscore_plan"] = self._plan.to_json()

    def _emit_but_the_plan(self, event: Event) -> None:
        """Viewers go on showing the plan of the job's own model."""
        if not isinstance(event, Planned):
            self.context.emit(event)
