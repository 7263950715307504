"""Send the offloaded weights on to host memory as they load, so that the device never holds them all."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gpuplan.launcher.engine.offload.host_store import HostStore
from gpuplan.launcher.engine.offload.streamer import WeightStreamer
from gpuplan.launcher.engine.packed.matrix import PackedMatrix
from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.planner.model.experts import MATRICES, is_routed_experts
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.offload import Offload, PartKind


class OffloadLoader:
    def __init__(self, assignment: Assignment, offload: Offload, device: torch.device) -> None:
        self._offload = offload
        self._device = device
        self._layer_names = [layer.name for layer in assignment.shape.layers]
        max_layer_bytes = max(weight_bytes(assignment.shape, assignment.precision).layers)
        self.streamer = WeightStreamer(HostStore(assignment.host_copy, offload.parts, max_layer_bytes), device)
        self._parts: dict[nn.Module, tuple[int, PartKind]] = {}  # of each module whose matrices are to leave
        self._packed_later: set[nn.Module] = set()

    def find_modules(self, model: nn.Module, packed_later: Collection[str]) -> None:
        """Look through a model that has been built, and is yet to load. Those paths' matrices arrive wide at first."""
        for layer in self._offload.layers:
            name = self._layer_names[layer]
            for path, module in model.get_submodule(name).named_modules(prefix=name):
                is_linear = type(module) in (nn.Linear, internals.Conv1D)
                kind: PartKind = "linear" if is_linear else "experts"
                if (is_linear or is_routed_experts(module)) and self.streamer.streams(layer, kind):
                    self._parts[module] = layer, kind
                if path in packed_later:
                    self._packed_later.add(module)

    def takes(self, module: nn.Module) -> bool:
        return module in self._parts

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Take each plain matrix as `from_pretrained` sets it, whatever that has converted or joined to make it."""
        hook = nn.modules.module.register_module_parameter_registration_hook(self._on_parameter)
        with hook, internals.without_allocator_warm_up():
            yield

    def take_packed(self, module: nn.Module, matrix: PackedMatrix) -> PackedMatrix:
        places = {name: self.streamer.take(*self._parts[module], module, t) for name, t in matrix.tensors.items()}
        return replace(matrix, **places)  # type: ignore[arg-type]

    def finish(self, model: Any) -> int:
        """Start streaming, and return the bytes that were to be pinned and could not be."""
        self.streamer.attach([model.get_submodule(name) for name in self._layer_names])
        return self.streamer.store.pin(self._offload.pinned) if self._device.type == "cuda" else 0

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or parameter.is_meta or not parameter.numel() or name not in ("weight", *MATRICES):
            return
        if module in self._parts and module not in self._packed_later:
            parameter.data = self.streamer.take(*self._parts[module], module, parameter)
