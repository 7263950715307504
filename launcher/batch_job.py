"""A batch job's side of its scheduler: what it was promised, how long it may run, and going back into the queue."""

import os
import re
import subprocess

# Variables by which a script tells its job what was planned.
NEEDS_GPUS = "GPUPLAN_NEEDS_GPUS"  # `any`, or `granted` where the scheduler must have named them
NEEDS_KEY = "GPUPLAN_NEEDS_KEY"
GRID_ENGINE_REQUEUE = 99  # the exit status that asks for it


def is_scheduled() -> bool:
    """True within a job of Slurm, PBS, LSF or Grid Engine, whose devices are its own."""
    in_grid_engine = "SGE_ROOT" in os.environ and "JOB_ID" in os.environ
    return in_grid_engine or any(map(os.environ.get, ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_HGR_gpu")))


def slurm_time_limit(site_text: str) -> int | None:
    """The seconds that the job's partition allows. None if there is no limit, or no Slurm here to ask."""
    named = re.findall(r"(?:--partition[= ]|(?:^| )-p) *([\w.,-]+)", site_text)
    partitions = (named[-1] if named else os.environ.get("SBATCH_PARTITION", "")).split(",")
    limits = []
    for name, limit in re.findall(r"(\S+) (\S+)", _output_of("sinfo", "--noheader", "--format=%P %l") or ""):
        if name.rstrip("*") in partitions or (partitions == [""] and name.endswith("*")):
            parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
            if not parts:  # infinite
                return None
            days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
            limits.append(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    return max(limits, default=None)


def requeue() -> int | None:
    """Put this job back into its queue. Returns the status to exit with, where that is what does it."""
    if job := os.environ.get("SLURM_JOB_ID"):
        if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # one task's own id is also that of the whole array
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
        _output_of("scontrol", "requeue", job)
    elif "SGE_ROOT" in os.environ and "JOB_ID" in os.environ:
        return GRID_ENGINE_REQUEUE
    return None


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
