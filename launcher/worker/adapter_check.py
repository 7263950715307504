"""Find out at warm-up whether an adapter changes what its model computes."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.planner.model.spec import ModelShape

PROBE_TOKENS = 8
TOLERANCE = 1e-5  # of the largest value. An untrained DoRA divides by a norm and multiplies by it again


def changes_anything(adapted: Any, shape: ModelShape, runner: ModelRunner | None) -> bool:
    """Whether a few tokens give another result with the adapter than without. With a `runner`, in its stage."""
    middle = shape.vocab_size // 2
    tokens = torch.tensor([*range(middle, middle + PROBE_TOKENS), *_tokens_that_trigger(adapted.active_peft_config)])
    forward = partial(_stage_output, runner, tokens) if runner else partial(_logits, adapted, tokens)
    with torch.no_grad():
        with_adapter = forward().float()
        with adapted.disable_adapter():
            without = forward().float()
    adapted.requires_grad_(False)
    return not torch.allclose(with_adapter, without, rtol=0, atol=TOLERANCE * float(without.abs().max()))


def _logits(adapted: Any, tokens: Tensor) -> Tensor:
    tokens = tokens[None].to(adapted.get_input_embeddings().weight.device)
    decoder_inputs = {"decoder_input_ids": tokens} if adapted.config.is_encoder_decoder else {}
    return adapted(input_ids=tokens, attention_mask=torch.ones_like(tokens), **decoder_inputs).logits[0, -1]


def _stage_output(runner: ModelRunner, tokens: Tensor) -> Tensor:
    length = len(tokens)
    hidden = None
    if not runner.is_first_stage:
        hidden = torch.randn((1, length, runner.shape.hidden_size), generator=torch.Generator().manual_seed(0))
        hidden = hidden.to(runner.device, runner.dtype)
    batch = ForwardBatch.of([Segment(length, np.arange(length))], tokens.numpy(), all_logits=True)
    runner.allocate_kv_cache(CacheSize(length, 1, length))
    output = runner.forward(batch, runner.upload(batch), hidden)
    runner.kv_cache.free()
    return output


def _tokens_that_trigger(config: Any) -> list[int]:
    """Some of the tokens that the adapter has learnt, and those that activate it."""
    learnt = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    if isinstance(learnt, dict):
        learnt = [token for tokens in learnt.values() for token in tokens]
    return [*learnt[:PROBE_TOKENS], *(getattr(config, "alora_invocation_tokens", None) or ())]
