"""CUDA's fast paths on a CPU, with stand-ins for the two things that only CUDA has."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.attention.varlen
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuplan.launcher.engine import cuda_graphs
from gpuplan.launcher.engine.attention.flash import FlashBackend
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.attention_trial import try_attention
from gpuplan.launcher.engine.fast_paths.graph_trial import GraphTrial
from gpuplan.launcher.engine.fast_paths.trials import try_replacements
from gpuplan.launcher.engine.forward_batch import FIRST_STATE, ForwardBatch, Segment
from gpuplan.launcher.engine.fusion.projections import projection_replacements
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.worker.model_loader import Loader
from gpuplan.planner.fast_paths import VARLEN
from tests.support.engines import CPU, Local, colocating, requests_for
from tests.support.models import prompts

REQUESTS = requests_for(prompts(7, longest=130), 12)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it keeps the operations and their tensors, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert not isinstance(result, int | float), f"{operation} reads a tensor on the host"
        if not (operation.is_view and all(map(partial(shares_memory, args[0]), tree_leaves(result)))):
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        """Write each result anew into the memory that it had."""
        for operation, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and not shares_memory(old, new):
                    old.copy_(new)


def shares_memory(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


class Recorder:
    def __init__(self):
        self.recorded = self.replayed = 0

    def __call__(self, forward):
        with Tape() as tape:
            forward()
        self.recorded += 1

        def replay():
            self.replayed += 1
            tape.replay()

        return replay


def try_graphs(runner, new_capture):
    trial = GraphTrial(runner)
    return trial.run(new_capture), trial.graphs


def try_flash(local):
    return try_attention(VARLEN, lambda: FlashBackend, local.runner, local.calls.attention)


def flash(query, key, value, starts, key_starts, most, max_keys, *, scale, window_size, enable_gqa, from_top=False):
    """What torch's manual says of `varlen_attn`."""
    assert starts.dtype == key_starts.dtype == torch.int32
    assert (starts[-1], key_starts[-1], window_size) == (len(query), len(key), (-1, 0))
    assert (starts.diff().max(), key_starts.diff().max()) == (most, max_keys)
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    rows = []
    for at in range(len(starts) - 1):
        q, keys = query[starts[at] : starts[at + 1]], slice(key_starts[at], key_starts[at + 1])
        mask = torch.ones(len(q), len(key[keys])).tril(0 if from_top else len(key[keys]) - len(q)).bool()
        parts = (tensor.transpose(0, 1) for tensor in (q, key[keys], value[keys]))
        rows.append(F.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(rows)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "gpt2", "qwen3_5_text", "glm4_moe_lite"])
def test_replayed_steps_give_the_same_tokens_from_a_few_graphs(family, tiny):
    local, recorder = Local(tiny(family), fast_paths=False, scratch_bytes=2**24), Recorder()
    expected = local.run(REQUESTS, sequences=3)
    status, local.rank.graphs = try_graphs(local.runner, lambda: recorder)
    assert status.used, status.detail
    assert local.run(REQUESTS, sequences=3) == expected
    assert recorder.replayed > 3 * recorder.recorded > 6


@pytest.mark.parametrize(("family", "sizes"), [("gemma4_text", {}), ("llama4_text", {"interleave_moe_layer_step": 9})])
def test_replayed_steps_read_the_windows_own_slots(family, sizes, tiny):
    local, recorder = Local(tiny(family, **sizes), fast_paths=False, scratch_bytes=2**24), Recorder()
    expected = local.run(REQUESTS, sequences=1)
    _, local.rank.graphs = try_graphs(local.runner, lambda: recorder)
    assert local.run(REQUESTS, sequences=3, step_tokens=16, kv_tokens=400) == expected
    assert local.runner.window_table
    assert recorder.replayed > 10


def test_a_pipelines_stages_replay_graphs_to_the_whole_models_logits(tiny):
    whole = Local(tiny("llama"), fast_paths=False).rank
    stages, recorder = [], Recorder()
    for layers in (range(1), range(1, 3), range(3, 4)):
        local = Local(tiny("llama"), fast_paths=False)
        runner = ModelRunner(local.module, local.plan.shape, layers, CPU, 2**24)
        status, graphs = try_graphs(runner, lambda: recorder)
        assert status.used, status.detail
        stages.append(Rank(runner, graphs=graphs))
    for rank in (whole, *stages):
        rank.allocate(CacheSize(num_slots=60, max_num_seqs=4, max_seq_len=2))  # the slot table must grow
    replayed_before = recorder.replayed
    for length in range(1, 7):
        segments = [Segment(1, np.arange(first, first + length)) for first in (0, 20, 40)]  # padded to four
        batch = ForwardBatch.of(segments, np.array([10, 20, 30]) + length)
        output = None
        for rank in stages:
            output = rank.graphs.run(batch, rank.runner.upload(batch), output)
        torch.testing.assert_close(output, whole.run(batch), atol=1e-4, rtol=1e-4)
    assert recorder.replayed - replayed_before == 18


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # without biases, and with
def test_projections_that_were_read_into_one_buffer_take_one_product(family, tiny, monkeypatch):
    apart = Local(tiny(family), fast_paths=False)
    expected = apart.run(REQUESTS)
    assert not list(projection_replacements(apart.runner.blocks))
    monkeypatch.setattr(Loader, "_tensors", colocating(Loader._tensors))
    local = Local(tiny(family), fast_paths=False)
    assert try_replacements("merged", 1e-3, lambda: projection_replacements(local.runner.blocks)).used
    assert local.run(REQUESTS) == expected

    products, linear = [], F.linear
    monkeypatch.setattr(F, "linear", lambda *arguments: products.append(1) or linear(*arguments))
    local.run(requests_for([(9, 10)], 1))
    assert len(products) == 4 * len(local.runner.blocks) + 1


