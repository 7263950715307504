"""The warm-up trial of an attention backend, against SDPA in float32."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams, Expansion, NewBackend
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.fast_paths.compare import KERNEL_TOLERANCE, Pairs, compare
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fast_paths.model_calls import AttentionCall, ModelCalls
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment, StepInputs
from gpuplan.launcher.engine.fusion.replacement import random
from gpuplan.launcher.engine.kv_cache import LayerCache, LayerSpec
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.planner.fast_paths import EXPANDED_MLA

MANY_SEQUENCES = 512  # enough that paged attention does not split their keys, even with one KV head
# Two chunks of a prompt. They are primes, so that the last tile of each is padded, whatever its size.
FIRST_CHUNK_TOKENS = 131
SECOND_CHUNK_TOKENS = 71
PROMPT_TOKENS = FIRST_CHUNK_TOKENS + SECOND_CHUNK_TOKENS
SHORT_PROMPT_TOKENS = 5
# A long sequence has each of the prompt's slots so many times, and takes no more memory.
LONG_REPEATS = 25
LONG_TOKENS = PROMPT_TOKENS * LONG_REPEATS + 1  # about 5,000: several blocks for each of 32 splits
# The first is outgrown within the prompt. The second leaves the long sequence's splits several blocks each.
WINDOWS = (50, 4500)


def try_attention(
    name: str,
    load_backend: Callable[[], NewBackend],
    runner: ModelRunner,
    calls: Iterable[AttentionCall],
) -> FastPathStatus | None:
    """Make a backend the runner's, if it is right for each of these kinds of layer. None if there are none."""
    calls = list(calls)
    if not calls:
        return None

    def run_both() -> Pairs:
        for call in calls:
            for window in WINDOWS if call.spec.window else (None,):
                spec = replace(call.spec, window=window)
                yield from _compare_steps(load_backend(), spec, _params(call, window, runner.device), runner)

    status = compare(name, KERNEL_TOLERANCE[runner.dtype], run_both)
    if status.used:
        runner.use_attention(load_backend())
    return status


def _params(call: AttentionCall, window: int | None, device: torch.device) -> AttentionParams:
    """The layer's kinds of parameter, with values at which each of them changes the result."""
    heads = call.spec.heads
    return AttentionParams(
        scale=2 * call.spec.head_dim**-0.5,
        window=window,
        chunked=call.spec.chunked,
        softcap=4.0 if call.has_softcap else None,
        slopes=torch.logspace(-4, 0, heads).to(device, call.slopes) if call.slopes else None,
        sinks=torch.linspace(0, 4, heads).to(device, call.sinks) if call.sinks else None,
    )


