"""The shape of an answer, in tokens: thinking first, if the model does that, and then any fields."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.job.fields import AnswerField
from gpuplan.job.spec import Task

Tokens = tuple[int, ...]
THINKING_TOKENS = 1024
OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class FieldFormat:
    """One field. Its `lead` is fed in; then one of `options` follows, or else free text."""

    lead: Tokens
    options: tuple[Tokens, ...] = ()
    text_tokens: int = 0

    @property
    def max_tokens(self) -> int:
        return len(self.lead) + max(map(len, self.options), default=self.text_tokens)


@dataclass(frozen=True)
class Thinking:
    open: int
    close: int
    budget: int
    cut: Tokens  # fed in when the budget runs out; it ends with `close`
    after: Tokens  # fed in between the thinking and the fields


@dataclass(frozen=True)
class AnswerFormat:
    answer_tokens: int
    blanks: tuple[FieldFormat, ...] = ()
    thinking: Thinking | None = None
    line_ends: frozenset[int] = frozenset()  # tokens that end a text field
    spaces: frozenset[int] = frozenset()  # and those that may not begin one

    @property
    def frame_tokens(self) -> int:
        """That thinking takes even with no budget at all."""
        return 1 + len(self.thinking.cut) + len(self.thinking.after) if self.thinking else 0

    @property
    def min_tokens(self) -> int:
        return self.frame_tokens + (self.answer_tokens if self.blanks else 1)

    @property
    def max_tokens(self) -> int:
        return self.frame_tokens + self.answer_tokens + (self.thinking.budget if self.thinking else 0)


def build_form(task: Task, tokenizer: Any) -> AnswerFormat:
    fields = task.answer_fields
    blanks = tuple(_blank(tokenizer, field, first=at == 0) for at, field in enumerate(fields))
    line_ends, spaces = _breaks(tokenizer) if any(field.kind == "text" for field in fields) else (frozenset(),) * 2
    answer_tokens = sum(blank.max_tokens for blank in blanks) or task.max_new_tokens
    return AnswerFormat(answer_tokens, blanks, _thinking(task, tokenizer), line_ends, spaces)


def _blank(tokenizer: Any, field: AnswerField, first: bool) -> FieldFormat:
    """Each line is tokenized whole, since a tokenizer may join a value to what comes before it."""
    context, lead = ("\n", f"{field.name}:") if first else ("1", f"\n{field.name}:")
    if field.kind == "text":
        return FieldFormat(_following(tokenizer, context, lead), text_tokens=field.max_tokens)
    lines = [_following(tokenizer, context, f"{lead} {option}") for option in field.options]
    if len(set(lines)) < len(lines):
        raise BadInput(f"the model's tokenizer cannot tell the choices of `{field.name}` apart. Reword them.")
    shared = shared_length(lines)
    return FieldFormat(lines[0][:shared], tuple(line[shared:] for line in lines))


def shared_length(sequences: Sequence[Tokens]) -> int:
    """Of the start that all have. What the first and the last in sorted order share, all share."""
    first, last = min(sequences), max(sequences)
    return next((at for at, token in enumerate(first) if token != last[at]), len(first))


def _following(tokenizer: Any, context: str, text: str) -> Tokens:
    """The tokens of `text` in the middle of a document: alone, some tokenizers would put a space before it."""
    before, both, alone = (
        tuple(tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True))
        for piece in (context, context + text, text)
    )
    return both[len(before) :] if both[: len(before)] == before else alone


@functools.lru_cache(maxsize=1)
def _breaks(tokenizer: Any) -> tuple[frozenset[int], frozenset[int]]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    return (
        frozenset(token for token, text in enumerate(texts) if "\n" in text or "\r" in text),
        frozenset(token for token, text in enumerate(texts) if not text.strip()),
    )


def _thinking(task: Task, tokenizer: Any) -> Thinking | None:
    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
    if OPEN not in added or CLOSE not in added:
        if task.thinking_budget:
            raise BadInput(f"`thinking_budget` is for reasoning models, and this one has no {OPEN} token.")
        return None
    budget = THINKING_TOKENS if task.thinking_budget is None else task.thinking_budget
    cut = (*_following(tokenizer, "1", "\n"), added[CLOSE])
    return Thinking(added[OPEN], added[CLOSE], budget, cut, _following(tokenizer, "1", "\n\n"))
