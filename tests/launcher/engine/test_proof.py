"""A family that no list names is taken if it proves equal to its own plain forward, and not otherwise."""

import pytest
import torch
from transformers.models.seed_oss import modeling_seed_oss

from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.proof import Proof
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention
from tests.support.engines import CPU, Local, assert_equals_plain, load, planned
from tests.support.models import DELTA, EXPERTS, LATENT, WINDOW, Plain, prompts

MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
KIMI = {"linear_head_dim": 8, "linear_num_heads": 2, "num_local_experts": 4, "layer_types": DELTA["layer_types"]}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("seed_oss", {"head_dim": 16}),
        ("exaone4", {"sliding_window": WINDOW, "sliding_window_pattern": 2}),
        ("phimoe", EXPERTS | {"num_local_experts": 4, "sliding_window": WINDOW}),  # only its mask has the window
        ("falcon_h1", MAMBA | {"mamba_d_ssm": 64}),  # attention and Mamba side by side
        ("kimi_linear", LATENT | KIMI),  # MLA, and a decay for each of a key's dimensions
    ],
)
def test_an_unlisted_family_runs_on_the_native_engine(family, sizes, tiny):
    folder = tiny(family, **sizes)
    local = Local(folder)
    assert (local.plan.backend.name, local.plan.shape.needs_proof) == ("tuned", True)
    assert_equals_plain(local, Plain(folder), prompts(4), 5, [(None, {"sequences": 3, "step_tokens": 17})])
    model, plan = planned(folder, pipeline=3)
    for rank, placement in enumerate(plan.placements):
        Proof(ModelRunner(load(model, plan, rank), plan.shape, placement.layers, CPU, 2**20), plan.precision).check()


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("llama", "never"), ("bloom", "never"), ("llama4_text", "never"), ("granitemoehybrid", "int8")],
)
def test_on_an_untested_transformers_a_listed_family_proves_itself_too(family, quantize, tiny, monkeypatch):
    monkeypatch.setattr(internals, "TESTED_VERSION", "0")
    local = Local(tiny(family), quantize=quantize)
    assert (local.plan.backend.name, local.plan.shape.needs_proof) == ("tuned", True)


@pytest.mark.parametrize("precision", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_a_layer_that_mixes_tokens_where_no_trace_looks_is_found(precision, tiny, monkeypatch):
    folder = tiny("seed_oss", head_dim=16)
    assert Local(folder, **precision).plan.backend.name == "tuned"
    own = modeling_seed_oss.SeedOssMLP.forward

    def token_shift(module, hidden):
        return own(module, hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    monkeypatch.setattr(modeling_seed_oss.SeedOssMLP, "forward", token_shift)
    with pytest.raises(UnknownAttention, match="differ from those of its own plain forward"):
        Local(folder, **precision)
