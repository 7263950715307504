"""Which of a checkpoint's tensors make up each matrix, and where in the model it belongs. It reads headers only."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from gpuplan.errors import BadInput
from gpuplan.planner.model.experts import MATRICES, is_routed_experts
from gpuplan.planner.model.files.safetensors_index import StoredTensor
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.weights import padded_row_bytes

Format = Literal["plain", "fp8", "int8", "compressed", "awq", "gptq", "mxfp4"]

_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(\w+)\.weight")
_EXPERT_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
_STACKING = {"MergeModulelist", "Concatenate", "Transpose"}  # the conversions whose effect on experts we reproduce
_PACKING_SUFFIXES = ("scales", "weight_scale", "scale_inv", "qzeros", "weight_packed", "global_scale", "_blocks")


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix, or a stack of experts' matrices, as a checkpoint holds it."""

    format: Format
    values: StoredTensor
    scales: StoredTensor | None = None
    zeros: StoredTensor | None = None
    group_index: StoredTensor | None = None  # for each input, its group, where those are not in order

    @property
    def parts(self) -> list[StoredTensor]:
        return [part for part in (self.values, self.scales, self.zeros, self.group_index) if part]

    def loaded_bytes(self, rows: int, is_linear: bool, has_act_order: bool) -> int:
        """Its size in gpuplan's own layout, in which a zero point takes a byte. `rows` are those of the whole stack."""
        assert self.scales is not None
        num_scales = math.prod(self.scales.shape)
        total = rows * padded_row_bytes(self.values.n_bytes // rows, 8) + self.scales.n_bytes
        if self.zeros:
            total += num_scales
        elif num_scales == 1 and is_linear:  # each row gets a copy
            total += (rows - 1) * self.scales.n_bytes
        return total + (self.group_index.n_bytes if self.group_index and has_act_order else 0)


def is_activation_scale(name: str, method: str) -> bool:
    """True for what AWQ divides an MLP's activation by, where the MLP has no gate to take it in."""
    return method == "awq" and name.endswith((".act.scales", ".gelu_impl.scales"))


def stored_matrices(tensors: Iterable[StoredTensor], method: str) -> dict[str, StoredMatrix]:
    """A checkpoint's packed matrices, by the name that each would have if it were not packed.

    Raises BadInput for a tensor of some other packing: to ignore it would give wrong answers.
    """
    by_name = {tensor.name: tensor for tensor in tensors}
    matrices = dict(filter(None, (_packed_matrix(tensor, by_name, method) for tensor in by_name.values())))
    claimed = {part.name for matrix in matrices.values() for part in matrix.parts}
    for name in by_name.keys() - claimed:
        if is_activation_scale(name, method):
            continue
        if name.endswith(_PACKING_SUFFIXES) or by_name[name].dtype.startswith("F8"):
            raise BadInput(f"the checkpoint's tensor `{name}` is packed in a way that gpuplan does not read.")
    return matrices


def _packed_matrix(
    values: StoredTensor, by_name: dict[str, StoredTensor], method: str
) -> tuple[str, StoredMatrix] | None:
    name = values.name
    module, _, leaf = name.rpartition(".")

    def beside(*leaves: str) -> list[StoredTensor | None]:
        return [by_name.get(f"{module}.{other}") for other in leaves]

    if leaf == "qweight":
        matrix = StoredMatrix("awq" if method == "awq" else "gptq", values, *beside("scales", "qzeros", "g_idx"))
    elif leaf == "weight_packed":
        parts = beside("weight_scale", "weight_zero_point", "weight_g_idx")
        matrix = StoredMatrix("mxfp4" if values.dtype == "U8" else "compressed", values, *parts)
    elif name.endswith("_blocks"):
        leaf = leaf.removesuffix("_blocks")
        matrix = StoredMatrix("mxfp4", values, *beside(f"{leaf}_scales"))
    elif values.dtype in ("F8_E4M3", "I8") and len(values.shape) >= 2:
        inverse, plain, zeros, groups = beside(
            f"{leaf}_scale_inv", f"{leaf}_scale", f"{leaf}_zero_point", f"{leaf}_g_idx"
        )
        if values.dtype == "I8":
            matrix = StoredMatrix("int8", values, inverse or plain, zeros, groups)
        else:
            matrix = StoredMatrix("fp8", values, inverse or plain)
    else:
        return None
    if leaf in ("qweight", "weight_packed"):
        leaf = "weight"
    return (f"{module}.{leaf}", matrix) if matrix.scales else None


class Target(NamedTuple):
    """The parameter that a stored matrix is all or part of."""

    module: str
    parameter: str
    expert: int | None = None  # None: a linear layer's matrix, or all experts'
    is_second_half: bool = False  # it is the `up` of a `gate_up_proj`

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}"


class Locator:
    """Follows transformers' renamings, from a stored tensor's name to the model's."""

    def __init__(self, model: Any) -> None:
        self.prefix = model.base_model_prefix
        self.modules = dict(model.named_modules())
        transforms = internals.get_model_conversion_mapping(model)
        self.renamings = [transform for transform in transforms if isinstance(transform, internals.WeightRenaming)]
        self.converters = [transform for transform in transforms if isinstance(transform, internals.WeightConverter)]

    @cached_property
    def can_read_experts(self) -> bool:
        """False if transformers rearranges stored experts in some way of the family's own."""
        for converter in self.converters:
            is_for_experts = any(re.search(r"\bexperts\b", target) for target in converter.target_patterns)
            is_from_experts = all("experts" in source for source in converter.source_patterns)
            operations = {type(operation).__name__ for operation in converter.operations}
            if is_for_experts and not (is_from_experts and operations <= _STACKING):
                return False
        return True

    def renamed(self, name: str) -> tuple[str, str]:
        """The model's module and parameter for a stored tensor. One expert's tensor keeps its number in the second."""
        renamed, _ = internals.rename_source_key(name, self.renamings, [])
        for candidate in (renamed, f"{self.prefix}.{renamed}", name, renamed.removeprefix(f"{self.prefix}.")):
            one_expert = _ONE_EXPERT.fullmatch(candidate)
            if one_expert and is_routed_experts(self.modules.get(one_expert[1])):
                return one_expert[1], candidate.removeprefix(f"{one_expert[1]}.")
            module, _, parameter = candidate.rpartition(".")
            if module in self.modules:
                return module, parameter
        return "", name

    def target(self, name: str, linear_types: tuple[type, ...] = (torch.nn.Linear,)) -> Target | None:
        """None unless it is a matrix that the model takes as it is, into a linear layer or into routed experts."""
        path, parameter = self.renamed(name)
        module = self.modules[path]
        if type(module) in linear_types and parameter == "weight":
            _, converted = internals.rename_source_key(name, self.renamings, self.converters)
            return Target(path, parameter) if converted is None else None
        if not is_routed_experts(module) or not self.can_read_experts:
            return None
        if parameter in MATRICES:
            return Target(path, parameter)
        expert, _, rest = parameter.partition(".")
        role = _EXPERT_ROLES.get(rest.removesuffix(".weight"))
        if role is None:
            return None
        if role != "down" and hasattr(module, "gate_up_proj"):
            return Target(path, "gate_up_proj", int(expert), is_second_half=role == "up")
        return Target(path, f"{role}_proj", int(expert))
