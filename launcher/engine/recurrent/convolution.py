"""A causal convolution in which each sequence goes on from its own last inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.hf.recurrent_ops import Convolution

RunConvolution = Callable[[Convolution, Tensor, StateSegments], Tensor]


def convolve(op: Convolution, states: Tensor, segments: StateSegments) -> Tensor:
    """The portable convolution. `states` is [rows, taps - 1, channels], and is updated."""
    taps = op.weight.T.float().contiguous()
    history = states.index_select(0, segments.sources)
    if segments.is_decode:
        inputs = torch.cat((history, op.inputs[:, None]), dim=1)
        states.index_copy_(0, segments.targets, inputs[:, 1:])
        output = (inputs * taps).sum(1)
    else:
        output = _convolve_packed(op.inputs, taps, history, states, segments)
    if op.bias is not None:
        output += op.bias
    if op.activation is not None:
        output = internals.ACT2FN[op.activation](output)
    return output.to(op.inputs.dtype)


def _convolve_packed(inputs: Tensor, taps: Tensor, history: Tensor, states: Tensor, segments: StateSegments) -> Tensor:
    """Lay the sequences end to end, each after its history, and convolve them as one."""
    num_sequences, num_past, channels = history.shape
    device = inputs.device
    starts = segments.first_tokens + num_past * torch.arange(num_sequences, device=device)
    history_places = starts[:, None] + torch.arange(num_past, device=device)
    oldest_places = torch.arange(len(inputs), device=device) + num_past * segments.sequence_of_token

    joined = history.new_empty((len(inputs) + num_sequences * num_past, channels))
    joined[history_places] = history
    joined.index_copy_(0, oldest_places + num_past, inputs.float())
    states.index_copy_(0, segments.targets, joined[history_places + segments.counts[:, None]])

    length = len(joined) - num_past
    output = joined[:length] * taps[0]
    for offset in range(1, len(taps)):
        output.addcmul_(joined[offset : offset + length], taps[offset])
    del joined
    return output.index_select(0, oldest_places)
