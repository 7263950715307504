"""The structure of an answer in tokens, for constrained decoding: any thinking, then fields or a schema."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuplan.errors import BadInput
from gpuplan.job.decoding.grammar import check_grammar
from gpuplan.job.decoding.reasoning import THINK, ReasoningFormat, find_reasoning_format
from gpuplan.job.prompt.tokenizer import Tokenizer, Tokens, any_of
from gpuplan.job.spec.fields import AnswerField
from gpuplan.job.spec.schema import json_grammar
from gpuplan.job.spec.task import Task

DEFAULT_THINKING_BUDGET = 1024


@dataclass(frozen=True)
class FieldFormat:
    """One field. `lead` is forced; then the model picks one of `options`, or writes up to `text_tokens`."""

    lead: Tokens
    options: tuple[Tokens, ...] = ()
    text_tokens: int = 0
    grammar: str = ""  # of a number; with none, what it writes is a line of text
    digits: Tokens = ()  # where the options are integers: the tokens that would go on with one

    @property
    def max_tokens(self) -> int:
        return len(self.lead) + max(map(len, self.options), default=self.text_tokens) + bool(self.digits)


@dataclass(frozen=True)
class Thinking:
    """A reasoning model's marks, and how many tokens it may spend between them."""

    format: ReasoningFormat
    budget: int
    open: Tokens
    close_tokens: frozenset[int]  # those that are a whole closing mark; none where it is spelled as text
    cut: Tokens  # the closing mark, forced when the budget runs out
    after: Tokens  # forced between the thinking and the answer
    direct: Tokens  # forced before fields that no thinking precedes


@dataclass(frozen=True)
class AnswerFormat:
    """All that the engine needs to constrain one task's answers."""

    answer_tokens: int  # the most that the answer takes, without its thinking
    fields: tuple[FieldFormat, ...] = ()  # one for each field
    thinking: Thinking | None = None
    line_ends: frozenset[int] = frozenset()  # tokens that end a text field
    spaces: frozenset[int] = frozenset()  # tokens that may not begin one
    grammar: str = ""  # of a schema

    @property
    def is_constrained(self) -> bool:
        """False if the answer is free text."""
        return bool(self.fields or self.grammar)

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar) or any(field.grammar for field in self.fields)

    @property
    def stops(self) -> tuple[str, ...]:
        """The mark that closes the answer, if there is one. It ends the answer as a stop string does."""
        close = self.thinking.format.answer_close if self.thinking else ""
        return (close,) if close else ()

    @property
    def frame_tokens(self) -> int:
        """Tokens used by the marks round the thinking, even with a budget of 0."""
        if not self.thinking:
            return 0
        return len(self.thinking.open) + len(self.thinking.cut) + len(self.thinking.after)

    @property
    def min_tokens(self) -> int:
        """The room that an answer needs: all its fields, or one token of free text."""
        return self.frame_tokens + (self.answer_tokens if self.fields else 1)

    @property
    def max_tokens(self) -> int:
        """The most that an answer can take, thinking included."""
        thinking_budget = self.thinking.budget if self.thinking else 0
        return self.frame_tokens + thinking_budget + self.answer_tokens


def build_answer_format(
    task: Task, fields: Sequence[AnswerField], tokenizer: Tokenizer, forced_start: Tokens = (), thinks: bool = False
) -> AnswerFormat:
    """Tokenize a task's fields and thinking marks. `forced_start` is what every answer of the model begins with.

    `thinks`: the model has been seen to think, though its files do not say that it does.
    """
    grammar = ""
    if task.schema is not None:
        if forced_start:
            raise BadInput("this model begins every answer with a fixed token, so it cannot follow a `schema`.")
        grammar = json_grammar(task.schema)
        check_grammar(grammar, tokenizer, "the `schema`")
    formats = tuple(_field_format(tokenizer, field, is_first=i == 0) for i, field in enumerate(fields))
    if formats:
        formats = (replace(formats[0], lead=forced_start + formats[0].lead), *formats[1:])
    line_ends: frozenset[int] = frozenset()
    spaces: frozenset[int] = frozenset()
    if any(field.kind == "text" for field in fields):
        line_ends, spaces = _line_end_and_space_tokens(tokenizer)
    return AnswerFormat(
        answer_tokens=sum(field.max_tokens for field in formats) or task.max_new_tokens,
        fields=formats,
        thinking=_thinking(task, tokenizer, thinks and not (formats or grammar)) if task.generates else None,
        line_ends=line_ends,
        spaces=spaces,
        grammar=grammar,
    )


