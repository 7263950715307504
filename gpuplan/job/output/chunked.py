"""One written answer from those of a document's pieces: texts become lists, and probabilities are averaged."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuplan.job.output.answers import Answer
from gpuplan.job.spec.fields import AnswerField
from gpuplan.job.spec.task import Task

DECIMALS = 6


def joined_answer(task: Task, pieces: Sequence[Answer], weights: Sequence[int]) -> Answer:
    """A piece with options must have their probabilities."""
    new_tokens = sum(piece.new_tokens for piece in pieces)
    finish_reason = "length" if any(piece.finish_reason == "length" for piece in pieces) else "stop"
    if failed := next((piece for piece in pieces if piece.error), None):
        return Answer(None, failed.finish_reason, new_tokens=new_tokens, error=failed.error)
    extras = [piece.extra for piece in pieces]
    extra: dict[str, Any] = {"texts": [(piece.text or "").strip() for piece in pieces]}
    if task.schema is not None:
        extra["value"] = [one["value"] for one in extras]
    if task.fields:
        shares = {
            name: _mean_shares([one["probabilities"][name] for one in extras], weights)
            for name in extras[0]["probabilities"]
        }
        extra["probabilities"] = shares
        extra["fields"] = {field.name: _cells(field, extras, shares.get(field.name)) for field in task.answer_fields}
    if thinking := "\n\n".join(one["thinking"] for one in extras if "thinking" in one):
        extra["thinking"] = thinking
    if any("thinking_cut" in one for one in extras):
        extra["thinking_cut"] = True
    if "logprob" in extras[0]:
        extra["logprob"] = math.fsum(one["logprob"] for one in extras)
    return Answer("\n\n".join(piece.text or "" for piece in pieces), finish_reason, new_tokens=new_tokens, extra=extra)


def _mean_shares(by_piece: Sequence[dict[str, float]], weights: Sequence[int]) -> dict[str, float]:
    options = dict.fromkeys(option for shares in by_piece for option in shares)
    means = np.average(
        [[shares.get(option, 0.0) for option in options] for shares in by_piece], axis=0, weights=weights
    )
    return dict(zip(options, means.round(DECIMALS).tolist(), strict=True))


def _cells(field: AnswerField, extras: Sequence[dict[str, Any]], shares: dict[str, float] | None) -> list[object]:
    if shares is None:
        return [[one["fields"][field.name][0] for one in extras]]
    best = max(shares, key=shares.__getitem__)
    if field.kind == "choice":
        return [best, shares[best]]
    return [int(best), round(sum(int(number) * share for number, share in shares.items()), DECIMALS)]
