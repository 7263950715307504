"""When an answer is over."""

from collections.abc import Callable, Sequence

from gpuplan.launcher.engine.sampler import NOT_FINITE
from gpuplan.launcher.messages import Request, Result

Decode = Callable[[Sequence[int]], str]


def ending(request: Request, answer: Sequence[int], decode: Decode) -> Result | None:
    if answer[-1] == NOT_FINITE:
        error = f"the model's logits were NaN or infinite at new token {len(answer)}"
        return Result(request.id, (), "not_finite", error)
    if answer[-1] in request.end_tokens or _stopped(request.stop, answer, decode):
        return Result(request.id, tuple(answer), "stop")
    if len(answer) >= request.max_new_tokens:
        return Result(request.id, tuple(answer), "length")
    return None


def _stopped(stops: Sequence[str], answer: Sequence[int], decode: Decode) -> bool:
    if not stops:
        return False
    # A token is at least a byte, and one more keeps the first one's leading space.
    tail = decode(answer[-max(len(stop.encode()) for stop in stops) - 1 :])
    return any(stop in tail for stop in stops)
