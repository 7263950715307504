import pytest
import torch
from torch import nn

from gpuplan.launcher.engine.fast_paths.cpu_linear import prepack_linears
from gpuplan.launcher.engine.fast_paths.select import try_prepacking
from tests.support.engines import Local, requests_for
from tests.support.models import prompts

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="the packed products are for x86"
)


def layer_and_head(stored, scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(576, 512), nn.Linear(512, 300, bias=False)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_((scale * torch.randn(parameter.shape) / 8).to(stored))
    return model


def error_after_prepacking(model, rows, **how):
    inputs = torch.randn(1, rows, 576)
    expected = model(inputs)
    prepack_linears(model, [model[0]], **how)
    return float((model(inputs) - expected).norm() / expected.norm())


@pytest.mark.parametrize("rows", [1, 37, 300])
@pytest.mark.parametrize(("may_repack", "mostly_decoding"), [(False, True), (True, False), (True, True)])
def test_every_packing_gives_the_float32_product(rows, may_repack, mostly_decoding):
    model = layer_and_head(torch.bfloat16)
    assert error_after_prepacking(model, rows, may_repack=may_repack, mostly_decoding=mostly_decoding) < 2e-6
    assert (model[0].weight.numel() == 0) == (may_repack and mostly_decoding)
    assert model[1].weight.shape == (300, 512)  # an embedding may be tied to it


@pytest.mark.parametrize(("stored", "scale"), [(torch.float32, 1.0), (torch.bfloat16, 1e-5), (torch.bfloat16, 1e6)])
def test_weights_that_float16_would_change_stay_whole(stored, scale):
    model = layer_and_head(stored, scale)
    assert error_after_prepacking(model, 8, may_repack=True, mostly_decoding=True) < 2e-6
    assert model[0].weight.numel() == 576 * 512


def test_a_step_that_needs_no_logits_passes_through_the_head():
    model = layer_and_head(torch.bfloat16)
    prepack_linears(model, [model[0]], may_repack=True, mostly_decoding=True)
    assert model[1](torch.zeros(1, 0, 512)).shape == (1, 0, 300)


def _removed(*_):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")


def _changed(inputs, weight, *_):
    return inputs.new_ones((*inputs.shape[:-1], len(weight)))


@pytest.mark.parametrize(("operator", "words"), [(_removed, "no attribute"), (_changed, "differs")])
def test_a_torch_whose_private_product_has_gone_or_changed_gives_the_same_answers(operator, words, tiny, monkeypatch):
    requests = requests_for(prompts(4), 6)
    assert try_prepacking().used
    expected = Local(tiny("llama")).run(requests)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator)
    status = try_prepacking()
    assert not status.used
    assert words in status.detail
    assert Local(tiny("llama")).run(requests) == expected
