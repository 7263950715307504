"""Run the job through real workers on one path, and hold it to transformers and to its plan."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace

from benchmarks.gpu_check.findings import NO_VALUES, Finding, Setting
from benchmarks.gpu_check.paths import EnginePath
from benchmarks.gpu_check.reference import MAX_TOLERANCE, Errors, Reference, score_errors
from benchmarks.gpu_check.setup import Setup
from benchmarks.gpu_check.sizes import SCORED_TOKENS
from gpuplan.errors import GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.doctor.check import status_of
from gpuplan.launcher.doctor.memory import MemoryUse
from gpuplan.launcher.doctor.smoke_tests import Trial
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.request import FailedResult, GenerateRequest, Request, Result, ScoreRequest
from gpuplan.planner.plan import Workload

FEW_ROWS = 8  # paged attention splits their keys, and on a T4 they are few enough for CUDA graphs


def run(setting: Setting, path: EnginePath) -> Iterator[Finding]:
    setup = Setup.read(setting)
    reference = Reference.read(setting, path.quantize)
    lengths = [len(prompt) for prompt in reference.prompts]
    workload = Workload(round(statistics.mean(lengths)), max(lengths), setup.size.new_tokens, rows=len(lengths))
    constraints = replace(path.constraints, replicas=1, dtype=setup.dtype, quantize=path.quantize, offload=False)
    model = model_of(read_job({"model": setting.model_folder}))
    with closing(Trial(model, setup.hardware(setting, constraints.min_devices), workload, constraints)) as trial:
        plan = trial.plan
        yield Finding("plan", "ok", f"{plan.layout}, {plan.precision}, batch {plan.batch.sequences}", plan.to_json())
        speed = _speed(trial, setup, reference)
        yield speed
        setting.speed_file(path.name).write_text(json.dumps(speed.figures))
        if path.name == "vllm":
            yield _beside_vllm(setting, speed)
        elif len(plan.replicas[0].placements) == 1:
            yield _bandwidth(trial, setup, reference)
        yield from logits_findings(trial, setup, reference)
        if not plan.backend.manages_memory:
            yield from map(_memory, trial.memory())
    yield from worker_findings(trial, setup)


def logits_findings(trial: Trial, setup: Setup, reference: Reference) -> Iterator[Finding]:
    rows = len(reference.prompts)
    yield _logits(trial, setup, reference, "prefill", rows, n_tokens=1)
    yield _logits(trial, setup, reference, "decode", rows, SCORED_TOKENS)
    yield _logits(trial, setup, reference, "decode, small batch", FEW_ROWS, SCORED_TOKENS)


def worker_findings(trial: Trial, setup: Setup) -> Iterator[Finding]:
    """Report on each fast path, and on any recovery."""
    for fast_path in trial.pool.fast_paths.values():
        yield _fast_path(fast_path, setup)
    recoveries = [recovery for recovery in trial.recoveries if recovery.kind != "neighbour"]
    detail = "; ".join(recovery.text for recovery in recoveries) or "none"
    yield Finding("recoveries", status_of(not recoveries), detail, {"recoveries": list(map(asdict, recoveries))})


def _beside_vllm(setting: Setting, vllm_speed: Finding) -> Finding:
    name = "native engine over vLLM"
    file = setting.speed_file("tuned")
    native = json.loads(file.read_text()) if file.exists() else {}
    if not (native and vllm_speed.figures):
        return Finding(name, "untested", "it needs the speeds of both `tuned` and `vllm`")
    ratio = native["tokens_per_second"] / vllm_speed.figures["tokens_per_second"]
    return Finding(name, "ok", f"{ratio:.2f} times vLLM's speed", {"ratio": ratio})


def _logits(trial: Trial, setup: Setup, reference: Reference, step: str, rows: int, n_tokens: int) -> Finding:
    """Feed in transformers' answers, so that one near-tie cannot send the two down different texts.

    The trial's workload has no `scored_tokens`, so they go in one at a time, as decode steps.
    """
    name = f"logits: {step}"
    requests = [
        ScoreRequest(row, tuple(reference.prompts[row]), tuple(reference.tokens[row][:n_tokens])) for row in range(rows)
    ]
    results = answers(trial, requests)
    if not setup.computes:
        return Finding(name, "untested", NO_VALUES)
    errors = score_errors([result.logprob for result in results], reference.log_probabilities[:rows], n_tokens)
    return judge_errors(name, errors, reference.tolerance)


def judge_errors(name: str, errors: Errors, tolerance: Errors) -> Finding:
    detail = (
        f"{errors.rms:.1e} nats from transformers' (at most {tolerance.rms:.1e}), "
        f"and {errors.worst:.1e} in the worst row (at most {tolerance.worst:.1e})"
    )
    figures = {
        "error": errors.rms,
        "tolerance": tolerance.rms,
        "worst_error": errors.worst,
        "worst_tolerance": tolerance.worst,
    }
    passed = errors.rms <= tolerance.rms and errors.worst <= tolerance.worst
    if passed and tolerance.rms > MAX_TOLERANCE:
        return Finding(name, "untested", f"{detail}; transformers varies too much here to tell", figures)
    return Finding(name, status_of(passed), detail, figures)


def _speed(trial: Trial, setup: Setup, reference: Reference) -> Finding:
    """Time the whole job, prompts included. Other prompts warm it up, so that it finds none in its prefix cache."""
    new_tokens = setup.size.new_tokens
    warm_up = setup.size.prompts(seed=1)
    answers(trial, [GenerateRequest(row, tuple(prompt), SCORED_TOKENS) for row, prompt in enumerate(warm_up)])
    started = time.perf_counter()
    results = answers(
        trial, [GenerateRequest(row, tuple(prompt), new_tokens) for row, prompt in enumerate(reference.prompts)]
    )
    measured = len(results) * new_tokens / (time.perf_counter() - started)
    if not setup.computes:
        return Finding("speed", "untested", NO_VALUES)
    predicted = trial.plan.rows_per_second * new_tokens
    equal = sum(list(result.tokens[:SCORED_TOKENS]) == reference.tokens[result.id] for result in results)
    detail = (
        f"predicted {predicted:,.0f} tokens/s, measured {measured:,.0f}, which is "
        f"{measured / reference.tokens_per_second:.2f} times `generate`'s; "
        f"{equal} of {len(results)} answers start with its {SCORED_TOKENS} tokens"
    )
    figures = {
        "predicted_tokens_per_second": predicted,
        "tokens_per_second": measured,
        "generate_tokens_per_second": reference.tokens_per_second,
        "equal_answers": equal,
    }
    return Finding("speed", "ok", detail, figures)


def _bandwidth(trial: Trial, setup: Setup, reference: Reference) -> Finding:
    """What decoding reaches of the limit that memory sets: a step must read the weights, and every cached key.

    Decoding's time is that of the whole job, less that of the same job with one new token.
    """
    name = "decode bandwidth"

    def seconds(new_tokens: int) -> float:
        started = time.perf_counter()
        answers(trial, [GenerateRequest(row, tuple(p), new_tokens) for row, p in enumerate(reference.prompts)])
        return time.perf_counter() - started

    new_tokens = setup.size.new_tokens
    step_seconds = (seconds(new_tokens) - seconds(1)) / (new_tokens - 1)
    if not setup.computes:
        return Finding(name, "untested", NO_VALUES)
    shape, precision = trial.plan.shape, trial.plan.precision
    (placement,) = trial.plan.replicas[0].placements
    embedding_bytes = 0 if shape.tied else shape.vocab_size * shape.hidden_size * precision.itemsize  # not read whole
    cached_tokens = sum(len(prompt) + new_tokens / 2 for prompt in reference.prompts)
    step_bytes = placement.footprint.weights_bytes - embedding_bytes
    step_bytes += int(cached_tokens * shape.kv_bytes_per_token(precision.dtype))
    share = step_bytes / step_seconds / placement.device.speed.bytes_per_second
    detail = f"{1000 * step_seconds:.1f} ms a step, which is {share:.0%} of the limit"
    return Finding(name, "ok", detail, {"step_seconds": step_seconds, "step_bytes": step_bytes, "share": share})


def _memory(use: MemoryUse) -> Finding:
    footprint = use.placement.footprint
    figures = {
        "predicted_peak_bytes": footprint.peak_bytes,
        "budget_bytes": footprint.budget_bytes,
        "measured_peak_bytes": use.peak_bytes,
        "assumed_context_bytes": footprint.runtime_bytes,
        "measured_context_bytes": use.context_bytes,
    }
    return Finding(f"memory: {use.placement.device.label}", status_of(use.within_budget), str(use), figures)


def _fast_path(fast_path: FastPathStatus, setup: Setup) -> Finding:
    if fast_path.used and not setup.computes:
        return Finding(fast_path.name, "untested", NO_VALUES, {"used": True})
    return Finding(fast_path.name, status_of(fast_path.used), fast_path.detail, {"used": fast_path.used})


def answers(trial: Trial, requests: list[Request]) -> list[Result]:
    results = trial.answer(requests)
    if errors := [result.error for result in results if isinstance(result, FailedResult)]:
        raise GpuplanError(f"{len(errors)} of {len(results)} rows failed: {errors[0]}")
    return results
