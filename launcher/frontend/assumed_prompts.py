"""What the planner is told of a model's prompts where there is no table to measure."""

import contextlib
from dataclasses import replace

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.launcher.frontend.deployments import JobModel, PromptSizes
from gpuplan.launcher.frontend.kinds import kind_spec
from gpuplan.launcher.ipc.commands import ServerLimits
from gpuplan.planner.backends import BACKENDS, NATIVE
from gpuplan.planner.plan import Workload

ASSUMED_PROMPT_TOKENS = 512
SERVED_PROMPT_TOKENS = 4096
SERVED_SCORED_TOKENS = 64


def assumed_prompts(model: JobModel, input_tokens: int | None, rows: int | None = None) -> PromptSizes:
    """Prompts of one length: the given one, or a usual one. It needs only the model's config."""
    shape, tasks = model.info.shape, [args.task for args in model.tasks.values()]
    tokens = input_tokens or min(ASSUMED_PROMPT_TOKENS, shape.context_tokens or ASSUMED_PROMPT_TOKENS)
    tokens = shape.media.tokens if shape.media else tokens
    new_tokens = max((task.max_new_tokens for task in tasks if task.generates), default=int(shape.generates))
    scored_tokens = max(kind_spec(task.kind).scored_tokens for task in tasks)
    workload = Workload(tokens, tokens, new_tokens, rows=rows, scored_tokens=scored_tokens)
    return PromptSizes(workload, has_images=shape.generates and any(task.images for task in tasks))


def loaded_prompts(model: JobModel, input_tokens: int | None) -> PromptSizes:
    """Assume prompts for a model that stays loaded. It may be asked for scores and schemas too."""
    assumed = assumed_prompts(model, input_tokens)
    workload = _for_any_request(model, assumed.workload)
    return _with_one_image(model, workload) if assumed.has_images else PromptSizes(workload)


def served_prompts(model: JobModel, limits: ServerLimits) -> PromptSizes:
    """Prompts of the usual length, with room for one of the longest that a server lets in.

    Unless a flag says, the server takes images only if chats of text alone can then stay on the native engine.
    """
    shape, engine = model.info.shape, model.constraints.engine
    longest = min(limits.input_tokens or SERVED_PROMPT_TOKENS, shape.context_tokens or 2**31)
    new_tokens = model.source.max_new_tokens if shape.generates else 0
    workload = _for_any_request(model, Workload(min(ASSUMED_PROMPT_TOKENS, longest), longest, new_tokens))
    if limits.images:
        try:
            return _with_one_image(model, workload)
        except BadPrompt as error:
            raise BadInput(f"{shape.name} cannot be given images: {error}.") from None
    may_take_images = limits.images is None and (engine == "auto" or BACKENDS[engine].supports_images)
    if may_take_images and not NATIVE.obstacle(shape.with_images()):
        with contextlib.suppress(BadInput, BadPrompt):  # its processor cannot be loaded here; `--images` says why
            return _with_one_image(model, workload)
    return PromptSizes(workload)


def _for_any_request(model: JobModel, workload: Workload) -> Workload:
    if not model.info.shape.generates:
        return workload
    return replace(workload, scored_tokens=SERVED_SCORED_TOKENS, has_grammar=True, is_interactive=True)


def _with_one_image(model: JobModel, workload: Workload) -> PromptSizes:
    tokens, image = model.info.sample_image(model.source.image_args)
    longest = max(workload.longest_prompt_tokens, workload.prompt_tokens + tokens)
    workload = replace(workload, image_values=image.pixel_values, image_bytes=image.input_bytes)
    return PromptSizes(replace(workload, longest_prompt_tokens=longest), has_images=True)
