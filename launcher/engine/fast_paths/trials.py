"""The warm-up trial of each fast path: random inputs of the model's sizes, through it and through the portable path."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.cuda_graphs import Capture, DecodeGraphs
from gpuplan.launcher.engine.fast_paths.compare import compare
from gpuplan.launcher.engine.fast_paths.cpu_linear import prepack_linears
from gpuplan.launcher.engine.forward_batch import (
    FIRST_STATE,
    ForwardBatch,
    Segment,
    StepInputs,
    fill_placeholders,
    placeholder,
)
from gpuplan.launcher.engine.fusion.replacement import Replacement
from gpuplan.launcher.engine.fusion.replacement import random as normal
from gpuplan.launcher.engine.kv_cache import CacheSize, LayerCache, LayerSpec
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.recurrent.scan import RunScan
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.launcher.engine.sampling.draw import PORTABLE_DRAW, Draw
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.engine.sampling.sampler import start_sampling
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.engine.transfers import upload
from gpuplan.launcher.ipc.messages import FUSED_SAMPLING, GRAPHS, OVERLAP, PACKED, FastPathStatus
from gpuplan.launcher.request import Sampling
from gpuplan.planner.model.recurrent_ops import Scan

TRIAL_SLOTS = 256
TRIAL_WINDOW = 50
MANY_SEQUENCES = 512  # enough that paged attention does not split their keys, even with one KV head

Pairs = Iterator[tuple[Tensor, Tensor]]


def try_attention(
    name: str, load_backend: Callable[[], type[AttentionBackend[Any]]], runner: ModelRunner
) -> FastPathStatus:
    """Compare a backend with SDPA, and make it the runner's if they agree."""

    def run_both() -> Pairs:
        for spec, params in _attention_kinds(runner):
            fast = _attention_outputs(load_backend(), spec, params, runner)
            yield from zip(fast, _attention_outputs(SdpaBackend, spec, params, runner), strict=True)

    status = compare(name, runner.dtype, run_both)
    if status.used:
        runner.use_attention(load_backend())
    return status


def _attention_kinds(runner: ModelRunner) -> Iterator[tuple[LayerSpec, AttentionParams]]:
    """Each size of layer that the stage has, with the model's own soft cap, ALiBi and sinks, if it has any."""
    config = runner.model.config.get_text_config()
    has_sinks = any(hasattr(module, "sinks") for module in runner.model.modules())
    for spec in dict.fromkeys(runner.kv_cache.specs.values()):
        window = TRIAL_WINDOW if spec.window else None
        per_head = torch.linspace(0.01, 1, spec.heads, device=runner.device)
        params = AttentionParams(
            scale=2 * spec.head_dim**-0.5,
            window=window,
            chunked=spec.chunked,
            softcap=2.0 if getattr(config, "attn_logit_softcapping", None) else None,
            slopes=per_head if config.model_type == "bloom" else None,
            sinks=(4 * per_head).to(runner.dtype) if has_sinks else None,
        )
        yield replace(spec, window=window), params


def _attention_outputs(
    backend: type[AttentionBackend[Any]], spec: LayerSpec, params: AttentionParams, runner: ModelRunner
) -> Iterator[Tensor]:
    num_sequences = math.ceil(MANY_SEQUENCES / spec.kv_heads)
    slots = np.random.default_rng(0).permutation(TRIAL_SLOTS + num_sequences)
    one, other, last_slots = np.split(slots, [160, TRIAL_SLOTS])
    steps = [
        [Segment(80, one[:80])],  # prefill
        [Segment(70, one[:150]), Segment(5, other[:5])],  # its second chunk, beside another prompt
        [Segment(1, one[:151]), Segment(1, other[:6])],  # decode
        [Segment(1, np.append(other[:6], slot)) for slot in last_slots],  # a full batch with a shared prefix
    ]
    generator = torch.Generator().manual_seed(0)
    attention = backend(runner.device, runner.scratch_bytes)
    cache = LayerCache(spec, attention.allocate(spec, len(slots)))
    table = SlotTable(max(map(len, steps)), len(one), runner.device)
    for segments in steps:
        num_tokens = sum(segment.num_tokens for segment in segments)
        batch = ForwardBatch.of(segments, np.zeros(num_tokens, dtype=np.int64))
        metadata = attention.prepare(batch, StepInputs(*table.update(batch).unbind()), table)
        query, key, value = (
            torch.randn((num_tokens, num_heads, spec.head_dim), generator=generator).to(cache.tensor)
            for num_heads in (spec.heads, spec.kv_heads, spec.kv_heads)
        )
        output = attention.forward(cache, query, key, key if spec.latent_dim else value, params, metadata)
        yield output[..., : spec.latent_dim or None].flatten(1)


