"""What would go wrong on a GPU, caught without one."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuplan.launcher.engine.attention.flash import FlashBackend
from gpuplan.launcher.engine.cuda_graphs import DecodeGraphs
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.engine.sampling.sampler import choose
from gpuplan.launcher.engine.scheduling.scheduler import Scheduler
from gpuplan.launcher.request import Sampling
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention
from gpuplan.planner.model.hf.meta_model import build_meta_model, read_config
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.plan import BatchLimits
from tests.support.commands import SHARED, needs_shared
from tests.support.engines import Local, requests_for
from tests.support.models import prompts

META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """The meta device forgives some mixing with CPU tensors that CUDA refuses or pays a copy for."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{function} mixes devices"
        return function(*args, **kwargs or {})


def steps_on_meta(folder, fast=False):
    """Prefill in chunks, then decode. A meta tensor has no values, so any read by the host raises."""
    checkpoint = find_checkpoint(str(folder))
    shape = read_shape(checkpoint)
    model = build_meta_model(checkpoint, read_config(checkpoint))
    runner = ModelRunner(model, shape, range(len(shape.layers)), META, 2**27)
    if fast:
        runner.use_attention(FlashBackend)
    runner.allocate_kv_cache(CacheSize(4096, max_num_seqs=4, max_seq_len=128, num_snapshots=2))
    graphs = DecodeGraphs(runner, 4 if fast else 0, lambda: lambda forward: forward)
    scheduler = Scheduler(BatchLimits(4, 4096, 96), recurrent=shape.is_recurrent)
    for request in requests_for(prompts(4), 8):
        scheduler.add(request, list(request.prompt))
    kinds = set()
    while "decode" not in kinds:
        step, sequences = scheduler.schedule()
        kinds.add("decode" if len(step.tokens) == len(step.rows) else "prefill")
        draws = [SamplingMetadata(Sampling(0.7, 0.9, 40, 1.1, n), s.tokens, 0) for n, s in enumerate(sequences)]
        with OneDevice():
            packed = runner.upload(step)
            logits = runner.forward(step, packed)
            tokens = choose(logits, draws, 2**27)
        assert logits.shape == (len(sequences), shape.vocab_size)
        assert (tokens.device, tokens.shape) == (META, (len(sequences),))
        if (replayed := graphs.run(step, packed)) is not None:
            assert (replayed.shape, replayed.device) == (logits.shape, META)
            kinds.add("graph")
        for sequence in sequences:
            sequence.tokens.append(9)
    return kinds


@needs_shared
def test_the_70b_model_runs_with_no_stray_cpu_tensor_and_no_host_sync():
    assert steps_on_meta(SHARED / "measured/configs/meta-llama--Meta-Llama-3-70B") == {"prefill", "decode"}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_graphs_and_the_flash_kernels_own_interface_run_on_the_meta_device(family, tiny):
    assert steps_on_meta(tiny(family), fast=True) == {"prefill", "decode", "graph"}


@pytest.mark.parametrize("family", ["gemma2", "bloom", "mistral"])
def test_soft_caps_alibi_and_windows_run_on_the_meta_device_too(family, tiny):
    assert steps_on_meta(tiny(family)) == {"prefill", "decode"}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt_bigcode"])
def test_no_attention_call_would_fall_to_cudas_quadratic_kernel(family, tiny, monkeypatch):
    real, kinds = F.scaled_dot_product_attention, set()

    def checked(query, key, value, attn_mask=None, is_causal=False, enable_gqa=False, **others):
        assert not enable_gqa
        assert query.ndim == key.ndim == value.ndim == 4
        assert query.shape[:2] == key.shape[:2] == value.shape[:2]
        assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        assert not is_causal or (attn_mask is None and query.shape[2] == key.shape[2])
        assert attn_mask is None or (attn_mask.dtype == query.dtype and attn_mask.stride(-1) == 1)
        kinds.add("masked" if attn_mask is not None else "plain")
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return real(query, key, value, attn_mask=attn_mask, is_causal=is_causal, **others)

    local = Local(tiny(family), fast_paths=False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    local.run(requests_for(prompts(8), 6), step_tokens=32)
    assert kinds == {"masked", "plain"}


@pytest.mark.parametrize("argument", [{"position_bias": torch.ones(4)}, {"novel": 0.5}, {"is_causal": False}])
def test_an_unknown_attention_argument_is_never_ignored(argument, tiny):
    local = Local(tiny("llama"))
    attention = local.module.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | argument), with_kwargs=True)
    with pytest.raises(UnknownAttention):
        local.run(requests_for(prompts(1), 2))


@pytest.mark.parametrize("layer", [0, 3])
def test_a_layer_that_attends_by_itself_is_found(layer, tiny):
    local = Local(tiny("llama"))
    attention = local.module.model.layers[layer].self_attn
    attention.config = copy.deepcopy(attention.config)
    attention.config._attn_implementation = "sdpa"
    with pytest.raises(UnknownAttention, match="do not each call"):
        local.run(requests_for(prompts(1), 2))


def test_a_transformers_that_ignores_the_choice_of_attention_is_found(tiny, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "set_attn_implementation", lambda *_: None)
    with pytest.raises(UnknownAttention, match="do not each call"):
        Local(tiny("llama")).run(requests_for(prompts(1), 2))
