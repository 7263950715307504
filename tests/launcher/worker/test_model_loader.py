"""What one rank reads from a checkpoint."""

import pytest
import torch

from gpuplan.planner.model.hf.tp_plan import split_dimension
from tests.support.engines import load, planned


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_tensor_rank_holds_its_half_of_each_matrix_under_whatever_name_it_is_stored(family, tiny):
    """transformers renames GPT-NeoX's head as it loads it."""
    whole = load(*planned(tiny(family)))
    model, plan = planned(tiny(family), devices="cpu:2", tensor=2)
    second = load(model, plan, rank=1)
    assert plan.shape.splits
    for module, style in plan.shape.splits.items():
        halves = whole.get_submodule(module).weight.chunk(2, split_dimension(style, "weight"))
        assert torch.equal(second.get_submodule(module).weight, halves[1]), module
