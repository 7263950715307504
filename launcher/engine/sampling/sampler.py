"""Choose each row's next token, on the device, with one wait by the host for the whole step."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.sampling.draw import PORTABLE_DRAW, Draw, column, greedy
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.engine.transfers import Download, upload

_FLOAT32_BYTES = 4


class Samples:
    """A step's tokens on the device, and their copy on its way to the host."""

    def __init__(self, tokens: Tensor, logprobs: Tensor | None) -> None:
        self.tokens = tokens
        self._tokens = Download(tokens)
        self._logprobs = None if logprobs is None else Download(logprobs)

    def wait(self) -> Iterable[tuple[int, Sequence[float]]]:
        """Each row's token and its candidates' log-probabilities. Those are padded to one length."""
        tokens = self._tokens.wait()
        logprobs = self._logprobs.wait() if self._logprobs else [()] * len(tokens)
        return zip(tokens, logprobs, strict=True)


@torch.inference_mode()
def start_sampling(
    logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int, draw: Draw = PORTABLE_DRAW
) -> Samples:
    """Queue the sampling of a step. It does not wait for the device."""
    tokens = choose(logits, metadata, scratch_bytes, draw)
    if not any([row.candidates for row in metadata]):  # noqa: C419 (a list is quicker, and every step asks)
        return Samples(tokens, None)
    width = max(len(row.candidates) for row in metadata)
    token_ids = np.array([[*row.candidates, *[0] * (width - len(row.candidates))] for row in metadata])
    max_rows = max(1, scratch_bytes // (2 * _FLOAT32_BYTES * logits.shape[1]))
    totals = torch.cat([piece.float().logsumexp(-1, keepdim=True) for piece in logits.split(max_rows)])
    return Samples(tokens, logits.gather(1, upload(token_ids, logits.device)).float() - totals)


@torch.inference_mode()
def choose(
    logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int, draw: Draw = PORTABLE_DRAW
) -> Tensor:
    """A token for each row of `logits`, or NOT_FINITE. It takes as many rows at a time as the scratch holds."""
    is_sampled = is_edited = False
    for row in metadata:
        if row.sampling.temperature:
            is_sampled = True
        if row.banned or row.sampling.repetition_penalty != 1:
            is_edited = True

    def choose_rows(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
        if is_edited:
            logits = logits.to(torch.float32, copy=True)
            _penalize(logits, metadata)
            _ban(logits, metadata)
        return draw.tokens(logits, metadata) if is_sampled else greedy(logits)

    bytes_per_logit = max(_FLOAT32_BYTES if is_edited else 0, draw.bytes_per_logit if is_sampled else 0)
    if not bytes_per_logit:
        return choose_rows(logits, metadata)
    max_rows = max(1, scratch_bytes // (logits.shape[1] * bytes_per_logit))
    pieces = [slice(start, start + max_rows) for start in range(0, len(metadata), max_rows)]
    return torch.cat([choose_rows(logits[piece], metadata[piece]) for piece in pieces])


def _penalize(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    if all(row.sampling.repetition_penalty == 1 for row in metadata):
        return
    seen = [list(set(row.seen)) for row in metadata]
    width = max(map(len, seen))
    token_ids = upload(np.array([ids + ids[:1] * (width - len(ids)) for ids in seen]), logits.device)
    penalty = column([row.sampling.repetition_penalty for row in metadata], logits)
    scores = logits.gather(1, token_ids)
    logits.scatter_(1, token_ids, torch.where(scores < 0, scores * penalty, scores / penalty))


def _ban(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    vocabulary = logits.shape[1]
    bans = [(i, token) for i, row in enumerate(metadata) for token in row.banned if token < vocabulary]
    if bans:
        rows, columns = upload(np.array(bans), logits.device).T
        logits.index_put_((rows, columns), logits.new_full((), -torch.inf))
