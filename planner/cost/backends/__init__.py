"""A cost model for each way of running a model."""

from gpuplan.planner.backends import HF_GENERATE, NATIVE, VLLM, Backend
from gpuplan.planner.cost.backends.base import CostModel
from gpuplan.planner.cost.backends.generate import GenerateCosts
from gpuplan.planner.cost.backends.media import MediaCosts
from gpuplan.planner.cost.backends.native import NativeCosts
from gpuplan.planner.cost.backends.pooling import PoolingCosts
from gpuplan.planner.cost.backends.vllm import VllmCosts
from gpuplan.planner.model.spec import ModelShape

COST_MODELS: dict[Backend, type[CostModel]] = {NATIVE: NativeCosts, HF_GENERATE: GenerateCosts, VLLM: VllmCosts}


def cost_model_of(backend: Backend, shape: ModelShape) -> type[CostModel]:
    if shape.media:
        return MediaCosts
    return COST_MODELS[backend] if shape.generates else PoolingCosts
