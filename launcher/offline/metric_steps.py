"""The steps that compute a job's metrics. Each score is journalled, so a rerun computes only new ones."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from gpuplan.errors import BadInput
from gpuplan.job.answers import Answer
from gpuplan.job.metrics.lexical import lexical_scorer
from gpuplan.job.outputs import Comparison
from gpuplan.job.spec import Job
from gpuplan.job.tokenizer import load_tokenizer
from gpuplan.launcher.frontend.download import fetch_weights
from gpuplan.launcher.frontend.workload import beside_a_generator
from gpuplan.launcher.ipc.events import Event, Notice, Planned, Progress, WorkerStatus
from gpuplan.launcher.ipc.report import Report
from gpuplan.launcher.offline.journal import METRICS
from gpuplan.launcher.offline.output_rows import OutputRows, Pair
from gpuplan.launcher.offline.report import model_record
from gpuplan.launcher.offline.steps import JobStep, RunContext
from gpuplan.launcher.pool.driver import PoolDriver, RequestSource
from gpuplan.launcher.pool.executor import DeploymentSpec
from gpuplan.launcher.pool.interface import Demand, WorkerPool
from gpuplan.launcher.request import FailedResult, PoolRequest, PoolResult, Request, Result
from gpuplan.planner.model.checkpoint import Checkpoint, find_checkpoint
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Plan, Workload, devices_label
from gpuplan.units import size

SAVE_SECONDS = 0.5
SAMPLE_PAIRS = 200


def metric_steps(context: RunContext, rows: OutputRows) -> list[JobStep]:
    """One step for all the lexical metrics, and one for each of BERTScore's encoders."""
    steps: list[JobStep] = []
    if any(comparison.name != "bertscore" for comparison in rows.outputs.comparisons):
        steps.append(LexicalStep(context, rows))
    steps += (BertScoreStep(context, rows, model, layer) for model, layer in bertscore_encoders(context.config.job))
    return steps


def bertscore_encoders(job: Job) -> list[tuple[str, int]]:
    """Each model and layer that the job's BERTScore uses."""
    return sorted({(metric.bertscore_model, metric.layer) for metric in job.metrics if "bertscore" in metric.use})


def find_encoder(model: str, layer: int) -> tuple[Checkpoint, ModelShape]:
    """An encoder's files, and its shape when cut after this layer."""
    from gpuplan.planner.model.encoder import read_encoder_shape

    checkpoint = find_checkpoint(model)
    return checkpoint, read_encoder_shape(checkpoint, classifies=False, n_layers=layer)


def encoder_constraints(constraints: Constraints) -> Constraints:
    """Run in float32, as the reference does, and unsplit: the layout flags are meant for the job's own model."""
    return replace(
        beside_a_generator(constraints),
        dtype="float32",
        quantize="never",
        pipeline=1,
        offload=False,
    )


class _Scores:
    """One step's side of the journal: the pairs that it has yet to score, and the scores that it has yet to save."""

    def __init__(self, context: RunContext, rows: OutputRows, is_own: Callable[[Comparison], bool]) -> None:
        self.context = context
        self.rows = rows
        self.is_own = is_own
        self._journal = context.journal.section(METRICS)
        self._unsaved: list[tuple[bytes, Answer]] = []
        self._save_at = 0.0

    def open_pairs(self) -> Iterator[tuple[int, Pair]]:
        """The unscored pairs, with their rows' numbers. It ends early if the run is told to stop."""
        for number, pair in self.rows.pairs():
            if self.context.control.stop_requested:
                return
            if self.is_own(pair.comparison) and not self._journal.answered(pair.key):
                yield number, pair

    def add(self, key: bytes, answer: Answer) -> None:
        self._unsaved.append((key, answer))

    def save(self) -> None:
        self._journal.record(self._unsaved)
        self._unsaved.clear()

    def save_and_show_if_due(self, rows_done: int, workers: tuple[WorkerStatus, ...] = ()) -> None:
        if time.monotonic() >= self._save_at:
            self.save()
            self._save_at = time.monotonic() + SAVE_SECONDS
            self.context.emit(Progress(rows_done, self.context.row_store.n_rows, 0, 0.0, None, workers, scoring=True))


class LexicalStep(JobStep):
    """ROUGE, BLEU and METEOR, in the supervisor itself."""

    def __init__(self, context: RunContext, rows: OutputRows) -> None:
        self.context = context
        names = {comparison.name for comparison in rows.outputs.comparisons} - {"bertscore"}
        self._scorers = {name: lexical_scorer(name) for name in sorted(names)}
        self._scores = _Scores(context, rows, lambda comparison: comparison.name in names)

    def run(self) -> None:
        self.context.on_launch()
        try:
            for number, pair in self._scores.open_pairs():
                scorer = self._scorers[pair.comparison.name]
                self._scores.add(pair.key, Answer(extra=scorer(pair.reference, pair.prediction)))
                self._scores.save_and_show_if_due(number)
        finally:
            self._scores.save()


