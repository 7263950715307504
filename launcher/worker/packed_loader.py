"""Load the matrices that stay packed, which transformers would widen or could not pack.

`from_pretrained` is shown an empty tensor for each, and loads the rest of the model. They are put in afterwards.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.experts import use_looped_experts
from gpuplan.launcher.engine.fusion.projections import sibling_groups
from gpuplan.launcher.engine.packed.linear import PackedLinear, merge_linears, pack_linear
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, quantize, widen
from gpuplan.launcher.worker.offload_loader import OffloadLoader
from gpuplan.launcher.worker.packed_formats import read_packed
from gpuplan.launcher.worker.weight_reader import LazyTensor, Shard
from gpuplan.planner.model.experts import is_routed_experts, is_transposed
from gpuplan.planner.model.files.safetensors_index import StoredTensor
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.quantization.config import QuantizationConfig
from gpuplan.planner.model.quantization.stored_matrices import (
    Locator,
    StoredMatrix,
    Target,
    is_activation_scale,
    stored_matrices,
)
from gpuplan.planner.model.spec import Quantization
from gpuplan.planner.model.weight_inventory import packable_linears


@dataclass(frozen=True)
class _Widened:
    """A packed matrix that the model cannot take as it is. It stands where transformers expects a tensor's slice."""

    read: Callable[[], PackedMatrix]
    is_stack: bool

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        matrix = self.read()
        stack = torch.stack([widen(matrix, torch.float32, n) for n in range(matrix.shape[0])])
        return (stack if self.is_stack else stack[0])[index]


