"""All that is fused round a stage's matrix products."""

from collections.abc import Iterator

import torch

from gpuplan.launcher.engine.fast_paths.model_calls import ModelCalls
from gpuplan.launcher.engine.fusion.mlp import mlp_replacements
from gpuplan.launcher.engine.fusion.norms import norm_replacements
from gpuplan.launcher.engine.fusion.projections import projection_replacements
from gpuplan.launcher.engine.fusion.replacement import Pointwise, Replacement
from gpuplan.launcher.engine.fusion.rope import rope_replacements
from gpuplan.launcher.engine.fusion.routers import router_replacements
from gpuplan.launcher.engine.model_runner import ModelRunner


def layer_replacements(runner: ModelRunner, calls: ModelCalls, kernels: Pointwise) -> Iterator[Replacement]:
    blocks = [runner.blocks[index] for index in runner.layers]
    yield from norm_replacements(blocks, runner.dtype, kernels)
    if not any(call.spec.latent_dim for call in calls.attention):
        yield from rope_replacements(calls.ropes, runner.device, kernels)
    yield from mlp_replacements(blocks, torch.empty(0, dtype=runner.dtype, device=runner.device), kernels)
    yield from projection_replacements(blocks)
    yield from router_replacements(blocks)
