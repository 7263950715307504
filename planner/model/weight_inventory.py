"""Describe each of a model's parameters: its size, how it is split, and how it is or could be packed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gpuplan.planner.model.experts import MATRICES, is_routed_experts, is_transposed
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import StoredTensor, stored_tensors
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.hf.meta_model import float32_modules
from gpuplan.planner.model.hf.tp_plan import split_dimension
from gpuplan.planner.model.quantization.config import QuantizationConfig
from gpuplan.planner.model.quantization.stored_matrices import Locator, Target, stored_matrices
from gpuplan.planner.model.spec import Weight
from gpuplan.planner.model.weights import packed_bytes


class WeightInventory:
    """Describes a model's parameters, each once only, so that tied weights count once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        head: str,
        splits: dict[str, str],
        packing: QuantizationConfig | None,
        stored: Sequence[StoredTensor],
    ) -> None:
        self.model = model
        self.head = head
        self.splits = splits
        self.packing = packing
        self.seen: set[int] = set()
        self.float32 = {dtype: float32_modules(model, dtype) for dtype in ("float16", "bfloat16")}
        self.packable_linears = packable_linears(model)
        has_experts = any(map(is_routed_experts, model.modules()))
        self.packs_experts = has_experts and Locator(model).can_read_experts and not _adapts_experts(checkpoint)
        self.loaded_bytes: Counter[str] | None = None  # by parameter, where headers say exactly what we will hold
        if packing and packing.quantization.loader == "gpuplan" and stored:
            self.loaded_bytes = _loaded_bytes(model, packing, stored)

    def take(self, root: str) -> tuple[Weight, ...]:
        """The parameters under the module `root` that no earlier call has returned."""
        weights = []
        for path, module in self.model.get_submodule(root).named_modules(prefix=root):
            for name, parameter in module.named_parameters(recurse=False):
                if id(parameter) not in self.seen:
                    self.seen.add(id(parameter))
                    weights.append(self._weight(path, module, name, parameter))
        return tuple(weights)

    def _weight(self, path: str, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> Weight:
        full = f".{path}.{name}."
        weight = Weight(
            parameter.numel(),
            split=split_dimension(self.splits.get(path), name) is not None,
            float32_under=tuple(d for d, parts in self.float32.items() if any(f".{p}." in full for p in parts)),
        )
        if name == "weight" and type(module) in (torch.nn.Linear, internals.Conv1D):
            output_dim = 1 if type(module) is internals.Conv1D else 0  # Conv1D stores its matrix transposed
            weight = replace(weight, kind="linear", rows=parameter.shape[output_dim])
        elif name in MATRICES and is_routed_experts(module):
            rows = len(parameter) * parameter.shape[2 if is_transposed(module) else 1]
            weight = replace(weight, kind="experts", rows=rows)
        else:
            return weight

        if self.packing is None:
            is_packable = self.packs_experts if weight.kind == "experts" else path in self.packable_linears
            return replace(weight, stays_wide=not is_packable or bool(weight.float32_under))
        stored_bytes = self._stored_bytes(self.packing, path, name, weight)
        return replace(weight, stored_bytes=stored_bytes, stays_wide=stored_bytes is None)

    def _stored_bytes(self, packing: QuantizationConfig, path: str, name: str, weight: Weight) -> int | None:
        if self.loaded_bytes is not None:
            return self.loaded_bytes.get(f"{path}.{name}")
        packed = packing.format_of(path, is_experts=weight.kind == "experts", is_head=path == self.head)
        return packed_bytes(weight, packed) if packed and not weight.float32_under else None


def packable_linears(model: Any) -> set[str]:
    """The linear layers that quantizing at load packs: all but the head, and those that are kept in float32."""
    head = model.get_output_embeddings() or list(model.modules())[-1]
    float32_names = float32_modules(model, "float16")  # the longer of the two lists
    return {
        path
        for path, module in model.named_modules()
        if type(module) in (torch.nn.Linear, internals.Conv1D)
        and module is not head
        and not any(f".{name}." in f".{path}.weight." for name in float32_names)
    }


def _loaded_bytes(model: Any, packing: QuantizationConfig, stored: Sequence[StoredTensor]) -> Counter[str]:
    locator = Locator(model)
    sizes: Counter[str] = Counter()
    for name, matrix in stored_matrices(stored, packing.method).items():
        if target := locator.target(name):
            is_linear = not is_routed_experts(model.get_submodule(target.module))
            sizes[target.name] += matrix.loaded_bytes(_stored_rows(model, target), is_linear, packing.has_act_order)
    return sizes


def _stored_rows(model: Any, target: Target) -> int:
    """The outputs of a stored matrix: a linear layer's, all experts', or those of one expert's projection."""
    module = model.get_submodule(target.module)
    parameter = module.get_parameter(target.parameter)
    if not is_routed_experts(module):
        return len(parameter)
    rows: int = parameter.shape[2 if is_transposed(module) else 1]
    if target.expert is None:
        return len(parameter) * rows
    return rows // 2 if target.parameter == "gate_up_proj" else rows


def _adapts_experts(checkpoint: Checkpoint) -> bool:
    """True if there is an adapter that changes experts. peft adds to their matrices, which must then be plain."""
    adapter = checkpoint.adapter
    if adapter is None:
        return False
    names = (tensor.name for tensor in stored_tensors(adapter, remote=True))
    is_stated = bool(adapter.adapter_settings.get("target_parameters"))
    return is_stated or any(re.search(r"\.experts\.", name) for name in names)
