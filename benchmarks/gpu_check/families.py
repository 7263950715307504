"""Run each family's two layers through a real worker, and hold them to transformers in float32."""

import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from benchmarks.gpu_check.engine import answers, logits_findings, worker_findings
from benchmarks.gpu_check.family_models import FAMILIES
from benchmarks.gpu_check.findings import NO_VALUES, Finding, Setting
from benchmarks.gpu_check.reference import Reference
from benchmarks.gpu_check.setup import Setup
from gpuplan.errors import GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.doctor.smoke_tests import Trial
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.plan import Constraints, Workload


def run(setting: Setting) -> Iterator[Finding]:
    """This process never touches the device, so a family whose worker faults does not stop the next."""
    setup = Setup.read(setting)
    for name in FAMILIES:
        try:
            for finding in _family(setting, setup, name):
                yield replace(finding, name=f"{name}: {finding.name}")
        except GpuplanError as error:
            yield Finding(name, "FAILED", str(error))
        shutil.rmtree(setting.family_folder(name), ignore_errors=True)


def _family(setting: Setting, setup: Setup, name: str) -> Iterator[Finding]:
    reference = Reference.read(setting, name)
    lengths = [len(prompt) for prompt in reference.prompts]
    workload = Workload(round(statistics.mean(lengths)), max(lengths), setup.size.new_tokens, rows=len(lengths))
    constraints = Constraints(engine="tuned", replicas=1, dtype=setup.dtype, quantize="never", offload=False)
    model = model_of(read_job({"model": setting.family_folder(name)}))
    with closing(Trial(model, setup.hardware(setting), workload, constraints)) as trial:
        yield from logits_findings(trial, setup, reference)
        yield _speed(trial, setup, reference)
    yield from worker_findings(trial, setup)


def _speed(trial: Trial, setup: Setup, reference: Reference) -> Finding:
    """Time the prompts backwards, so that none is in the prefix cache."""
    new_tokens = setup.size.new_tokens
    started = time.perf_counter()
    answers(trial, [GenerateRequest(row, tuple(p[::-1]), new_tokens) for row, p in enumerate(reference.prompts)])
    measured = len(reference.prompts) * new_tokens / (time.perf_counter() - started)
    if not setup.computes:
        return Finding("speed", "untested", NO_VALUES)
    predicted = trial.plan.rows_per_second * new_tokens
    figures = {"predicted_tokens_per_second": predicted, "tokens_per_second": measured}
    return Finding("speed", "ok", f"predicted {predicted:,.0f} tokens/s, measured {measured:,.0f}", figures)