class PackedLoader:
    """Takes a checkpoint's packed matrices, or those that are to be packed, out of transformers' hands."""

    def __init__(self, meta_model: Any, locator: Locator, tensors: dict[str, Any], quantization: Quantization) -> None:
        self.meta_model = meta_model
        self.locator = locator
        self._files = tensors
        self.remaining = dict(tensors)  # for `from_pretrained`
        self._sources: dict[tuple[str, str], dict[Target, StoredMatrix]] = defaultdict(dict)  # by module and parameter
        self._activation_scales: dict[str, StoredTensor] = {}  # by their module
        self._config: QuantizationConfig | None = None
        self._quantization = quantization
        self.linears: set[str] = set()  # that are packed at load
        self._offloader: OffloadLoader | None = None

    def take_stored(self, config: QuantizationConfig) -> None:
        self._config = config
        for name in [name for name in self._files if is_activation_scale(name, config.method)]:
            path, _ = self.locator.renamed(name)
            if not path:
                raise ValueError(f"it scales an activation that its architecture lacks, in `{name}`")
            self._activation_scales[path] = self.remaining.pop(name).stored
        for name, matrix in stored_matrices((tensor.stored for tensor in self._files.values()), config.method).items():
            for part in matrix.parts:
                del self.remaining[part.name]
            if target := self.locator.target(name):
                self._sources[target.module, target.parameter][target] = matrix
            else:
                read = partial(read_packed, matrix, partial(self._read, torch.device("cpu")), config, None)
                self.remaining[name] = _Widened(read, is_stack=len(matrix.values.shape) > 2)

    def take_experts(self) -> None:
        for name, target in self._plain_targets():
            if is_routed_experts(self.meta_model.get_submodule(target.module)):
                self._take_plain(name, target)

    def take_linears(self) -> None:
        self.linears = packable_linears(self.meta_model)
        for name, target in self._plain_targets():
            if target.module in self.linears:
                self._take_plain(name, target)

    def _plain_targets(self) -> Iterator[tuple[str, Target]]:
        for name, tensor in self._files.items():
            if isinstance(tensor, LazyTensor) and (target := self.locator.target(name, (nn.Linear, internals.Conv1D))):
                yield name, target

    def _take_plain(self, name: str, target: Target) -> None:
        self._sources[target.module, target.parameter][target] = StoredMatrix("plain", self._files[name].stored)
        del self.remaining[name]

    def stored_names(self) -> list[str]:
        """The tensors that it has taken."""
        return [name for name in self._files if name not in self.remaining]

    def placeholders(self) -> dict[str, Tensor]:
        """An empty tensor for each parameter that it has taken."""
        names = (f"{path}.{parameter}" for path, parameter in self._sources)
        return {name: torch.empty([0] * self.meta_model.get_parameter(name).ndim) for name in names}

    def empty_parameters(self, model: nn.Module) -> None:
        """Make a model that is being built expect `placeholders`."""
        for module, _, parameter in self._own_parameters(model):
            own = module.get_parameter(parameter)
            setattr(module, parameter, nn.Parameter(own.new_empty([0] * own.ndim)))

    def fill(self, model: nn.Module, offloader: OffloadLoader | None = None) -> None:
        """Read each matrix onto the device where its placeholder lies. The `offloader` may then take it away."""
        self._offloader = offloader
        for path, module in model.named_modules():
            if path in self._activation_scales:
                device = next(model.get_submodule(path.rpartition(".")[0]).parameters()).device
                scales = self._read(device, self._activation_scales[path])
                module.register_forward_hook(partial(_divide_output, scales))
        for module, path, parameter in self._own_parameters(model):
            device = module.get_parameter(parameter).device
            sources = self._sources[path, parameter]
            whole = self.meta_model.get_submodule(path)
            if not is_routed_experts(whole):
                self._fill_linear(model, path, *sources.values())
                continue
            expected = whole.get_parameter(parameter)
            shape = expected.mT.shape if is_transposed(whole) else expected.shape
            stacks = tuple(
                map(partial(self._placed, module), self._stacks(sources, device, shape, is_transposed(whole)))
            )
            _check_shape(f"{path}.{parameter}", stacks, shape)
            vars(module).setdefault("packed", {})[parameter] = stacks
            use_looped_experts(model, path)
        for path, module in model.named_modules():  # those that transformers has had to split or join
            if path in self.linears and type(module) in (nn.Linear, internals.Conv1D):
                matrix = quantize(_as_linear(module, module.get_parameter("weight")), self._quantization)
                pack_linear(module, self._placed(module, matrix))

    def _placed(self, module: nn.Module, matrix: PackedMatrix) -> PackedMatrix:
        if self._offloader and self._offloader.takes(module):
            return self._offloader.take_packed(module, matrix)
        return matrix

    def _fill_linear(self, model: nn.Module, path: str, stored: StoredMatrix) -> None:
        """Pack a layer. If it is the last of some that read one input, merge them now, while the hole is reused."""
        module = model.get_submodule(path)
        placeholder = module.get_parameter("weight")
        rows, columns = _as_linear(module, self.meta_model.get_parameter(f"{path}.weight")).shape
        if stored.format == "plain":
            tensor = replace(self._files[stored.values.name], device=placeholder.device, as_dtype=placeholder.dtype)
            matrix = quantize(_as_linear(module, tensor[...].to(placeholder.device)), self._quantization)
        else:
            matrix = self._matrix(stored, placeholder.device, columns)
        if matrix.scales.numel() == 1 and matrix.zeros is None:  # with one for each row, it can be merged
            matrix = replace(matrix, scales=matrix.scales.repeat(1, rows, 1), block_rows=1)
        _check_shape(f"{path}.weight", [matrix], (1, rows, columns))
        has_fp8_inputs = self._quantization.fp8_activations and matrix.encoding == "e4m3"
        pack_linear(module, self._placed(module, matrix), has_fp8_inputs)
        del matrix
        if self._offloader and self._offloader.takes(module):
            return
        for group in sibling_groups(model.get_submodule(path.rpartition(".")[0]), PackedLinear):
            if module in group:
                merge_linears(group)

    def _own_parameters(self, model: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
        """Those that it has taken and that this stage has, each with its module and that module's path."""
        modules = dict(model.named_modules())
        for path, parameter in self._sources:
            if hasattr(modules.get(path), parameter):
                yield modules[path], path, parameter

    def _stacks(
        self, sources: dict[Target, StoredMatrix], device: torch.device, shape: torch.Size, transposed: bool
    ) -> Iterator[PackedMatrix]:
        """A parameter of routed experts, as one stack, or as two where the gate and the up projection are apart."""
        num_experts, _, columns = shape
        target, stored = next(iter(sources.items()))
        if target.expert is not None:
            for is_second_half in sorted({target.is_second_half for target in sources}):
                half = {t.expert: matrix for t, matrix in sources.items() if t.is_second_half == is_second_half}
                if half.keys() != set(range(num_experts)):
                    raise ValueError(f"it has {len(half)} of the {num_experts} experts of {target.name} in one format")
                yield _stacked((self._matrix(half[n], device, columns) for n in range(num_experts)), num_experts)
            return
        if stored.values.shape[1] != stored.values.shape[2]:  # Qwen3-VL stores them the other way round from its own
            transposed = stored.values.shape[1] == columns
        if stored.format != "plain":
            yield self._matrix(stored, device, columns, transposed)
            return
        experts = (self._read(device, stored.values, Shard(0, n, num_experts)) for n in range(num_experts))
        yield _stacked(
            (quantize(expert[0].T if transposed else expert[0], self._quantization) for expert in experts), num_experts
        )

    def _matrix(
        self, stored: StoredMatrix, device: torch.device, columns: int, transposed: bool = False
    ) -> PackedMatrix:
        if stored.format == "plain":
            return quantize(self._read(device, stored.values), self._quantization)
        assert self._config is not None
        return read_packed(stored, partial(self._read, device), self._config, columns, transposed)

    def _read(self, device: torch.device, stored: StoredTensor, shard: Shard | None = None) -> Tensor:
        return replace(self._files[stored.name], device=device, shard=shard)[...].to(device)


def _as_linear(module: nn.Module, weight: Tensor) -> Tensor:
    """The module's matrix as [out, in]. `Conv1D` keeps it the other way round."""
    return weight if isinstance(module, nn.Linear) else weight.T


def _divide_output(scales: Tensor, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output / scales.to(output)


def _stacked(matrices: Iterable[PackedMatrix], count: int) -> PackedMatrix:
    """Copy matrices into one stack as they are read, so that all of them are never held twice."""
    stack = None
    for index, matrix in enumerate(matrices):
        stack = stack or matrix.empty_stack(count)
        if {name: t.shape[1:] for name, t in matrix.tensors.items()} != {
            n: t.shape[1:] for n, t in stack.tensors.items()
        }:
            raise ValueError("a layer's experts are packed in different ways; try --engine vllm")
        for name, tensor in matrix.tensors.items():
            stack.tensors[name][index] = tensor[0]
    assert stack is not None
    return stack


def _check_shape(name: str, parts: Iterable[PackedMatrix], expected: tuple[int, ...]) -> None:
    """Kernels trust these sizes."""
    parts = list(parts)
    stack, _, columns = parts[0].shape
    if (stack, sum(part.shape[1] for part in parts), columns) != tuple(expected):
        raise ValueError(f"{name} is not of the size that its config states")
