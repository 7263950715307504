"""Batch scripts for Slurm, Grid Engine and PBS, sized from a plan."""

import math
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuplan.errors import BadInput
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import Plan
from gpuplan.units import GIB

RESOURCES = ("gpus", "cpus", "memory", "time")
SUPERVISOR_BYTES = 4 * GIB
WORKER_BYTES = 4 * GIB  # Python, torch and CUDA's libraries, and the matrix that is being read
CORES_A_WORKER = 2
TIME_FACTOR, SPARE_SECONDS = 2, 600  # predicted times are rough, and a shared disk can be slow


@dataclass(frozen=True)
class Resources:
    """What a script asks the batch system for. None: it does not ask."""

    gpus: int | None
    cpus: int | None
    memory_gib: int | None
    time: str | None

    @classmethod
    def of(cls, plan: Plan, seconds: float, omitted: Collection[str]) -> "Resources":
        layers = weight_bytes(plan.shape, plan.precision).layers
        host_bytes = SUPERVISOR_BYTES
        for placement in plan.placements:
            offloaded = layers[placement.layers.stop - placement.offloaded : placement.layers.stop]
            host_bytes += WORKER_BYTES + sum(offloaded)
            if placement.device.kind == "cpu":
                host_bytes += placement.footprint.budget_bytes
        gpus = sum(placement.device.kind == "cuda" for placement in plan.placements)
        cpus = sum(len(placement.device.cores) or CORES_A_WORKER for placement in plan.placements) + 1
        hours, minutes = divmod(math.ceil(seconds / 60), 60)
        return cls(
            gpus=None if "gpus" in omitted or not gpus else gpus,
            cpus=None if "cpus" in omitted else cpus,
            memory_gib=None if "memory" in omitted else math.ceil(host_bytes / GIB),
            time=None if "time" in omitted else f"{hours:02}:{minutes:02}:00",
        )


def _slurm(name: str, wanted: Resources) -> list[str]:
    fixed = [
        f"--job-name={name}",
        f"--output={name}-%j.log",
        "--open-mode=append",
        "--requeue",
        "--nodes=1",
        "--ntasks=1",
    ]
    forms = ("--gres=gpu:{}", "--cpus-per-task={}", "--mem={}G", "--time={}")
    return fixed + _filled(forms, wanted.gpus, wanted.cpus, wanted.memory_gib, wanted.time)


def _sge(name: str, wanted: Resources) -> list[str]:
    """Grid Engine's directives. They ask for no cores: those need a parallel environment, named by the site."""
    fixed = [f"-N {name}", "-S /bin/bash", "-cwd", "-j y", "-r y"]
    return fixed + _filled(("-l gpu={}", "-l mem_free={}G", "-l h_rt={}"), wanted.gpus, wanted.memory_gib, wanted.time)


def _pbs(name: str, wanted: Resources) -> list[str]:
    chunk = "".join(_filled((":ncpus={}", ":ngpus={}", ":mem={}gb"), wanted.cpus, wanted.gpus, wanted.memory_gib))
    fixed = [f"-N {name}", "-S /bin/bash", "-j oe", "-r y"]
    return fixed + _filled(("-l select=1{}", "-l walltime={}"), chunk or None, wanted.time)


def _filled(forms: Sequence[str], *values: object) -> list[str]:
    return [form.format(value) for form, value in zip(forms, values, strict=True) if value is not None]


@dataclass(frozen=True)
class BatchSystem:
    prefix: str
    program: str
    directives: Callable[[str, Resources], list[str]]
    asks: tuple[str, str, str, str]  # how a site's own directive is seen to ask for each of RESOURCES

    def asked_in(self, directives: Sequence[str]) -> set[str]:
        text = " ".join(directives)
        return {name for name, pattern in zip(RESOURCES, self.asks, strict=True) if re.search(pattern, text)}


SCHEDULERS = {
    "slurm": BatchSystem(
        "#SBATCH",
        "sbatch",
        _slurm,
        (r"--gres[= ]\S*gpu|--gpus|(^| )-G", r"--cpus-per|(^| )-c", r"--mem(-per-.pu)?[= ]", r"--time[= ]|(^| )-t"),
    ),
    "sge": BatchSystem("#$", "qsub", _sge, (r"gpu\w*=", r"-pe ", r"mem\w*=", r"h_rt=")),
    "pbs": BatchSystem("#PBS", "qsub", _pbs, (*[r"(select|nodes)="] * 3, r"walltime=")),  # type: ignore[arg-type]
}


def job_name(text: str) -> str:
    """Reduce a name to what all three systems accept unquoted, as a name and in a file's name."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:60]
    return name if name[:1].isalpha() else f"job{name}"


def batch_script(
    scheduler: BatchSystem,
    directives: Sequence[str],
    setup: Sequence[str],
    folder: str,
    environment: Mapping[str, str],
    command: Sequence[str],
) -> str:
    """The script's text. `setup` is shell code, and goes in as it is."""
    for text in (*directives, folder, *environment.values(), *command):
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text):  # Grid Engine reads directives even inside quotes
            raise BadInput(f"{text!r} holds a line break or another character that a batch script cannot. Rename it.")
    lines = [
        "#!/bin/bash",
        *(f"{scheduler.prefix} {line.removeprefix(scheduler.prefix).strip()}" for line in directives),
        "# Written by gpuplan submit. A run that is requeued or submitted again resumes.",
        "# shellcheck disable=SC1090,SC1091,SC2016",
        "set -e",
        f"cd {shlex.quote(folder)}",
        *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
        *setup,
        f"exec {shlex.join(command)}",  # so that the scheduler's signal reaches gpuplan
    ]
    return "\n".join(lines) + "\n"