@functools.lru_cache(maxsize=256)
def _field_format(tokenizer: Tokenizer, field: AnswerField, is_first: bool) -> FieldFormat:
    """Tokenize a field. Each option's line is tokenized whole, since a value may merge with what precedes it."""
    if is_first:
        context = "\n"
        lead = f"{field.name}:"
    else:
        context = "1"  # stands for the previous field's value
        lead = f"\n{field.name}:"
    if field.kind == "text":
        return FieldFormat(encode_after(tokenizer, context, lead), text_tokens=field.max_tokens)
    if field.kind == "number":
        check_grammar(field.number_grammar, tokenizer, f"the field `{field.name}`")
        return FieldFormat(encode_after(tokenizer, context, lead), (), field.max_tokens, field.number_grammar)
    options = (" ".join(option.split()) for option in field.options) if field.templates else field.options
    lines = [encode_after(tokenizer, context, f"{lead} {option}") for option in options]
    if len(set(lines)) < len(lines):
        raise BadInput(f"the model's tokenizer cannot tell the choices of `{field.name}` apart. Reword them.")
    prefix_length = shared_length(lines)
    digits = _digit_tokens(tokenizer) if field.kind == "integer" else ()
    return FieldFormat(lines[0][:prefix_length], tuple(line[prefix_length:] for line in lines), digits=digits)


def _digit_tokens(tokenizer: Tokenizer) -> Tokens:
    """The tokens of each digit, and of the commonest runs of them."""
    tokens = tokenizer.convert_tokens_to_ids([*"0123456789", "00", "000", "50", "500"])
    return tuple(sorted(set(tokens) - {None, tokenizer.unk_token_id}))


def shared_length(sequences: Sequence[Tokens] | Sequence[bytes]) -> int:
    """The length of the prefix that all `sequences` share, which is that of the first and last in sorted order."""
    first = min(sequences)
    last = max(sequences)
    return next((i for i, token in enumerate(first) if token != last[i]), len(first))


def encode_after(tokenizer: Tokenizer, context: str, text: str) -> Tokens:
    """Tokenize `text` as it follows `context`. Alone, some tokenizers would put a space before it."""
    before, both, alone = (
        tuple(tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True))
        for piece in (context, context + text, text)
    )
    return both[len(before) :] if both[: len(before)] == before else alone


@functools.lru_cache(maxsize=1)
def _line_end_and_space_tokens(tokenizer: Tokenizer) -> tuple[frozenset[int], frozenset[int]]:
    """The tokens that hold a line break, and those that are only white space. It decodes the whole vocabulary."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    return (
        frozenset(token for token, text in enumerate(texts) if "\n" in text or "\r" in text),
        frozenset(token for token, text in enumerate(texts) if not text.strip()),
    )


def _thinking(task: Task, tokenizer: Tokenizer, thinks: bool) -> Thinking | None:
    """The task's thinking, or None if nothing says that the model has any."""
    format = find_reasoning_format(tokenizer) or (THINK if task.thinking_budget or thinks else None)
    if format is None:
        return None
    budget = DEFAULT_THINKING_BUDGET if task.thinking_budget is None else task.thinking_budget
    return replace(_tokenized_marks(tokenizer, format), budget=budget)


@functools.lru_cache(maxsize=4)
def _tokenized_marks(tokenizer: Tokenizer, format: ReasoningFormat) -> Thinking:
    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    added_pattern = any_of(name for name in added if name in format.text)

    def encode(text: str) -> Tokens:
        tokens: list[int] = []
        for piece in filter(None, added_pattern.split(text)):
            tokens += [added[piece]] if piece in added else encode_after(tokenizer, "1", piece)
        return tuple(tokens)

    answer_open = format.answer_open.text if format.answer_open else ""
    return Thinking(
        format=format,
        budget=0,
        open=encode(format.open.text),
        close_tokens=frozenset(id for name, id in added.items() if re.fullmatch(format.close.pattern, name)),
        cut=encode(format.close.text),
        after=encode(format.between + answer_open),
        direct=encode(answer_open),
    )