def try_scan(name: str, load_scan: Callable[[], RunScan], runner: ModelRunner) -> FastPathStatus | None:
    """Compare a scan kernel with the portable scan, and make it the runner's if they agree. None if it has no scans."""
    shapes = {shape for shape in runner.kv_cache.state_shapes if len(shape) == 3}
    if not shapes:
        return None
    sequences = [Segment(9, np.arange(9)), Segment(1, np.arange(5)), Segment(70, np.arange(80))]
    batch = ForwardBatch.of(sequences, np.zeros(80, dtype=np.int64))
    segments = StateSegments.of_batch(batch, runner.device)
    like = torch.empty(0, device=runner.device)

    def run_both() -> Pairs:
        for heads, key_dim, value_dim in shapes:
            query, key = F.normalize(normal(2, segments.num_tokens, heads, key_dim, like=like), dim=-1)
            value = normal(segments.num_tokens, heads, value_dim, like=like).to(runner.dtype)
            gates = normal(segments.num_tokens, heads, like=like).sigmoid()
            for beta in (None, gates):
                op = Scan(query=query, key=key, value=value, log_decay=-gates[..., None], beta=beta)
                ours = normal(FIRST_STATE + len(sequences), heads, key_dim, value_dim, like=like)
                theirs = ours.clone()
                yield load_scan()(op, ours, segments).flatten(1), runner.scan(op, theirs, segments).flatten(1)
                yield ours.flatten(1), theirs.flatten(1)

    status = compare(name, torch.float32, run_both)
    if status.used:
        runner.scan = load_scan()
    return status


def try_replacements(name: str, dtype: torch.dtype, find: Callable[[], Iterable[Replacement]]) -> FastPathStatus | None:
    """Put fused functions into the model, if every one agrees with what it replaces. None if it has no use for any."""
    replacements = []

    def run_both() -> Pairs:
        for replacement in find():
            replacements.append(replacement)
            yield replacement.trial()

    status = compare(name, dtype, run_both)
    if not status.used:
        return status
    for replacement in replacements:
        replacement.apply()
    return status if replacements else None


def try_draw(load_draw: Callable[[], Draw], runner: ModelRunner) -> FastPathStatus:
    """Compare the tokens of a sampler with the portable one's. They have the same noise, and so must be equal."""
    settings = [Sampling(), Sampling(1.0), Sampling(2.0, top_p=0.3), Sampling(3.0, top_k=5), Sampling(2.0, 0.5, 40)]
    metadata = [SamplingMetadata(sampling, (), position) for position, sampling in enumerate(settings * 2)]

    def run_both() -> Pairs:
        logits = 4 * torch.randn((len(metadata), runner.shape.vocab_size), generator=torch.Generator().manual_seed(0))
        logits[-1, -1] = torch.nan
        logits = logits.to(runner.device, runner.dtype)
        is_equal = load_draw().tokens(logits, metadata) == PORTABLE_DRAW.tokens(logits, metadata)
        yield is_equal, torch.ones_like(is_equal)

    return compare(FUSED_SAMPLING, torch.float32, run_both)


def try_overlap(runner: ModelRunner) -> FastPathStatus:
    """Compare the tokens that the device puts into the next step with those that reach the host."""

    def run_both() -> Pairs:
        logits = torch.eye(8, device=runner.device).flip(1)
        samples = start_sampling(logits, [SamplingMetadata(Sampling(), (), 0)] * len(logits), runner.scratch_bytes)
        tokens = upload(np.array([placeholder(5), 3, placeholder(0)]), runner.device)
        fill_placeholders(tokens, samples.tokens)
        on_host = [sampled.token for sampled in samples.wait()]
        yield tokens, upload(np.array([on_host[5], 3, on_host[0]]), runner.device)

    return compare(OVERLAP, torch.float32, run_both)


def try_graphs(runner: ModelRunner, new_capture: Callable[[], Capture]) -> tuple[FastPathStatus, DecodeGraphs | None]:
    """Compare a graph with the eager forward, also on other tokens, lengths and slots than it was captured with."""
    graphs = DecodeGraphs(runner, 4, new_capture)
    rng = random.Random(0)
    generator = torch.Generator().manual_seed(0)

    def random_step(segments: list[Segment]) -> tuple[ForwardBatch, Tensor, Tensor | None]:
        num_tokens = sum(segment.num_tokens for segment in segments)
        batch = ForwardBatch.of(segments, np.array(rng.choices(range(runner.shape.vocab_size), k=num_tokens)))
        hidden = torch.randn((1, num_tokens, runner.shape.hidden_size), generator=generator)
        packed = runner.upload(batch)
        return batch, packed, None if runner.is_first_stage else hidden.to(runner.device, runner.dtype)

    def run_both() -> Pairs:
        runner.allocate_kv_cache(CacheSize(TRIAL_SLOTS, max_num_seqs=4, max_seq_len=16))
        for first_slots in ((0, 20, 40, 60), (100, 120, 140, 160)):
            rows = [np.arange(first, first + rng.randint(3, 12)) for first in first_slots]
            runner.forward(*random_step([Segment(len(slots) - 1, slots[:-1]) for slots in rows]))
            decode = random_step([Segment(1, slots) for slots in rows])
            states_before = [states.clone() for states in runner.kv_cache.states]
            replayed = graphs.run(*decode)
            for states, before in zip(runner.kv_cache.states, states_before, strict=True):
                states.copy_(before)
            if replayed is None:
                raise ValueError("the model's cache is too wide for them")
            yield replayed, runner.forward(*decode)

    status = compare(GRAPHS, runner.dtype, run_both)
    graphs.reset(0)
    runner.kv_cache.free()
    return status, graphs if status.used else None


def try_prepacking() -> FastPathStatus:
    """Compare each product that `prepack_linears` can choose with the plain one, on a small random layer."""
    inputs = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))

    def run_both() -> Pairs:
        for may_repack, mostly_decoding in ((False, False), (True, False), (True, True)):
            layer = nn.Linear(64, 48).bfloat16().float().requires_grad_(False)  # as a 16-bit checkpoint's
            plain = layer(inputs)
            prepack_linears(layer, [layer], may_repack, mostly_decoding)
            yield layer(inputs), plain

    return compare(PACKED, torch.float32, run_both)
