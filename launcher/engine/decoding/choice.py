"""Weigh a field's options, and pick one. It walks the trie of their tokens, and asks the model at each fork.

Where a digit is a token, `0..1000` has 101 forks. Leaving the unlikely ones out would move the field's mean, often by a
tenth or more. So all are asked, but side by side: an engine with room for them takes a step for each level of the trie.
"""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.job.decoding.answer_format import FieldFormat
from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.decoding.decode_state import DecodeState, Script, SideQueries, logprobs_of
from gpuplan.launcher.request import FieldResult

MIN_PROBABILITY = 1e-7  # a less likely fork is not worth asking
MIN_LOGPROB = -1e30  # stands for -inf, so that differences are never NaN


@dataclass(frozen=True, eq=False)
class _Node:
    """An option with no longer one after it, or a fork: a prefix of several."""

    prefix: Tokens
    options: tuple[int, ...]  # the indices of those that begin with it
    ends_here: int | None  # the one that is just this prefix, as "1" is beside "10"
    next_tokens: Tokens = ()
    branches: tuple["_Node", ...] = ()  # one for each of those


@functools.lru_cache(maxsize=64)
def _trie(options: tuple[Tokens, ...]) -> _Node:
    def node(prefix: Tokens, indices: list[int]) -> _Node:
        if len(indices) == 1:
            return _Node(options[indices[0]], tuple(indices), indices[0])
        ends_here = next((index for index in indices if options[index] == prefix), None)
        by_token: dict[int, list[int]] = {}
        for index in indices:
            if index != ends_here:
                by_token.setdefault(options[index][len(prefix)], []).append(index)
        branches = tuple(node((*prefix, token), rest) for token, rest in by_token.items())
        if ends_here is None and len(branches) == 1:  # no fork yet
            return branches[0]
        return _Node(prefix, tuple(indices), ends_here, tuple(by_token), branches)

    return node((), list(range(len(options))))


def choose_option(state: DecodeState, field: FieldFormat) -> Script[FieldResult]:
    """Pick the likeliest option or, with a temperature, draw one. It is left at the end of the state's tokens."""
    start = len(state.tokens)
    probabilities = yield from _weigh(state, _trie(field.options))
    indices = range(len(probabilities))
    chosen = max(indices, key=probabilities.__getitem__)
    sampling = state.sampling
    if sampling.temperature:
        best = probabilities[chosen]
        weights = [(probability / best) ** (1 / sampling.temperature) for probability in probabilities]
        chosen = random.Random(f"{sampling.seed} {start}").choices(indices, weights)[0]
    state.replace_from(start, field.options[chosen])
    return FieldResult(chosen, tuple(probabilities))


def _weigh(state: DecodeState, root: _Node) -> Script[list[float]]:
    """Each option's probability. The main query goes depth first, so that it keeps most of its KV cache."""
    start = len(state.tokens)
    probabilities = [0.0] * len(root.options)
    unasked = {root: 1.0}

    def divide(fork: _Node, logprobs: Sequence[float]) -> None:
        probability = unasked.pop(fork)
        weights = _branch_weights(fork, logprobs)
        if fork.ends_here is not None:  # the shorter option gets whatever does not go on to a longer
            probabilities[fork.ends_here] = probability * max(0.0, 1 - sum(weights))
        for branch, weight in zip(fork.branches, weights, strict=True):
            share = probability * weight
            if branch.branches and share >= MIN_PROBABILITY:
                unasked[branch] = share
                continue
            for index in branch.options:
                probabilities[index] = share / len(branch.options)

    while unasked:
        *others, main = unasked
        state.replace_from(start, main.prefix)
        suffixes = {fork.prefix[len(root.prefix) :]: fork for fork in others}  # every option has the root's tokens
        side = SideQueries(start + len(root.prefix), {suffix: fork.next_tokens for suffix, fork in suffixes.items()})
        divide(main, (yield from logprobs_of(main.next_tokens, None if main is root else side)))
        for suffix, fork in suffixes.items():
            if suffix in side.logprobs:
                divide(fork, side.logprobs[suffix][: len(fork.branches)])
    return probabilities


def _branch_weights(fork: _Node, logprobs: Sequence[float]) -> list[float]:
    """Each branch's share. They are renormalised to 1, unless an option ends here and takes the rest."""
    if fork.ends_here is not None:
        return [math.exp(logprob) for logprob in logprobs]
    best = max(*logprobs, MIN_LOGPROB)
    weights = [math.exp(max(logprob, MIN_LOGPROB) - best) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]
