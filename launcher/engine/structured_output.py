"""Fill in an answer's fields. Their labels are fed in, not generated, and a choice is weighed over all its options."""

import math
import random
from collections.abc import Collection

from gpuplan.job.answer_format import AnswerFormat, FieldFormat
from gpuplan.launcher.engine.decode_state import DecodeState, Script, logprobs_of, sample_token
from gpuplan.launcher.request import FieldResult, Tokens

MIN_PROBABILITY = 1e-7  # a less likely branch of a field's options is not worth a step
MIN_LOGPROB = -1e30  # stands for -inf, so that differences are never NaN


def fill_fields(
    state: DecodeState, form: AnswerFormat, stop_token_ids: Collection[int]
) -> Script[tuple[FieldResult, ...]]:
    results = []
    for field in form.blanks:
        state.extend(field.lead)
        if field.options:
            result = yield from _Choice(state, field).choose()
        else:
            result = yield from _write_line(state, field, form, stop_token_ids)
        results.append(result)
    return tuple(results)


def is_cut_off(field: FieldFormat, result: FieldResult) -> bool:
    """True if a text field has used all of its tokens."""
    return field.text_tokens > 0 and len(result.text) == field.text_tokens


def _write_line(
    state: DecodeState, field: FieldFormat, form: AnswerFormat, stop_token_ids: Collection[int]
) -> Script[FieldResult]:
    """Sample a text field: one line, which is not empty."""
    line_ends = form.line_ends.union(stop_token_ids)
    text: list[int] = []
    while len(text) < field.text_tokens:
        token = yield from sample_token(banned=() if text else line_ends | form.spaces)
        text.append(token)
        if token in line_ends:  # it may hold the line's last words; the next lead brings its own line end
            break
        state.append(token)
    return FieldResult(text=tuple(text))


class _Choice:
    """One field with options. It walks the trie of their tokens, and asks the model wherever that branches."""

    def __init__(self, state: DecodeState, field: FieldFormat) -> None:
        self.state = state
        self.options = field.options
        self.start = len(state.tokens)
        self.probabilities = [0.0] * len(field.options)

    def choose(self) -> Script[FieldResult]:
        indices = list(range(len(self.options)))
        yield from self._weigh((), indices, 1.0)
        chosen = max(indices, key=self.probabilities.__getitem__)
        sampling = self.state.sampling
        if sampling.temperature:
            best = self.probabilities[chosen]
            weights = [(probability / best) ** (1 / sampling.temperature) for probability in self.probabilities]
            chosen = random.Random(f"{sampling.seed} {self.start}").choices(indices, weights)[0]
        self.state.replace_from(self.start, self.options[chosen])
        return FieldResult(chosen, tuple(self.probabilities))

    def _weigh(self, prefix: Tokens, indices: list[int], probability: float) -> Script[None]:
        """Divide `probability` among the options of these indices, which all begin with `prefix`."""
        if len(indices) == 1 or probability < MIN_PROBABILITY:
            for index in indices:
                self.probabilities[index] = probability / len(indices)
            return
        ends_here = next((index for index in indices if self.options[index] == prefix), None)
        branches: dict[int, list[int]] = {}  # by their next token
        for index in indices:
            if index != ends_here:
                branches.setdefault(self.options[index][len(prefix)], []).append(index)
        weights = [1.0]
        if len(branches) > 1 or ends_here is not None:
            self.state.replace_from(self.start, prefix)
            logprobs = yield from logprobs_of(tuple(branches))
            if ends_here is None:
                best = max(*logprobs, MIN_LOGPROB)
                weights = [math.exp(max(logprob, MIN_LOGPROB) - best) for logprob in logprobs]
                total = sum(weights)
                weights = [weight / total for weight in weights]
            else:  # as "1" is to "10": the shorter gets whatever does not go on to a longer
                weights = [math.exp(logprob) for logprob in logprobs]
                self.probabilities[ends_here] = probability * max(0.0, 1 - sum(weights))
        for (token, branch), weight in zip(branches.items(), weights, strict=True):
            yield from self._weigh((*prefix, token), branch, probability * weight)
