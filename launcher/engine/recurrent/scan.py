"""The portable scan: one batched update for the sequences that decode, and the chunked form for each that prefills."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf.recurrent_ops import Scan

CHUNK_TOKENS = 64

# Takes the states of [rows, heads, key_dim, value_dim], updates them, and gives the result.
RunScan = Callable[[Scan, Tensor, StateSegments], Tensor]


def portable_scan(op: Scan, states: Tensor, segments: StateSegments, scratch_bytes: int) -> Tensor:
    op = op.plain()
    output = torch.empty(op.value.shape, dtype=torch.float32, device=states.device)
    if len(segments.decodes):
        for piece in segments.decodes.split(max(1, scratch_bytes // states[0].nbytes)):
            tokens, _, sources, targets = piece.unbind(1)
            state = states.index_select(0, sources)
            output[tokens] = _update(state, *_inputs(op, tokens))
            states.index_copy_(0, targets, state)

    # The chunked form needs one decay for a whole head.
    chunk_tokens = CHUNK_TOKENS if op.log_decay.shape[-1] == 1 else 1
    for first, count, source, target in segments.prefills:
        state = states[source].clone()
        for start in range(first, first + count, chunk_tokens):
            chunk = slice(start, min(start + chunk_tokens, first + count))
            advance = _update_chunk if chunk_tokens > 1 else _update
            output[chunk] = advance(state[None], *_inputs(op, chunk))
        states[target] = state
    return output.to(op.value.dtype)


def _inputs(op: Scan, tokens: Tensor | slice) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """These tokens' query, key, value, log decay and beta, each in float32 as [tokens, heads, size]."""
    heads_per_key = op.value.shape[1] // op.key.shape[1]
    query = op.query[tokens].float().repeat_interleave(heads_per_key, dim=1)
    key = op.key[tokens].float().repeat_interleave(heads_per_key, dim=1)
    beta = None if op.beta is None else op.beta[tokens].float()[..., None]
    return query, key, op.value[tokens].float(), op.log_decay[tokens].float(), beta


def _update(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
    """Advance each of several states by one token, in place."""
    state *= log_decay.exp()[..., None]
    if beta is not None:
        value = beta * (value - (key[:, :, None] @ state)[:, :, 0])
    state.addcmul_(key[..., None], value[:, :, None])
    return (query[:, :, None] @ state)[:, :, 0]


def _update_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
) -> Tensor:
    """Advance one state by several tokens, in place, with matrix products (Yang et al., Gated Delta Networks)."""
    state = state[0]
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    log_decays = log_decay.transpose(0, 1).cumsum(1)  # from the chunk's start to each token
    decays = log_decays.exp()
    between = (log_decays - log_decays.mT).tril().exp().tril()  # from each earlier token to each later one
    if beta is not None:
        # Each token's correction depends on those before it, which is a triangular system.
        beta = beta.transpose(0, 1)
        overlaps = beta * (key @ key.mT) * between
        errors = beta * (value - decays * (key @ state))
        value = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    output = decays * (query @ state) + ((query @ key.mT) * between) @ value
    state *= decays[:, -1:]
    state += (key * between[:, -1, :, None]).mT @ value
    return output.transpose(0, 1)
