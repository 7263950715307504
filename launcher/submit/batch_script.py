"""Batch scripts for Slurm, Grid Engine and PBS, sized from a plan."""

import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpuplan.errors import BadInput
from gpuplan.launcher.submit.schedulers import BatchSystem, Resources
from gpuplan.planner.plan import Plan
from gpuplan.planner.search.offloading import MAX_HOST_SHARE
from gpuplan.units import GIB

SUPERVISOR_BYTES = 4 * GIB
WORKER_BYTES = 4 * GIB  # Python, torch and CUDA's libraries, and the matrix that is being read
CORES_A_WORKER = 2
TIME_FACTOR, SPARE_SECONDS = 2, 600  # predicted times are rough, and a shared disk can be slow
# The scheduler makes the log with the umask's mode, and an error there may quote a cell.
_CLOSE_THE_LOG = 'for log in /dev/stdout /dev/stderr; do if [ -f "$log" ]; then chmod go= "$log"; fi; done'


def resources_of(plan: Plan, seconds: float, omitted: Collection[str]) -> Resources:
    # The job must be able to plan this again from its own limit, of which a plan takes only a share.
    host_bytes = SUPERVISOR_BYTES + plan.host_bytes / MAX_HOST_SHARE
    for placement in plan.placements:
        host_bytes += WORKER_BYTES
        if placement.device.kind == "cpu":
            host_bytes += placement.footprint.budget_bytes
    needed = Resources(
        gpus=sum(placement.device.kind == "cuda" for placement in plan.placements) or None,
        cpus=sum(len(placement.device.cores) or CORES_A_WORKER for placement in plan.placements) + 1,
        memory=math.ceil(host_bytes / GIB),
        time=60 * math.ceil(seconds / 60),
    )
    return replace(needed, **dict.fromkeys(omitted))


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
    shards: int | None = None,
) -> str:
    """The script's text. `setup` is shell code, and goes in as it is. With `shards`, it is each job of an array."""
    for text in (*directives, folder, *environment.values(), *command):
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text):  # Grid Engine reads directives even inside quotes
            raise BadInput(f"{text!r} holds a line break or another character that a batch script cannot. Rename it.")
    shard = f' --shard "{scheduler.shard_number}/{shards}"' if shards else ""
    lines = [
        "#!/bin/bash",
        *(f"{scheduler.prefix} {line.removeprefix(scheduler.prefix).strip()}" for line in directives),
        "# Written by gpuplan submit. A run that is requeued or submitted again resumes.",
        "# shellcheck disable=SC1090,SC1091,SC2016",
        _CLOSE_THE_LOG,
        "set -e",
        f"cd {shlex.quote(folder)}",
        *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
        *setup,
        f"exec {shlex.join(command)}{shard}",  # so that the scheduler's signal reaches gpuplan
    ]
    return "\n".join(lines) + "\n"
