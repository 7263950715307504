"""CUDA's quick paths on a CPU, with stand-ins for the two things that only CUDA has."""

import pytest
import torch
import torch.nn.attention.varlen
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from gpuplan.launcher.engine.attention.flash import VarlenAttention
from gpuplan.launcher.engine.attention.sdpa import StepAttention
from gpuplan.launcher.engine.fast_paths import try_attention, try_graphs
from gpuplan.launcher.ipc.messages import VARLEN
from tests.support.engines import Local, requests_for
from tests.support.models import prompts

REQUESTS = requests_for(prompts(7, longest=130), 12)


class Recorder:
    """Like a CUDA graph, a trace keeps the operations and their tensors, and none of the Python around them."""

    def __init__(self):
        self.recorded = self.replayed = 0

    def __call__(self, forward):
        graph = make_fx(forward)()
        self.recorded += 1

        def replay():
            self.replayed += 1
            graph()

        return replay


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


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "gpt2"])
def test_replayed_steps_give_the_same_tokens_from_a_few_graphs(family, tiny):
    local, recorder = Local(tiny(family), tuned=False), Recorder()
    expected = local.run(REQUESTS, sequences=3)
    local.stage.scratch_bytes = 2**24
    verdict, local.rank.graphs = try_graphs(local.stage, lambda: recorder)
    assert verdict.used, verdict.detail
    assert local.run(REQUESTS, sequences=3) == expected
    assert recorder.replayed > 3 * recorder.recorded > 6


def test_graphs_that_are_wrong_or_cannot_be_made_step_aside(tiny):
    def stale(forward):
        forward()
        return lambda: None

    def fails(_):
        raise RuntimeError("CUDA error: out of memory")

    local, told = Local(tiny("llama"), tuned=False), []
    expected = local.run(REQUESTS)
    local.stage.scratch_bytes, local.rank.report = 2**24, told.append
    for capture, words in ((stale, "differs from the portable path"), (fails, "out of memory")):
        verdict, graphs = try_graphs(local.stage, lambda capture=capture: capture)
        assert (verdict.used, graphs, words in verdict.detail) == (False, None, True)

    local.rank.graphs = try_graphs(local.stage, Recorder)[1]
    local.rank.graphs.new_capture = lambda: fails
    assert local.run(REQUESTS) == expected
    assert [verdict.used for verdict in told] == [False]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_bigcode", "gpt2"])
def test_variable_length_attention_gives_the_same_tokens(family, tiny, monkeypatch):
    local = Local(tiny(family), tuned=False)
    expected = local.run(REQUESTS)
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", flash)
    assert try_attention(VARLEN, VarlenAttention, local.stage).used
    assert local.stage.attention is VarlenAttention
    assert local.run(REQUESTS, step_tokens=100) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_is_missing_or_masks_otherwise_steps_aside(dtype, tiny, monkeypatch):
    stage = Local(tiny("llama"), tuned=False, dtype=dtype).stage
    assert "NotImplementedError" in try_attention(VARLEN, VarlenAttention, stage).detail  # torch's own, on a CPU
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", lambda *a, **k: flash(*a, **k, from_top=True))
    assert not try_attention(VARLEN, VarlenAttention, stage).used
    assert stage.attention is StepAttention
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", flash)
    assert try_attention(VARLEN, VarlenAttention, stage).used


def test_a_varlen_attn_without_enable_gqa_is_used_too(tiny, monkeypatch):
    """As torch 2.11's, which takes grouped heads unasked."""

    def older(*tensors, scale, window_size):
        return flash(*tensors, scale=scale, window_size=window_size, enable_gqa=True)

    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", older)
    verdict = try_attention(VARLEN, VarlenAttention, Local(tiny("llama"), tuned=False).stage)
    assert verdict.used, verdict.detail
