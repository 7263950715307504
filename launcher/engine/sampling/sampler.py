"""Choose each row's next token, on the device, with one wait by the host for the whole step."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.sampling.draw import PORTABLE_DRAW, Draw, column, greedy
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.engine.transfers import Download, upload
from gpuplan.launcher.request import TokenLogprob
from gpuplan.planner.cost.sizing import FLOAT32_BYTES


class Sampled(NamedTuple):
    """What came of one row of logits."""

    token: int
    logprobs: Sequence[float] = ()  # of its candidates, padded to the batch's widest
    detail: TokenLogprob | None = None  # if its `top_logprobs` asks


class Samples:
    """A step's tokens on the device, and their copy on its way to the host."""

    def __init__(
        self, tokens: Tensor, logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int
    ) -> None:
        self.tokens = tokens
        self._tokens = Download(tokens)
        self._logprobs: Download | None = None
        self._top_tokens: Download | None = None
        self._top_counts = [row.top_logprobs for row in metadata]
        self._num_candidates = width = max([len(row.candidates) for row in metadata])
        asked = [count for count in self._top_counts if count is not None]
        if not width and not asked:
            return
        candidates = np.array([[*row.candidates, *[0] * (width - len(row.candidates))] for row in metadata], np.int64)
        token_ids = upload(candidates, logits.device)
        if asked:
            top_tokens = logits.topk(min(max(asked), logits.shape[1])).indices
            self._top_tokens = Download(top_tokens)
            token_ids = torch.cat((token_ids, tokens.clamp(min=0)[:, None], top_tokens), dim=1)
        max_rows = max(1, scratch_bytes // (2 * FLOAT32_BYTES * logits.shape[1]))
        totals = torch.cat([piece.float().logsumexp(-1, keepdim=True) for piece in logits.split(max_rows)])
        self._logprobs = Download(logits.gather(1, token_ids).float() - totals)

    def wait(self) -> list[Sampled]:
        tokens = self._tokens.wait()
        if self._logprobs is None:
            return list(map(Sampled, tokens))
        if self._top_tokens is None:
            return list(map(Sampled, tokens, self._logprobs.wait()))
        return list(map(self._detailed, tokens, self._logprobs.wait(), self._top_tokens.wait(), self._top_counts))

    def _detailed(self, token: int, logprobs: list[float], top_tokens: list[int], count: int | None) -> Sampled:
        own, *others = logprobs[self._num_candidates :]
        detail = (
            None if count is None else TokenLogprob(token, own, tuple(zip(top_tokens, others, strict=True))[:count])
        )
        return Sampled(token, logprobs[: self._num_candidates], detail)


@torch.inference_mode()
def start_sampling(
    logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int, draw: Draw = PORTABLE_DRAW
) -> Samples:
    """Queue the sampling of a step. It does not wait for the device."""
    return Samples(choose(logits, metadata, scratch_bytes, draw), logits, metadata, scratch_bytes)


@torch.inference_mode()
def choose(
    logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int, draw: Draw = PORTABLE_DRAW
) -> Tensor:
    """A token for each row of `logits`, or NOT_FINITE. It takes as many rows at a time as the scratch holds."""
    is_sampled = is_edited = False
    for row in metadata:
        if row.sampling.temperature:
            is_sampled = True
        if row.banned or row.allowed or row.sampling.edits_logits:
            is_edited = True

    def choose_rows(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
        if is_edited:
            logits = logits.to(torch.float32, copy=True)
            _penalize(logits, metadata)
            _shift(logits, metadata)
            _ban(logits, metadata)
            _mask(logits, metadata)
            _keep_min_p(logits, metadata)
        return draw.tokens(logits, metadata) if is_sampled else greedy(logits)

    bytes_per_logit = max(2 * FLOAT32_BYTES if is_edited else 0, draw.bytes_per_logit if is_sampled else 0)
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


def _shift(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    """Add each row's biases, and take off its presence and frequency penalties."""
    shifts: defaultdict[tuple[int, int], float] = defaultdict(float)
    for i, row in enumerate(metadata):
        sampling = row.sampling
        for token, bias in sampling.logit_bias:
            shifts[i, token] += bias
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(row.seen[row.num_prompt_tokens :]).items():
                shifts[i, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    if shifts:
        rows, columns = upload(np.array(list(shifts)), logits.device).T
        logits[rows, columns] += upload(np.array(list(shifts.values()), np.float32), logits.device)


def _keep_min_p(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    settings = [row.sampling for row in metadata]
    if any(s.min_p for s in settings):
        gaps = [s.temperature * math.log(s.min_p) if s.min_p else -math.inf for s in settings]
        logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + column(gaps, logits), -torch.inf)


def _ban(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    vocabulary = logits.shape[1]
    bans = [(i, token) for i, row in enumerate(metadata) for token in row.banned if token < vocabulary]
    if bans:
        rows, columns = upload(np.array(bans), logits.device).T
        logits.index_put_((rows, columns), logits.new_full((), -torch.inf))


def _mask(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    """Rule out what each row's grammar does not allow. The masks go up as bits, and are widened on the device."""
    if not any(row.allowed for row in metadata):
        return
    vocabulary = logits.shape[1]
    width = math.ceil(vocabulary / 8)
    # The model may have more tokens than its tokenizer, or fewer.
    rows = (row.allowed[:width].ljust(width, b"\0") if row.allowed else b"\xff" * width for row in metadata)
    masks = upload(np.frombuffer(bytearray().join(rows), np.uint8), logits.device)
    logits += _biases(logits.device).index_select(0, masks.int()).view(len(metadata), -1)[:, :vocabulary]


@functools.cache
def _biases(device: torch.device) -> Tensor:
    """For each value of a mask's byte, what to add to its eight tokens' logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