def _steps(kv_heads: int) -> tuple[int, list[list[Segment]]]:
    """The number of slots, and steps that reach each loop and each padded case of the kernels."""
    num_sequences = math.ceil(MANY_SEQUENCES / kv_heads)
    num_slots = PROMPT_TOKENS + SHORT_PROMPT_TOKENS + num_sequences
    slots = np.random.default_rng(0).permutation(num_slots)
    prompt, short, new_slots = np.split(slots, [PROMPT_TOKENS, PROMPT_TOKENS + SHORT_PROMPT_TOKENS])

    def decode(*contexts: np.ndarray) -> list[Segment]:
        return [Segment(1, np.append(context, slot)) for context, slot in zip(contexts, new_slots, strict=False)]

    def batch_of(size: int) -> list[Segment]:
        return decode(prompt, prompt[:127], *[short] * (size - 2))

    return num_slots, [
        [Segment(FIRST_CHUNK_TOKENS, prompt[:FIRST_CHUNK_TOKENS])],
        [*decode(prompt[:9]), Segment(SECOND_CHUNK_TOKENS, prompt), Segment(SHORT_PROMPT_TOKENS, short)],
        decode(prompt.repeat(LONG_REPEATS), short),  # the most splits, some of them with no keys
        batch_of(num_sequences // 3 + 1),  # a few splits, so that their merge is padded
        batch_of(num_sequences),  # no split
    ]


def _compare_steps(backend: NewBackend, spec: LayerSpec, params: AttentionParams, runner: ModelRunner) -> Pairs:
    """Give each head's result for each token. The reference takes a KV head at a time, so that it needs little room."""
    device = runner.device
    num_slots, steps = _steps(spec.kv_heads)
    group = spec.heads // spec.kv_heads
    head_spec = replace(spec, heads=group, kv_heads=1, dtype=torch.float32)
    fast = backend(device, runner.scratch_bytes)
    portable = SdpaBackend(device, runner.scratch_bytes)
    # Attention in place is a sparse product, which cannot have more keys in a row than the cache has in all.
    fast_cache = LayerCache(spec, fast.allocate(spec, max(num_slots, math.ceil(LONG_TOKENS / spec.kv_heads))))
    head_caches = [LayerCache(head_spec, portable.allocate(head_spec, num_slots)) for _ in range(spec.kv_heads)]
    table = SlotTable(max(map(len, steps)), LONG_TOKENS, device)
    generator = torch.Generator().manual_seed(0)
    result_dims = slice(spec.latent_dim or None)

    for segments in steps:
        num_tokens = sum(segment.num_tokens for segment in segments)
        batch = ForwardBatch.of(segments, np.zeros(num_tokens, dtype=np.int64))
        inputs = StepInputs(*table.update(batch).unbind())
        # Slices of one tensor, as a merged projection gives them.
        merged = torch.randn((num_tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim), generator=generator)
        query, key, value = merged.to(device, spec.dtype).split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if spec.latent_dim:
            value = key
        output = fenced(fast.forward, fast_cache, query, key, value, params, fast.prepare(batch, inputs, table))

        metadata = portable.prepare(batch, inputs, table)
        for kv_head, cache in enumerate(head_caches):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            own = replace(params, slopes=_part(params.slopes, heads), sinks=_part(params.sinks, heads))
            tensors = (query[:, heads], key[:, kv_head, None], value[:, kv_head, None])
            own_query, own_key, own_value = (tensor.float().contiguous() for tensor in tensors)
            expected = portable.forward(cache, own_query, own_key, own_value, own, metadata)
            yield output[:, heads, result_dims], expected[..., result_dims]


def _part(per_head: Tensor | None, heads: slice) -> Tensor | None:
    return None if per_head is None else per_head[heads].float()


def try_expanded_prefill(runner: ModelRunner, calls: ModelCalls, longest: int) -> FastPathStatus | None:
    """Have MLA's prompts attend to expanded keys. None for another model. `longest` is a planned sequence."""
    latent_calls = [call for call in calls.attention if call.spec.latent_dim]
    if (
        calls.expansion is None
        or len(latent_calls) != 1
        or not latent_calls[0].is_fusable
        or latent_calls[0].spec.window
    ):
        return None
    spec = latent_calls[0].spec
    like, plain_dim = calls.expansion
    rotary_dim = spec.head_dim - spec.latent_dim
    if like.shape[2] - plain_dim > plain_dim + rotary_dim:  # the kernel takes no value that is wider than its key
        return None
    from gpuplan.launcher.engine.attention.expanding import ExpandingBackend, Sizes

    backend = partial(ExpandingBackend, Sizes.within(runner.scratch_bytes, calls.expansion, rotary_dim, longest))

    def run_both() -> Pairs:
        matrix = (random(*like.shape) / len(like) ** 0.5).to(like)
        yield from _compare_latent_steps(backend, spec, Expansion(matrix, plain_dim), runner)

    status = compare(EXPANDED_MLA, KERNEL_TOLERANCE[runner.dtype], run_both)
    if status.used:
        runner.use_attention(backend)
    return status


def _compare_latent_steps(backend: NewBackend, spec: LayerSpec, expansion: Expansion, runner: ModelRunner) -> Pairs:
    """Try a new prompt. Then its second chunk, beside another prompt, one too short to expand, and a decoding row."""
    slots = np.random.default_rng(0).permutation(PROMPT_TOKENS + SECOND_CHUNK_TOKENS + SHORT_PROMPT_TOKENS + 1)
    prompt, other, short, new = np.split(slots, np.cumsum([PROMPT_TOKENS, SECOND_CHUNK_TOKENS, SHORT_PROMPT_TOKENS]))
    steps = [
        [Segment(FIRST_CHUNK_TOKENS, prompt[:FIRST_CHUNK_TOKENS])],
        [
            Segment(1, np.append(prompt[:9], new)),
            Segment(SECOND_CHUNK_TOKENS, prompt),
            Segment(len(short), short),
            Segment(len(other), other),
        ],
    ]
    key_dim = expansion.plain_dim + spec.head_dim - spec.latent_dim
    params = AttentionParams(scale=key_dim**-0.5, expansion=expansion)
    exact_params = replace(params, expansion=expansion._replace(matrix=expansion.matrix.float()))
    exact_spec = replace(spec, dtype=torch.float32)
    fast, portable = backend(runner.device, runner.scratch_bytes), SdpaBackend(runner.device, runner.scratch_bytes)
    fast_cache = LayerCache(spec, fast.allocate(spec, len(slots)))
    exact_cache = LayerCache(exact_spec, portable.allocate(exact_spec, len(slots)))
    table = SlotTable(len(steps[-1]), PROMPT_TOKENS, runner.device)
    for seed, segments in enumerate(steps):
        num_tokens = sum(segment.num_tokens for segment in segments)
        batch = ForwardBatch.of(segments, np.zeros(num_tokens, dtype=np.int64))
        inputs = StepInputs(*table.update(batch).unbind())
        query = random(num_tokens, spec.heads, key_dim, seed=seed).to(runner.device, spec.dtype)
        key = random(num_tokens, 1, spec.head_dim, like=query, seed=seed + len(steps))
        output = fenced(fast.forward_latent, fast_cache, query, key, params, fast.prepare(batch, inputs, table))
        metadata = portable.prepare(batch, inputs, table)
        yield output, portable.forward_latent(exact_cache, query.float(), key.float(), exact_params, metadata)
