"""A job's metrics, after its answers. Each score is journalled, so a rerun computes only new ones."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from gpuplan.errors import BadInput
from gpuplan.job.metrics.lexical import lexical_scorer
from gpuplan.job.outputs import Answer
from gpuplan.job.spec import Job
from gpuplan.job.tokenizer import load_tokenizer
from gpuplan.launcher.frontend.download import fetch_weights
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Event, Notice, Planned, Progress, WorkerStatus
from gpuplan.launcher.offline.journal import METRICS
from gpuplan.launcher.offline.output_rows import OutputRows, Pair
from gpuplan.launcher.pool.executor import DeploymentSpec, Executor
from gpuplan.launcher.request import Request
from gpuplan.launcher.signals import RunControl
from gpuplan.planner.model.checkpoint import Checkpoint, find_checkpoint
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Plan, Workload, devices_label
from gpuplan.units import size

SAVE_SECONDS = 0.5
SAMPLE_PAIRS = 200


def encoder(model: str, layer: int) -> tuple[Checkpoint, ModelShape]:
    from gpuplan.planner.model.encoder import read_encoder_shape

    checkpoint = find_checkpoint(model)
    return checkpoint, read_encoder_shape(checkpoint, layer)


def encoders_of(job: Job) -> dict[tuple[str, int], tuple[Checkpoint, ModelShape]]:
    wanted = {(metric.bertscore_model, metric.layer) for metric in job.metrics if "bertscore" in metric.use}
    return {key: encoder(*key) for key in sorted(wanted)}


def encoder_constraints(constraints: Constraints) -> Constraints:
    """float32, as the reference computes it. The layout flags are the job's model's."""
    return replace(
        constraints,
        dtype="float32",
        quantize="never",
        replicas=None,
        pipeline=1,
        tensor=1,
        engine="auto",
        offload=False,
    )


class Scoring:
    def __init__(self, job: Job, emit: Emit) -> None:
        """Whatever is missing shows now, not after hours of generating."""
        self.emit = emit
        self.plan: Plan | None = None
        for name in {name for metric in job.metrics for name in metric.use} - {"bertscore"}:
            lexical_scorer(name)
        self.encoders = encoders_of(job)
        for checkpoint, _ in self.encoders.values():
            fetch_weights(checkpoint, emit)
        self._unsaved: list[tuple[bytes, Answer]] = []
        self._saved_at = 0.0

    def run(
        self,
        results: OutputRows,
        constraints: Constraints,
        site: Executor,
        pool_config: PoolConfig,
        control: RunControl,
    ) -> None:
        if not results.row_store.outputs.comparisons:
            return
        self.results, self.control = results, control
        try:
            for number, pair in self._open(None):
                scores = lexical_scorer(pair.comparison.name)(pair.reference, pair.prediction)
                self._unsaved.append((pair.key, Answer(extra=scores)))
                self._save_now_and_then(number)
            for key in self.encoders:
                self._bertscore(key, encoder_constraints(constraints), site, pool_config)
        finally:
            results.journal.record(self._unsaved, METRICS)

    def _open(self, encoder_key: tuple[str, int] | None) -> Iterator[tuple[int, Pair]]:
        """The unscored pairs of one encoder or, for None, of the lexical metrics."""
        for number, pair in self.results.pairs():
            if self.control.asked:
                return
            metric = pair.comparison.metric
            own = (metric.bertscore_model, metric.layer) if pair.comparison.name == "bertscore" else None
            if own == encoder_key and not self.results.journal.answered(pair.key, METRICS):
                yield number, pair

    def _bertscore(
        self, key: tuple[str, int], constraints: Constraints, site: Executor, pool_config: PoolConfig
    ) -> None:
        if not (left := sum(1 for _ in self._open(key))):
            return
        checkpoint, shape = self.encoders[key]
        tokenizer = load_tokenizer(checkpoint.folder, False)
        most = min(tokenizer.model_max_length, shape.context_tokens or 512)
        if len(tokenizer.encode("")) != 2:
            raise BadInput(
                f"BERTScore needs a model like BERT, whose tokenizer frames a text; {checkpoint.name} is not."
            )

        def request(id: int, pair: Pair) -> Request:
            sides = (
                tokenizer.encode(t.strip(), truncation=True, max_length=most) for t in (pair.prediction, pair.reference)
            )
            prediction, reference = map(tuple, sides)
            return Request(id, prediction + reference, 0, compare_at=len(prediction))

        sample = [len(request(0, pair).prompt) for _, pair in islice(self._open(key), SAMPLE_PAIRS)] or [1]
        workload = Workload(-(-sum(sample) // len(sample)), 2 * most, 0, rows=left)
        with self.control.deferred(False):
            launch = site.prepare(
                DeploymentSpec(checkpoint, shape, workload, constraints), True, self._all_but_the_plan
            )
        self.plan = plan = launch.plan
        devices, peak = devices_label([p.device for p in plan.placements]), plan.placements[0].footprint.peak_bytes
        self.emit(Notice(f"BERTScore: {checkpoint.name}, layer {key[1]}, {plan.layout} of {size(peak)} on {devices}."))
        pool, pairs, number = launch.start(pool_config, self._all_but_the_plan), enumerate(self._open(key)), 0
        asked: dict[int, bytes] = {}
        try:
            while not self.control.asked:
                room = pool.room()
                for id, (number, pair) in islice(pairs, room):  # noqa: B007
                    asked[id] = pair.key
                    pool.submit([request(id, pair)])
                if room and not asked:
                    break
                pool.paused = self.control.paused
                for result in pool.poll(0.2):
                    self._unsaved.append(
                        (asked.pop(result.id), Answer(error=result.error, extra={"bertscore": result.score}))
                    )
                self._save_now_and_then(max(0, number - len(asked)), pool.statuses())
        finally:
            pool.close()

    def _all_but_the_plan(self, event: Event) -> None:
        """Viewers go on showing the plan of the job's own model."""
        if not isinstance(event, Planned):
            self.emit(event)

    def _save_now_and_then(self, rows_done: int, workers: tuple[WorkerStatus, ...] = ()) -> None:
        if time.monotonic() >= self._saved_at + SAVE_SECONDS:
            self.results.journal.record(self._unsaved, METRICS)
            self._unsaved.clear()
            self._saved_at = time.monotonic()
            self.emit(Progress(rows_done, self.results.row_store.n_rows, 0, 0.0, None, workers, scoring=True))
