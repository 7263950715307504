"""Watch one forward pass, to learn the shapes and dtypes with which a model calls what the fast paths replace.

Triton compiles a kernel anew for each of those, so a trial on others would not check the binary that runs.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.attention.base import AttentionParams, Expansion
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import CacheSize, LayerCache, LayerSpec
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.planner.model.experts import is_routed_experts
from gpuplan.planner.model.hf.recurrent_ops import Convolution, Scan

NUM_TOKENS = 4
ROPE_FUNCTION = "apply_rotary_pos_emb"  # of each family's file


class Like(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Like":
        return cls(tuple(tensor.shape), tensor.dtype)


class AttentionCall(NamedTuple):
    spec: LayerSpec
    has_softcap: bool
    slopes: torch.dtype | None
    sinks: torch.dtype | None

    @property
    def is_fusable(self) -> bool:
        return not (self.has_softcap or self.slopes or self.sinks)


class ScanCall(NamedTuple):
    query: Like
    key: Like
    value: Like
    log_decay: Like
    beta: Like | None
    normalizes: bool


class ConvolutionCall(NamedTuple):
    inputs: Like
    weight: Like
    bias: Like | None
    activation: str | None


class RopeCall(NamedTuple):
    query: Like
    key: Like
    angles: Like  # the cosines, and the sines


class ExpertsCall(NamedTuple):
    hidden: Like
    top_k_index: Like
    top_k_weights: Like


@dataclass
class ModelCalls:
    """The distinct calls of one stage."""

    attention: set[AttentionCall] = field(default_factory=set)
    expansion: Expansion | None = None  # of an MLA layer. All have one size
    convolutions: set[ConvolutionCall] = field(default_factory=set)
    scans: set[ScanCall] = field(default_factory=set)
    ropes: dict[ModuleType, set[RopeCall | None]] = field(default_factory=dict)  # None: with other arguments
    experts: dict[nn.Module, ExpertsCall] = field(default_factory=dict)


def observe_calls(runner: ModelRunner) -> ModelCalls:
    """Run a few tokens through the stage. Tensor ranks must all call this, since the model's collectives run too."""
    calls = ModelCalls()
    blocks = [runner.blocks[index] for index in runner.layers]
    with ExitStack() as undo:
        _replace(runner.attention, "forward", partial(_note_attention, calls), undo)
        _replace(runner, "convolve", partial(_note_convolution, calls), undo)
        _replace(runner, "scan", partial(_note_scan, calls), undo)
        for file in {sys.modules[type(block).__module__] for block in blocks}:
            if rope := getattr(file, ROPE_FUNCTION, None):
                _replace(file, ROPE_FUNCTION, partial(_note_rope, calls.ropes.setdefault(file, set()), rope), undo)
        for module in (module for block in blocks for module in block.modules() if is_routed_experts(module)):
            undo.enter_context(module.register_forward_pre_hook(partial(_note_experts, calls)))

        runner.allocate_kv_cache(CacheSize(NUM_TOKENS, max_num_seqs=1, max_seq_len=NUM_TOKENS))
        undo.callback(runner.kv_cache.free)
        batch = ForwardBatch.of([Segment(NUM_TOKENS, np.arange(NUM_TOKENS))], np.zeros(NUM_TOKENS, dtype=np.int64))
        hidden = torch.ones((1, NUM_TOKENS, runner.shape.hidden_size), dtype=runner.dtype, device=runner.device)
        runner.forward(batch, runner.upload(batch), None if runner.is_first_stage else hidden)
    return calls


def _replace(owner: object, name: str, spy: Callable[..., Any], undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, spy)


def _note_attention(
    calls: ModelCalls, cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, _: object
) -> Tensor:
    slopes, sinks = (None if tensor is None else tensor.dtype for tensor in (params.slopes, params.sinks))
    calls.attention.add(AttentionCall(cache.spec, params.softcap is not None, slopes, sinks))
    calls.expansion = params.expansion or calls.expansion
    return query.new_zeros(query.shape, dtype=cache.spec.dtype)


def _note_scan(calls: ModelCalls, op: Scan, *_: object) -> Tensor:
    query, key, value, log_decay = map(Like.of, (op.query, op.key, op.value, op.log_decay))
    beta = None if op.beta is None else Like.of(op.beta)
    calls.scans.add(ScanCall(query, key, value, log_decay, beta, op.normalizes))
    return op.value.new_zeros(op.value.shape)


def _note_convolution(calls: ModelCalls, op: Convolution, *_: object) -> Tensor:
    bias = None if op.bias is None else Like.of(op.bias)
    calls.convolutions.add(ConvolutionCall(Like.of(op.inputs), Like.of(op.weight), bias, op.activation))
    return op.inputs.new_zeros(op.inputs.shape)


def _note_rope(calls: set[RopeCall | None], rope: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_usual = not kwargs and [getattr(argument, "ndim", None) for argument in args] == [4, 4, 3, 3]
    calls.add(RopeCall(*map(Like.of, args[:3])) if is_usual else None)
    return rope(*args, **kwargs)


def _note_experts(calls: ModelCalls, module: nn.Module, args: tuple[Tensor, ...]) -> None:
    if len(args) == len(ExpertsCall._fields):
        calls.experts[module] = ExpertsCall(*map(Like.of, args))