class BertScoreStep(JobStep):
    """A pooling job on an encoder, which is planned and run as any other model is."""

    def __init__(self, context: RunContext, rows: OutputRows, model: str, layer: int) -> None:
        self.context = context
        self.layer = layer
        self.checkpoint, self.shape = find_encoder(model, layer)
        fetch_weights(self.checkpoint, context.emit)
        self.tokenizer = load_tokenizer(self.checkpoint.folder, False)
        if len(self.tokenizer.encode("")) != 2:
            raise BadInput(f"BERTScore needs a model like BERT, whose tokenizer frames a text; {model} is not.")
        self.max_text_tokens = min(self.tokenizer.model_max_length, self.shape.context_tokens or 512)
        self._plan: Plan | None = None

        def is_own(comparison: Comparison) -> bool:
            metric = comparison.metric
            return comparison.name == "bertscore" and (metric.bertscore_model, metric.layer) == (model, layer)

        self.scores = _Scores(context, rows, is_own)

    def run(self) -> None:
        context = self.context
        context.on_launch()
        workload = self._workload()
        if workload is None:
            return
        deployment = DeploymentSpec(
            self.checkpoint, self.shape, workload, encoder_constraints(context.config.constraints)
        )
        with context.control.deferred(False):
            launch = context.executor.prepare(deployment, True, self._emit_but_the_plan)
        self._plan = plan = launch.plan
        where = devices_label([placement.device for placement in plan.placements])
        peak = size(plan.placements[0].footprint.peak_bytes)
        context.emit(
            Notice(f"BERTScore: {self.checkpoint.name}, layer {self.layer}, {plan.layout} of {peak} on {where}.")
        )
        pool = launch.start(context.config.pool_config, self._emit_but_the_plan)
        try:
            PoolDriver(pool, _PairRequests(self, workload)).run_and_close()
        finally:
            self.scores.save()

    def add_to_report(self, report: Report) -> None:
        report["provenance"]["models"].append(model_record(self.checkpoint))
        if self._plan:
            report["bertscore_plan"] = self._plan.to_json()

    def request(self, id: int, pair: Pair) -> PoolRequest:
        texts = (
            self.tokenizer.encode(text.strip(), truncation=True, max_length=self.max_text_tokens)
            for text in (pair.prediction, pair.reference)
        )
        return PoolRequest(id, tuple(map(tuple, texts)), "bertscore")

    def _workload(self) -> Workload | None:
        """Measured on the first open pairs. None if there are none."""
        pairs = self.scores.open_pairs()
        lengths = [self.request(0, pair).num_prompt_tokens for _, pair in islice(pairs, SAMPLE_PAIRS)]
        if not lengths:
            return None
        return Workload(
            prompt_tokens=math.ceil(sum(lengths) / len(lengths)),
            longest_prompt_tokens=2 * self.max_text_tokens,
            new_tokens=0,
            rows=len(lengths) + sum(1 for _ in pairs),
        )

    def _emit_but_the_plan(self, event: Event) -> None:
        """Viewers go on showing the plan of the job's own model."""
        if not isinstance(event, Planned):
            self.context.emit(event)


class _PairRequests(RequestSource[bytes]):
    """Feeds a pool with a step's open pairs. A request's tag is its pair's key in the journal."""

    def __init__(self, step: BertScoreStep, workload: Workload) -> None:
        self.step = step
        self.control = step.context.control
        self._pairs = enumerate(step.scores.open_pairs())
        self._total = workload.rows or 0
        self._answered = 0
        self._in_flight = 0
        self._row_number = 0  # of the latest request
        self._exhausted = False

    @property
    def finished(self) -> bool:
        return self.control.stop_requested or (self._exhausted and not self._in_flight)

    @property
    def demand(self) -> Demand:
        return Demand(paused=self.control.paused, rows_left=max(1, self._total - self._answered))

    def next_requests(self, room: int) -> list[tuple[Request, bytes]]:
        tagged: list[tuple[Request, bytes]] = []
        for id, (number, pair) in islice(self._pairs, room):
            self._row_number = number
            tagged.append((self.step.request(id, pair), pair.key))
        self._exhausted |= len(tagged) < room
        self._in_flight += len(tagged)
        return tagged

    def handle_result(self, result: Result, tag: bytes) -> None:
        self._in_flight -= 1
        self._answered += 1
        if isinstance(result, FailedResult):
            self.step.scores.add(tag, Answer(error=result.error))
        else:
            assert isinstance(result, PoolResult)
            self.step.scores.add(tag, Answer(extra={"bertscore": result.vector[0]}))

    def after_poll(self, pool: WorkerPool) -> None:
        self.step.scores.save_and_show_if_due(max(0, self._row_number - self._in_flight), pool.statuses())
