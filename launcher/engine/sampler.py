"""Choose each row's next token, on the device, with one copy to the host for the whole step."""

import hashlib
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuplan.launcher.request import Sampling

NOT_FINITE = -1  # in place of a token: argmax would turn NaN into token 0, and so into text
_BYTES_PER_LOGIT = 32  # float32 copies, and sorted ones with their int64 order


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample from one row of logits."""

    sampling: Sampling
    seen: Sequence[int]  # for the repetition penalty
    position: int  # in the answer
    candidates: Sequence[int] = ()  # tokens whose log-probabilities are wanted too
    banned: Collection[int] = ()


@torch.inference_mode()
def sample(logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int) -> list[tuple[int, list[float]]]:
    """Each row's token and its candidates' log-probabilities, on the host. Those are padded to one length."""
    tokens = choose(logits, metadata, scratch_bytes).tolist()
    width = max(len(row.candidates) for row in metadata)
    if not width:
        return [(token, []) for token in tokens]
    token_ids = torch.tensor([[*row.candidates, *[0] * (width - len(row.candidates))] for row in metadata])
    max_rows = max(1, scratch_bytes // (8 * logits.shape[1]))
    totals = torch.cat([piece.float().logsumexp(-1, keepdim=True) for piece in logits.split(max_rows)])
    logprobs = logits.gather(1, token_ids.to(logits.device)).float() - totals
    return list(zip(tokens, logprobs.tolist(), strict=True))


@torch.inference_mode()
def choose(logits: Tensor, metadata: Sequence[SamplingMetadata], scratch_bytes: int) -> Tensor:
    """A token for each row of `logits`, or NOT_FINITE."""
    greedy = all(not row.sampling.temperature and row.sampling.repetition_penalty == 1 for row in metadata)
    max_rows = max(1, scratch_bytes // (logits.shape[1] * (4 if greedy else _BYTES_PER_LOGIT)))
    pieces = [slice(start, start + max_rows) for start in range(0, len(metadata), max_rows)]
    return torch.cat([_choose(logits[piece], metadata[piece]) for piece in pieces])


def _choose(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    logits = _penalized(logits.float(), metadata)
    bans = [(i, token) for i, row in enumerate(metadata) for token in row.banned if token < logits.shape[1]]
    if bans:
        rows, columns = torch.tensor(bans).to(logits.device, non_blocking=True).T
        logits = logits.index_put((rows, columns), logits.new_full((), -torch.inf))
    best, tokens = logits.max(dim=-1)  # NaN counts as largest, and -inf alone is how a model bans a token
    if any(row.sampling.temperature for row in metadata):
        sampled = _column([row.sampling.temperature > 0 for row in metadata], logits, torch.bool)[:, 0]
        tokens = torch.where(sampled, _sample(logits - best[:, None], metadata), tokens)
    return torch.where(best.isfinite(), tokens, NOT_FINITE)


def _penalized(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    if all(row.sampling.repetition_penalty == 1 for row in metadata):
        return logits
    seen = [list(set(row.seen)) for row in metadata]
    width = max(map(len, seen))
    token_ids = torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in seen]).to(logits.device, non_blocking=True)
    penalty = _column([row.sampling.repetition_penalty for row in metadata], logits)
    scores = logits.gather(1, token_ids)
    return logits.scatter(1, token_ids, torch.where(scores < 0, scores * penalty, scores / penalty))


def _sample(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    """Temperature, then top-k, then top-p, as in transformers."""
    settings = [row.sampling for row in metadata]
    vocabulary = logits.shape[1]
    weights = (logits / _column([max(s.temperature, 1e-6) for s in settings], logits)).exp()
    if any(s.top_k or s.top_p < 1 for s in settings):
        top_k = [min(s.top_k or vocabulary, vocabulary) for s in settings]
        ranked = weights.topk(max(top_k)).values
        ranked = ranked * (torch.arange(max(top_k), device=logits.device) < _column(top_k, logits, torch.int64))
        total = ranked.cumsum(-1)
        kept = (total - ranked < _column([s.top_p for s in settings], logits) * total[:, -1:]) & (ranked > 0)
        threshold = ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
        truncates = _column([bool(s.top_k) or s.top_p < 1 for s in settings], logits, torch.bool)
        weights = weights * (weights >= threshold * truncates)
    # The exponential form of Gumbel-max, not a walk along the cumulative sum. Rounding differs a little
    # from batch to batch, and among thousands of narrow intervals that would often move the walk's end.
    return (weights / _exponential_noise(metadata, logits)).argmax(dim=-1)


def _exponential_noise(metadata: Sequence[SamplingMetadata], like: Tensor) -> Tensor:
    """An exponential variate for each row and token, hashed from the row's seed and position."""
    keys = [_key(row.sampling.seed, row.position) for row in metadata]
    mixed = torch.arange(like.shape[1], device=like.device, dtype=torch.int32)[None]
    for half in zip(*keys, strict=True):
        mixed = _mix(mixed + _column(half, like, torch.int32))
    return -(((mixed & 0x7FFFFF).float() + 0.5) / 2**23).log()


def _key(seed: int, position: int) -> tuple[int, int]:
    return struct.unpack("<ii", hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest())


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in signed arithmetic."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def _column(values: Sequence[float], like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(values, dtype=dtype)[:, None].to(like.device, non_blocking=True)
