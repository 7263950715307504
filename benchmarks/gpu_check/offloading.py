"""Measure the card's link to the host, and how much of the copying of offloaded weights its compute hides."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from benchmarks.gpu_check.engine import answers, logits_findings, worker_findings
from benchmarks.gpu_check.findings import NO_VALUES, Finding, Setting
from benchmarks.gpu_check.reference import Reference
from benchmarks.gpu_check.setup import Setup
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.doctor.probe import probe
from gpuplan.launcher.doctor.smoke_tests import Trial
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.layouts import Search


def run(setting: Setting) -> Iterator[Finding]:
    setup, reference = Setup.read(setting), Reference.read(setting, "never")
    hardware = setup.hardware(setting)
    device = hardware.devices[0]
    if share := probe([device]).calibrations[0].link_share:
        device = replace(device, link_share=share)
        detail = f"{device.copy_bytes_per_second / 1e9:.1f} GB/s, which is {share:.0%} of {device.host_link}"
        figures = {"bytes_per_second": device.copy_bytes_per_second, "share": share}
        yield Finding("link", "ok", detail, figures) if setup.computes else Finding("link", "untested", NO_VALUES)

    lengths = [len(prompt) for prompt in reference.prompts]
    workload = Workload(round(statistics.mean(lengths)), max(lengths), setup.size.new_tokens, rows=len(lengths))
    constraints = Constraints(engine="tuned", replicas=1, dtype=setup.dtype, quantize="never", offload=False)
    model = model_of(read_job({"model": setting.model_folder}))
    with closing(Trial(model, hardware, workload, constraints)) as trial:
        tokens, seconds = _prefill_step(trial, reference)
        seconds_a_token = seconds / tokens

    # Just too little for one row with every weight on the card.
    least = make_plan(model.shape, hardware, workload, replace(constraints, batch=1)).placements[0].footprint
    layers_bytes = Search(model.shape, hardware, workload, constraints).fitter(trial.plan.precision).least_bytes()
    constraints = replace(constraints, offload=True, max_memory_bytes=least.budget_bytes - layers_bytes // 50)
    with closing(Trial(model, hardware, workload, constraints)) as trial:
        tokens, seconds = _prefill_step(trial, reference)
        yield from logits_findings(trial, setup, reference)
    yield from worker_findings(trial, setup)
    copying, computing = trial.plan.host_bytes / device.copy_bytes_per_second, tokens * seconds_a_token
    if device.kind == "cpu":
        yield Finding("hidden copying", "untested", "a CPU copies and computes in turn")
    elif setup.computes:
        yield _hidden(seconds, copying, computing)
    else:
        yield Finding("hidden copying", "untested", NO_VALUES)


def _prefill_step(trial: Trial, reference: Reference) -> tuple[float, float]:
    """The tokens and the seconds of the longest kind of step."""
    answers(trial, [GenerateRequest(row, tuple(prompt[::-1]), 1) for row, prompt in enumerate(reference.prompts)])
    trial.pool.poll(0.5)  # for the worker's last heartbeat
    longest = max(trial.pool.replicas[0].heartbeat.steps, key=lambda totals: totals.mean_step.tokens)
    return longest.mean_step.tokens, longest.mean_seconds


def _hidden(seconds: float, copying: float, computing: float) -> Finding:
    share, most = (copying + computing - seconds) / copying, min(1, computing / copying)
    detail = (
        f"{share:.0%} of a step's {copying:.2f} s of copying is hidden, "
        f"where its {computing:.2f} s of compute could hide {most:.0%}"
    )
    return Finding("hidden copying", "ok", detail, {"share": share, "most": most, "step_seconds": seconds})
