"""What the planner is told of a server, which has no table to measure."""

import contextlib
from dataclasses import replace

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.spec import Job
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.frontend.workload import job_constraints, served_workload, with_one_image
from gpuplan.launcher.ipc.commands import ServerLimits
from gpuplan.launcher.pool.executor import DeploymentSpec
from gpuplan.planner.backends import NATIVE, VLLM
from gpuplan.planner.plan import Constraints


def served_deployment(model: ModelInfo, job: Job, limits: ServerLimits, flags: Constraints) -> DeploymentSpec:
    """Unless a flag says, it takes images only where chats of text alone are no slower for it."""
    shape = model.shape
    workload = served_workload(shape, limits.input_tokens, job.max_new_tokens)
    text_only = DeploymentSpec(model.checkpoint, shape, workload, job_constraints(job, flags))

    def with_images() -> DeploymentSpec:
        sample = model.sample_image(job.image_args)
        return replace(text_only, shape=shape.with_images(), workload=with_one_image(workload, sample))

    if limits.images:
        try:
            return with_images()
        except BadPrompt as error:
            raise BadInput(f"{shape.name} cannot be given images: {error}.") from None
    if limits.images is None and flags.engine != VLLM.name and not NATIVE.obstacle(shape.with_images()):
        with contextlib.suppress(BadInput, BadPrompt):  # its processor cannot be loaded here; `--images` says why
            return with_images()
    return text_only
