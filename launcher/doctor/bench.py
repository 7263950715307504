"""Measure a model at each batch size up to the largest safe one, on one load."""

import random
import statistics
import time
from dataclasses import asdict, replace
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.job.spec.task import MODEL_KEYS
from gpuplan.launcher.frontend.deployments import PromptSizes, only_model
from gpuplan.launcher.ipc.commands import FIXED_POOL, BenchConfig
from gpuplan.launcher.ipc.events import Benched, Emit, Event, Notice, Recovery
from gpuplan.launcher.ipc.messages import Rebatch
from gpuplan.launcher.pool.driver import answer_all, wait_until_loaded
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.request import FailedResult, GenerateRequest
from gpuplan.planner.plan import Replica, Workload
from gpuplan.planner.search.layouts import Search

SETTLE_SECONDS = 0.3  # for the heartbeats that carry the workers' peaks


def bench(config: BenchConfig, executor: LocalExecutor, emit: Emit) -> Benched:
    """Time each batch size. Sizes go upward, so that the peak so far is the peak of the latest."""
    job = read_job(config.job.model_dump(include={*MODEL_KEYS, "kind"}, exclude_unset=True))  # its prompts are ours
    job_model = only_model(job, replace(config.constraints, replicas=config.constraints.replicas or 1))
    model = job_model.info
    model.check_generates()
    new_tokens = config.job.max_new_tokens
    if (context := model.shape.context_tokens) and config.input_tokens + new_tokens > context:
        raise BadInput(f"the model's context holds {context:,} tokens. Lower --input-tokens or --max-new-tokens.")
    deployment = job_model.deployment(PromptSizes(Workload(config.input_tokens, config.input_tokens, new_tokens)))
    launch = executor.prepare(deployment, False, emit)
    plan = launch.plan
    largest = plan.batch.sequences
    search = Search(plan.shape, launch.hardware, plan.workload, deployment.constraints)
    fitter = search.fitter(plan.precision, plan.layout.tensor)
    launch.plan = replace(plan, replicas=tuple(replace(r, batch=fitter.rebatched(r, 1).batch) for r in plan.replicas))
    recoveries: list[Recovery] = []

    def record_and_emit(event: Event) -> None:
        if isinstance(event, Recovery):
            recoveries.append(event)
        emit(event)

    started = time.monotonic()
    pool = launch.start(FIXED_POOL, record_and_emit)
    rng = random.Random(0)
    batches = []
    try:
        wait_until_loaded(pool)
        load_seconds = time.monotonic() - started
        for size in sorted({largest, *(2**power for power in range(largest.bit_length()))}):
            emit(Notice(f"Measuring batch {size} of up to {largest}"))
            seconds = []
            for _ in range(config.cycles):
                predicted = [
                    fitter.rebatched(replace(r.assignment.replica, batch=plan.batch), size) for r in pool.replicas
                ]
                for running, replica in zip(pool.replicas, predicted, strict=True):
                    running.send(Rebatch(replica.batch))
                # Random tokens share no prefix, and with no end token every answer runs to its limit.
                vocabulary = range(min(model.shape.vocab_size, len(model.tokenizer)))
                prompts = [rng.choices(vocabulary, k=config.input_tokens) for _ in range(size * len(plan.replicas))]
                seconds.append(
                    _timed(pool, [GenerateRequest(id, tuple(p), new_tokens) for id, p in enumerate(prompts)])
                )
            wait_until_loaded(pool, SETTLE_SECONDS)
            batches.append(_figures(pool, predicted, size, statistics.median(seconds), new_tokens))
    finally:
        pool.close()
    return Benched(
        {
            "plan": plan.to_json(),
            "input_tokens": config.input_tokens,
            "new_tokens": new_tokens,
            "cycles": config.cycles,
            "load_seconds": load_seconds,
            "predicted_load_seconds": plan.replicas[0].load_seconds,
            "batches": batches,
            "recoveries": [asdict(recovery) for recovery in recoveries],
        }
    )


def _timed(pool: Pool, requests: list[GenerateRequest]) -> float:
    started = time.monotonic()
    results = answer_all(pool, requests)
    if error := next((result.error for result in results if isinstance(result, FailedResult)), None):
        raise GpuplanError(f"the benchmark cannot go on: {error}. Try another --dtype, or run `gpuplan doctor`.")
    return time.monotonic() - started


def _figures(pool: Pool, predicted: list[Replica], size: int, seconds: float, new_tokens: int) -> dict[str, Any]:
    """One batch size's row of the report. Memory is that of the fullest device."""
    return {
        "sequences": size,
        "latency_seconds": seconds,
        "tokens_per_second": size * len(predicted) * new_tokens / seconds,
        "predicted_tokens_per_second": sum(replica.rows_per_second for replica in predicted) * new_tokens,
        "measured_peak_bytes": max((peak for running in pool.replicas for peak in running.peaks_bytes), default=0),
        "predicted_peak_bytes": max((p.footprint.peak_bytes for r in predicted for p in r.placements), default=0),
    }
