"""Refuse sampling settings that a backend would reject or alter, before they reach a worker."""

from collections.abc import Callable, Mapping

from gpuplan.errors import BadInput
from gpuplan.job.spec.task import Task
from gpuplan.launcher.engine.backends import vllm_limits
from gpuplan.launcher.request import Sampling
from gpuplan.planner.backends import VLLM, Backend

# For the backends that sample by themselves. Our own sampler takes whatever a job may say.
_OBSTACLES: dict[Backend, Callable[[Sampling], str | None]] = {VLLM: vllm_limits.sampling_obstacle}


def sampling_obstacle(sampling: Sampling, backend: Backend) -> str | None:
    """Why the backend cannot take these settings as they are, or None."""
    check = _OBSTACLES.get(backend)
    return check(sampling) if check else None


def tasks_obstacle(tasks: Mapping[str, Task], backend: Backend) -> str | None:
    """The first of the job's tasks whose settings the backend cannot take, and why. None if it can take them all."""
    for name, task in tasks.items():
        sampling = Sampling(temperature=task.temperature, repetition_penalty=task.repetition_penalty)
        if obstacle := sampling_obstacle(sampling, backend):
            subject = f"the task `{name}`" if name else "this job"
            return f"{subject}: {obstacle}"
    return None


def check_sampling(tasks: Mapping[str, Task], backend: Backend) -> None:
    """Raise `BadInput` if the backend cannot take the job's settings."""
    if obstacle := tasks_obstacle(tasks, backend):
        raise BadInput(f"--engine {backend.name} cannot run {obstacle}. Change it, or leave the flag out.")
