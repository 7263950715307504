"""Score a text with a model's plain forward, without all of its logits in memory at once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.decoding.states import ScoreState
from gpuplan.launcher.engine.hf.patches import change_input
from gpuplan.launcher.engine.sampling.sampler import start_sampling
from gpuplan.launcher.request import Result


def score(model: Any, state: ScoreState, max_rows: int, scratch_bytes: int) -> Result:
    """Run the layers once over the whole text, and the head over `max_rows` positions at a time."""
    position = len(state.request.prompt)
    for logits in _logits(model, state, max_rows):
        positions = range(position, position + len(logits))
        position = positions.stop
        metadata = [state.metadata_at(at) if at < len(state.tokens) else state.sampling_metadata for at in positions]
        for at, sampled in zip(positions, start_sampling(logits, metadata, scratch_bytes).wait(), strict=True):
            if at < len(state.tokens):
                state.record(at, sampled.logprobs[0], sampled.detail)
    result = state.advance(*sampled)
    assert result is not None
    return result


def _logits(model: Any, state: ScoreState, max_rows: int) -> Iterator[Tensor]:
    """The logits that predict the continuation, piece by piece.

    Only the model's own forward knows how it scales or caps them. So each piece is put before the head in a further
    forward, of one token.
    """
    prompt, continuation = state.request.prompt, state.request.continuation
    device = model.get_input_embeddings().weight.device
    inputs = {"input_ids": list(state.tokens)}
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        inputs = {"input_ids": list(prompt), "decoder_input_ids": [start, *continuation[:-1]]}
    tensors = {name: torch.tensor([tokens], device=device) for name, tokens in inputs.items()}
    pieces: list[Tensor] = []

    def first_piece(hidden: Tensor) -> Tensor:
        pieces.extend(hidden[:, -len(continuation) :].split(max_rows, dim=1))
        return pieces.pop(0)

    def forward(tensors: dict[str, Tensor], head_input: Callable[[Tensor], Tensor]) -> Tensor:
        with ExitStack() as hooks:
            change_input(model.get_output_embeddings(), head_input, hooks)
            return model(**tensors, use_cache=False).logits[0]

    yield forward(tensors, first_piece)
    one_token = {name: tokens[:, :1] for name, tokens in tensors.items()}
    while pieces:
        yield forward(one_token, lambda _: pieces.pop(0))
