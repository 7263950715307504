"""Follow a reasoning model from the start of its reply to the start of its answer, within the thinking budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from gpuplan.job.decoding.answer_format import AnswerFormat, Thinking
from gpuplan.job.decoding.detokenizer import Detokenizer, TextStream
from gpuplan.job.decoding.reasoning import Mark
from gpuplan.job.prompt.tokenizer import Tokenizer, decode
from gpuplan.launcher.engine.decoding.decode_state import DecodeState, Script, sample_token
from gpuplan.launcher.request import GenerateRequest, Preamble

MAX_MARK_TOKENS = 96  # a tokenizer with no tokens for a mark may spell it a byte at a time
MAX_MARK_CHARS = 128
OPENED_WITHIN_TOKENS = 4  # of a prompt's end, where a few words may follow the token that opens the thinking


@dataclass(frozen=True)
class _Written:
    """What a model wrote where a mark could come."""

    mark: Mark | None
    tokens: list[int]  # all but the last are in the state already
    overrun: str = ""  # the last token's text beyond the mark


class Thinker:
    """One request's thinking. The model writes the marks itself, unless the budget or the fields force them."""

    def __init__(self, state: DecodeState, answer_format: AnswerFormat, tokenizer: Tokenizer) -> None:
        assert answer_format.thinking is not None
        assert isinstance(state.request, GenerateRequest)
        self._state = state
        self._answer_format = answer_format
        self._thinking: Thinking = answer_format.thinking
        self._format = answer_format.thinking.format
        self._tokenizer = tokenizer
        self._bans = state.request.bans
        self._stop_token_ids = state.request.stop_token_ids
        self._thoughts: list[str] = []
        self._num_thinking_tokens = 0
        self._overlap_chars = 0
        self._is_cut = False
        self._may_close_unopened = False

        request = state.request
        room = request.max_new_tokens - answer_format.frame_tokens
        answer_tokens = (
            answer_format.answer_tokens
            if answer_format.fields
            else min(answer_format.answer_tokens, math.ceil(room / 2))
        )
        self._budget = min(self._thinking.budget, room - answer_tokens)
        # Beyond this length there would be no room to close the thinking and answer.
        self._max_length = request.max_tokens - answer_tokens - len(self._thinking.cut) - len(self._thinking.after)

    def think(self) -> Script[list[int]]:
        """Run until the answer begins. Return its first tokens, if those had to be sampled to know.

        All but the last of them are in the state already.
        """
        format = self._format
        in_prompt = self._mark_that_ends_the_prompt()
        if in_prompt is not None and in_prompt is (format.answer_open or format.close):
            return []
        opened = None
        if in_prompt is format.open or regex.fullmatch(format.open.pattern, ""):
            opened = _Written(format.open, [])
        while True:
            if opened is None:
                written = yield from self._read_mark()
                if written.mark is not format.open:
                    return self._begin_answer(written)
                if len(self._state.tokens) + 1 > self._max_length:
                    self._is_cut = self._thinking.budget > 0
                    self._replace(written, self._thinking.after if self._thoughts else self._empty_thinking)
                    return []
                self._state.append(written.tokens[-1])
                opened = written
            closed = yield from self._think_once(opened)
            opened = None
            if closed is None:
                self._is_cut = self._thinking.budget > 0  # a budget of 0 switches it off
                self._state.extend((*self._thinking.cut, *self._thinking.after))
                return []
            if self._answer_format.is_constrained:
                self._state.extend((closed.tokens[-1], *self._after(closed.overrun)))
                return []
            if format.answer_open is None or closed.overrun.strip():
                return self._begin_answer(closed)
            self._state.append(closed.tokens[-1])

    def closes_late(self, token: int, answer_start: int) -> bool:
        """True if the answer's last `token` shows it to be thinking, which the model has closed but never opened."""
        if not self._may_close_unopened or token not in self._thinking.close_tokens:
            return False
        self._may_close_unopened = False
        thought = self._state.tokens[answer_start:-1]
        if self._thinking.open[0] in thought:  # then it quotes both marks
            return False
        self._add_thought(thought)
        return True

    def preamble(self, answer_start: int) -> Preamble:
        tokens = tuple(self._state.tokens[len(self._state.request.prompt) : answer_start])
        thinking = "\n\n".join(filter(None, self._thoughts))
        return Preamble(tokens, thinking, self._num_thinking_tokens, self._overlap_chars, self._is_cut)

    @property
    def _empty_thinking(self) -> tuple[int, ...]:
        return (*self._thinking.open, *self._thinking.cut, *self._thinking.after)

    def _mark_that_ends_the_prompt(self) -> Mark | None:
        """A template may end by opening the thinking, or by closing it or opening the answer to switch it off."""
        format, thinking = self._format, self._thinking
        tail = self._state.request.prompt[-MAX_MARK_TOKENS:]
        text = decode(self._tokenizer, tail).rstrip()
        for mark in (format.answer_open, format.close, format.open):
            if mark and mark.text and regex.search(rf"(?:{mark.pattern})\s*$", f"{text}\n"):
                return mark
        for token in reversed(tail[-OPENED_WITHIN_TOKENS:]):
            if token in thinking.close_tokens:
                return format.close
            if thinking.close_tokens and (token,) == thinking.open:
                return format.open
        return None

    def _read_mark(self) -> Script[_Written]:
        """Sample for as long as the text could become the mark that opens the thinking, or the answer."""
        format = self._format
        between = Mark.literal(format.between).pattern
        patterns = {
            mark: regex.compile(rf"\s*(?:{between})?\s*(?:{mark.pattern})", regex.DOTALL)
            for mark in (format.call_open, format.answer_open, format.open if format.open.text else None)
            if mark
        }
        stream = TextStream(self._tokenizer, spell_special=True)
        text = ""
        tokens: list[int] = []
        while True:
            is_first = len(self._state.tokens) == len(self._state.request.prompt)
            token = yield from sample_token(self._bans.always + (self._bans.at_start if is_first else ()))
            tokens.append(token)
            text += stream.feed([token])
            matches = {mark: pattern.match(text, partial=True) for mark, pattern in patterns.items()}
            for mark, match in matches.items():
                if match and not match.partial and mark is format.call_open:  # it is the answer's first words
                    return _Written(None, tokens)
                if match and not match.partial:
                    return _Written(mark, tokens, text[match.end() :])
            has_room = len(tokens) < MAX_MARK_TOKENS and len(self._state.tokens) + 2 < self._state.request.max_tokens
            if not (any(matches.values()) and has_room):
                return _Written(None, tokens)
            self._state.append(token)

    def _think_once(self, opened: _Written) -> Script[_Written | None]:
        """Sample one stretch of thinking. Return its closing mark, or None if the budget ran out first."""
        state, thinking = self._state, self._thinking
        frame = (*thinking.cut, *thinking.after)
        banned = [*self._bans.always, *(token for token in self._stop_token_ids if token not in frame)]
        # Where the marks are tokens, thinking that only spells one does not end. Unless it was opened by spelling.
        is_spelled = bool(opened.tokens) and thinking.open[0] not in opened.tokens and len(thinking.open) == 1
        stream = TextStream(self._tokenizer, spell_special=True) if is_spelled or not thinking.close_tokens else None
        close = regex.compile(self._format.close.pattern, regex.DOTALL)
        text = opened.overrun
        start = len(state.tokens)
        num_allowed = min(self._budget - self._num_thinking_tokens, self._max_length - start)
        for _ in range(num_allowed):
            token = yield from sample_token(banned)
            if token in thinking.close_tokens:
                self._add_thought(state.tokens[start:], opened.overrun)
                return _Written(self._format.close, [token])
            if stream:
                text += stream.feed([token])
                if match := close.search(text, max(0, len(text) - MAX_MARK_CHARS)):
                    self._thoughts.append(self._without_opening(text[: match.start()]))
                    self._num_thinking_tokens += len(state.tokens) - start
                    return _Written(self._format.close, [token], text[match.end() :])
            state.append(token)
        self._add_thought(state.tokens[start:], opened.overrun)
        return None

    def _add_thought(self, tokens: Sequence[int], first_words: str = "") -> None:
        self._thoughts.append(self._without_opening(first_words + Detokenizer(self._tokenizer).finish(tokens)))
        self._num_thinking_tokens += len(tokens)

    def _without_opening(self, thought: str) -> str:
        """A model may write the opening mark although the template has."""
        return regex.sub(rf"^\s*(?:{self._format.open.pattern})", "", thought, count=1).strip()

    def _begin_answer(self, written: _Written) -> list[int]:
        """Go on from the mark before the answer, or from text that was no mark. Returns as `think` does."""
        if self._answer_format.is_constrained:
            self._replace(written, self._thinking.direct)
            return []
        if written.mark is None:
            self._may_close_unopened = not self._thoughts and self._format.answer_open is None
            return written.tokens
        if written.overrun.strip():  # one token ends the mark and begins the answer
            self._overlap_chars = len(Detokenizer(self._tokenizer).finish(written.tokens[-1:])) - len(written.overrun)
            return written.tokens[-1:]
        self._state.append(written.tokens[-1])
        return []

    def _after(self, overrun: str) -> tuple[int, ...]:
        """What is forced between a closing mark and the fields. The mark's token may hold the line breaks already."""
        is_written = overrun.startswith("\n") and self._format.answer_open is None
        return () if is_written else self._thinking.after

    def _replace(self, written: _Written, tokens: Sequence[int]) -> None:
        self._state.replace_from(len(self._state.tokens) - len(written.tokens) + 1, tokens)