def test_graphs_that_are_wrong_or_cannot_be_made_step_aside(tiny):
    def stale(forward):
        forward()
        return lambda: None

    def fails(_):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    local, told = Local(tiny("llama"), fast_paths=False, scratch_bytes=2**24), []
    expected = local.run(REQUESTS)
    local.rank.report = told.append
    for capture, words in ((stale, "differs from the portable path"), (fails, "not permitted")):
        status, graphs = try_graphs(local.runner, lambda capture=capture: capture)
        assert (status.used, graphs, words in status.detail) == (False, None, True)

    local.rank.graphs = try_graphs(local.runner, Recorder)[1]
    local.rank.graphs.new_capture = lambda: fails
    assert local.run(REQUESTS) == expected
    assert [status.used for status in told] == [False]


def test_no_room_for_a_graph_shrinks_the_batch_and_keeps_graphs(tiny):
    local, recorder = Local(tiny("llama"), fast_paths=False, scratch_bytes=2**24), Recorder()
    expected = local.run(REQUESTS)
    _, local.rank.graphs = try_graphs(local.runner, Recorder)
    errors = [RuntimeError("CUDA error: out of memory")]

    def short_once(forward):
        if errors:
            raise errors.pop()
        return recorder(forward)

    local.rank.graphs.new_capture = lambda: short_once
    assert local.run(REQUESTS) == expected
    assert (len(local.resizes), recorder.replayed > 5) == (1, True)


def test_at_their_limit_graphs_are_kept_or_dropped_all_together(tiny, monkeypatch):
    """Destroying one alone would free the workspace that the others of its stream have recorded."""
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(cuda_graphs, "MAX_MISSES", 3)
    runner = Local(tiny("llama"), fast_paths=False, scratch_bytes=2**24).runner
    runner.allocate_kv_cache(CacheSize(num_slots=8, max_num_seqs=4, max_seq_len=2))
    streams = []  # for each, weak references to its graphs

    def new_capture():
        streams.append(graphs_of_stream := [])

        def capture(forward):
            replay = lambda: forward()  # noqa: E731
            graphs_of_stream.append(weakref.ref(replay))
            return replay

        return capture

    graphs = cuda_graphs.DecodeGraphs(runner, 4, new_capture)
    replayed = []
    for rows in (1, 2, 4, 1, 4, 2, 4, 4, 4):
        batch = ForwardBatch.of([Segment(1, np.array([row])) for row in range(rows)], np.full(rows, 9))
        replayed.append(graphs.run(batch, runner.upload(batch)) is not None)
        assert all(len({graph() is None for graph in stream}) <= 1 for stream in streams)
    assert replayed == [True, True, False, True, False, True, False, True, True]


def padding_writes_a_slot_in_use(runner, monkeypatch):
    padding = runner.padding
    monkeypatch.setattr(runner, "padding", lambda: padding().index_fill(0, torch.tensor([3]), 1))


def padding_writes_a_state_in_use(runner, monkeypatch):
    padding = runner.padding
    monkeypatch.setattr(runner, "padding", lambda: padding().index_fill(0, torch.tensor([5]), FIRST_STATE))


def only_64_keys_are_read(runner, monkeypatch):
    monkeypatch.setattr(runner.attention, "graph_keys", lambda *_: 64)


@pytest.mark.parametrize("plant", [padding_writes_a_slot_in_use, padding_writes_a_state_in_use, only_64_keys_are_read])
def test_the_trial_rejects_graphs_with_a_planted_bug(plant, tiny, monkeypatch):
    runner = Local(tiny("qwen3_5_text"), fast_paths=False, scratch_bytes=2**24).runner
    plant(runner, monkeypatch)
    status, _ = try_graphs(runner, Recorder)
    assert (status.used, "differs" in status.detail) == (False, True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_bigcode", "gpt2"])
def test_variable_length_attention_gives_the_same_tokens(family, tiny, monkeypatch):
    local = Local(tiny(family), fast_paths=False)
    expected = local.run(REQUESTS)
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", flash)
    assert try_flash(local).used
    assert type(local.runner.attention) is FlashBackend
    assert local.run(REQUESTS, step_tokens=100) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_is_missing_or_masks_otherwise_steps_aside(dtype, tiny, monkeypatch):
    local = Local(tiny("llama"), fast_paths=False, dtype=dtype)
    assert "NotImplementedError" in try_flash(local).detail  # torch's own, on a CPU
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", lambda *a, **k: flash(*a, **k, from_top=True))
    assert not try_flash(local).used
    assert type(local.runner.attention) is SdpaBackend
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", flash)
    assert try_flash(local).used


def test_a_varlen_attn_without_enable_gqa_is_used_too(tiny, monkeypatch):
    """As torch 2.11's, which takes grouped heads unasked."""

    def older(*tensors, scale, window_size):
        return flash(*tensors, scale=scale, window_size=window_size, enable_gqa=True)

    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", older)
    status = try_flash(Local(tiny("llama"), fast_paths=False))
    assert status.used, status.detail
