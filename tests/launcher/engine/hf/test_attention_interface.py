from types import SimpleNamespace

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from gpuplan.launcher.engine.attention.sdpa import SdpaBackend, causal_mask
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment, StepInputs
from gpuplan.launcher.engine.hf import attention_interface
from gpuplan.launcher.engine.kv_cache import LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable
from tests.support.engines import CPU


def test_sinks_take_their_share_as_in_transformers():
    torch.manual_seed(0)
    module = SimpleNamespace(layer_idx=0, num_key_value_groups=2, sinks=2 * torch.randn(4), training=False)
    tensors = torch.randn(1, 8, 9, 16).split([4, 2, 2], dim=1)
    mask = causal_mask(torch.arange(9)[None], 9, None, torch.float32)
    expected, _ = eager_attention_forward(module, *tensors, mask, scaling=0.3)

    backend, table = SdpaBackend(CPU, 2**20), SlotTable(1, 9, CPU)
    spec = LayerSpec(heads=4, kv_heads=2, head_dim=16, dtype=torch.float32)
    cache = LayerCache(spec, backend.allocate(spec, 9))
    batch = ForwardBatch.of([Segment(9, np.arange(9))], np.zeros(9, dtype=np.int64))
    metadata = backend.prepare(batch, StepInputs(*table.update(batch)), table)
    with attention_interface.attending(lambda *arguments: backend.forward(cache, *arguments, metadata)):
        ours, _ = AttentionInterface()[attention_interface.NAME](module, *tensors, None, 0.3, s_aux=module.sinks)
    torch.testing.assert_close(ours, expected)
