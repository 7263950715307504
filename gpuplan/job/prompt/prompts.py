"""From a row's cells to the tokens that the model reads."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.decoding.answer_format import AnswerFormat, build_answer_format
from gpuplan.job.decoding.reasoning import TAG
from gpuplan.job.prompt.chat_template import IMAGE_MARK, ChatTemplate, Extras
from gpuplan.job.prompt.tokenizer import Tokenizer, any_of, decode, encode_all
from gpuplan.job.prompt.vision import ImageTokenizer, PromptImages
from gpuplan.job.spec.fields import AnswerField
from gpuplan.job.spec.task import ROW_MESSAGES, Task, Turn

Cells = Mapping[str, str]
CLIP_CHARS_A_TOKEN = 6  # more than prose has
_MASK = "\U000f0000{}\U000f0001"  # private-use characters, round the number of a special token
_MASKED = re.compile(_MASK.format(r"(\d+)"))


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt that fits the model's context."""

    tokens: tuple[int, ...]
    max_new_tokens: int  # the task's, or what the context has left
    truncated: bool = False
    images: PromptImages | None = None
    continues: bool = False  # it ends inside the assistant's turn
    # Where a row has choices of its own.
    fields: tuple[AnswerField, ...] = ()
    answer_format: AnswerFormat | None = None
    continuation: tuple[int, ...] = ()  # the tokens to score
    token_types: tuple[int, ...] = ()  # for an encoder: which of a pair each token is in
    start: int = 0  # of a piece: its first character in the row's cell, or its first sample in the recording
    media: bytes = field(default=b"", repr=False)  # an image's file, or a window's samples


class Prompter:
    """Renders and tokenizes one task's prompts for one model.

    It shares the model's tokenizer, so only one thread may encode at a time. Unless the task is `raw`, a cell is
    always text: one that spells a special token is tokenized as ordinary characters. `notes` and `warnings` are
    for the user.
    """

    def __init__(
        self,
        task: Task,
        tokenizer: Tokenizer,
        context_tokens: int | None,
        vocab_size: int,
        *,
        encoder_decoder: bool = False,
        forced_start: tuple[int, ...] = (),
        date: datetime | None = None,
        thinks: bool = False,
        is_pooled: bool = False,
    ) -> None:
        """`forced_start` begins every answer of the model. `date` is what its template takes for today.

        `thinks`: the model has been seen to think, though its files do not say that it does.
        `is_pooled`: the model reads a whole text, so no turn is opened for it to write.
        """
        self.task = task
        # A row's own turns are not known yet, so the template is first tried on a user's.
        self.turns = tuple(Turn("user", turn.content) if turn.role == ROW_MESSAGES else turn for turn in task.turns)
        self.tokenizer = tokenizer
        self.context_tokens = context_tokens
        self.vocab_size = vocab_size
        self.encoder_decoder = encoder_decoder
        if task.chat and not tokenizer.chat_template:
            raise BadInput("the job says `chat: true`, but the model has no chat template. Leave `chat` out.")
        self.chat = not task.raw and task.chat is not False and bool(tokenizer.chat_template)
        self._forced_start = forced_start
        self._date = date
        self._thinks = thinks
        self._is_pooled = is_pooled
        self._row_fields: tuple[AnswerField, ...] = ()
        self._images: Callable[[str], tuple[list[int], PromptImages]] | None = None  # from the prompt's text
        self.answer_format = build_answer_format(task, task.answer_fields, tokenizer, forced_start, thinks)
        if task.template_args and not self.chat:
            raise BadInput("`template_args` are for a chat template, and this job applies none.")
        self.template = self._proven_template() if self.chat else None
        self._special_tokens = _special_tokens(tokenizer, self.answer_format)
        self._special_pattern = any_of(self._special_tokens)
        self._opening, self.closing_tokens = self._added_tokens()
        self.notes = list(self._notes())
        self.warnings = list(self._warnings())

    def prompt(self, cells: Cells, encoded: list[int] | None = None) -> Prompt:
        """Fit a row's prompt into the context, or raise `BadPrompt`. `encoded` is its result from `encode`."""
        tokens = self.encode([cells])[0] if encoded is None else encoded
        if not tokens:
            raise BadPrompt("the prompt has no tokens")
        if max(tokens) >= self.vocab_size:  # on a GPU this would be a device-side assert
            raise BadPrompt(f"the tokenizer gives token {max(tokens)}, but the model has only {self.vocab_size}")
        max_new_tokens = self.answer_format.max_tokens
        context = self.context_tokens
        if context is None:
            return self._prompt(cells, tokens, max_new_tokens, truncated=False)

        min_new_tokens = self.answer_format.min_tokens
        # Truncation leaves the answer up to half of a context that it shares with the prompt.
        reserved = max(min(max_new_tokens, context // 2), min_new_tokens)
        max_prompt_tokens = context if self.encoder_decoder else context - reserved
        truncated = self.task.too_long == "truncate" and len(tokens) > max_prompt_tokens
        if truncated:
            tokens = self._truncate(dict(self._clipped(cells)), len(tokens), max_prompt_tokens)

        answer_room = context - (1 if self.encoder_decoder else len(tokens))
        if answer_room < min_new_tokens or len(tokens) > context:
            cause = f"the prompt has {len(tokens)} tokens, and the model's context holds {context}"
            if min_new_tokens > 1:
                cause += f", of which the answer needs {min_new_tokens}"
            raise BadPrompt(f"{cause}; `too_long: truncate` cuts the longest cell")
        return self._prompt(cells, tokens, min(max_new_tokens, answer_room), truncated)

    def encode(self, rows: Sequence[Cells]) -> list[list[int]]:
        """Render and tokenize rows, with no check of their length. A batch is several times as fast as single rows."""
        if not rows:
            return []
        rows = list(map(self._clipped, rows))
        if self._images:
            return list(map(self._encode_with_images, rows))
        prompts = self._encode_batch(self._render(rows))
        if self.task.raw:
            return prompts
        for i, cells in enumerate(rows):
            if any(map(self._special_pattern.search, cells.values())):
                prompts[i] = self._encode_masked(self.text(self._masked(cells)))
        return prompts if self.chat else list(map(self.framed, prompts))

    def framed(self, tokens: list[int]) -> list[int]:
        """Add the tokenizer's own opening and closing tokens, unless the prompt spells them already."""
        framed = list(tokens)
        if tokens[: len(self._opening)] != self._opening:
            framed = self._opening + framed
        if tokens[len(tokens) - len(self.closing_tokens) :] != self.closing_tokens:
            framed += self.closing_tokens
        return framed

    def text(self, cells: Cells) -> str:
        """A row's rendered prompt, before it is tokenized, framed or truncated."""
        return self._render([cells])[0]

    @property
    def continues(self) -> bool:
        """True if the prompt ends inside the assistant's turn."""
        return not self._is_pooled and bool(self.turns) and self.turns[-1].role == "assistant"

    def spells_special_token(self, text: str) -> bool:
        return bool(self._special_pattern.search(text))

    def after_special_tokens(self, text: str) -> str:
        """What follows the last special token that the text spells."""
        return self._special_pattern.split(text)[-1]

    def with_settings(self, settings: Mapping[str, Any]) -> "Prompter":
        """A copy that makes the same prompts, with other sampling keys and another length of answer."""
        other = copy.copy(self)
        other.task = self.task.model_copy(update=settings)
        fields = other.task.answer_fields
        other.answer_format = build_answer_format(other.task, fields, self.tokenizer, self._forced_start, self._thinks)
        return other

    def with_context(self, context_tokens: int | None) -> "Prompter":
        other = copy.copy(self)
        other.context_tokens = context_tokens
        return other

    def with_turns(self, turns: Sequence[Turn], cells: Cells, template: ChatTemplate | None = None) -> "Prompter":
        """A copy for other turns, such as a row's own. `cells` are those of one such row.

        `template` is that of an earlier such copy, which spares its trial.
        """
        other = copy.copy(self)
        other.turns = tuple(turns)
        other.template = template or (other._proven_template(other._extras(cells)) if self.chat else None)
        return other

    def with_fields(self, fields: tuple[AnswerField, ...]) -> "Prompter":
        """A copy for a row's own choices."""
        other = copy.copy(self)
        other._row_fields = fields
        other.answer_format = build_answer_format(self.task, fields, self.tokenizer, self._forced_start)
        return other

    def with_images(self, image_tokenizer: ImageTokenizer, files: Sequence[bytes]) -> "Prompter":
        """A copy for a row with these images, one for each `IMAGE_MARK` in the turns."""
        other = copy.copy(self)
        encode = partial(image_tokenizer.encode, files=files, arguments=self.task.image_args)
        other._images = lru_cache(maxsize=1)(encode)  # a prompt's tokens are asked for, and then its images
        return other

    def _prompt(self, cells: Cells, tokens: list[int], max_new_tokens: int, truncated: bool) -> Prompt:
        answer_format = self.answer_format if self._row_fields else None
        images = self._processed(self._clipped(cells))[1] if self._images else None
        return Prompt(tuple(tokens), max_new_tokens, truncated, images, self.continues, self._row_fields, answer_format)

    def _notes(self) -> Iterator[str]:
        task = self.task
        if task.chat is None and not task.raw and not self.chat:
            yield (
                "The model has no chat template, so it gets each prompt as plain text. "
                "If that is what it was trained on, say `chat: false`."
            )
        if self.template and self.template.folds_system:
            yield "The model's chat template has no system role, so `system` opens the user turn."

    def _warnings(self) -> Iterator[str]:
        task = self.task
        for name in task.template_args:
            if name != "chat_template" and name not in str(self.tokenizer.chat_template):
                yield f"The model's chat template does not mention `{name}`, so that has no effect."
        if task.n > 1 and not task.temperature:
            yield f"With `temperature: 0` all {task.n} samples of a row are the same."
        if task.raw and self._opening and self.turns:
            opening = self.tokenizer.decode(self._opening)
            if opening not in self.turns[0].content.texts[0]:
                yield f"With `raw` nothing is added: the prompts should begin with {opening} themselves."

    def _added_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer adds before and after a text, such as BOS and EOS."""
        framed = self.tokenizer.encode("x")
        bare = self._encode_plain("x")
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    def _proven_template(self, extras: Extras = ()) -> ChatTemplate:
        """The chat template, once it is known to pass on every turn's text."""
        arguments = self.task.template_args
        if self.continues:
            arguments = {"add_generation_prompt": False, "continue_final_message": True} | arguments
        elif self._is_pooled:  # nothing is to follow
            arguments = {"add_generation_prompt": False} | arguments
        template = ChatTemplate(self.tokenizer, [turn.role for turn in self.turns], arguments, self._date, extras)
        template.has_images = any(IMAGE_MARK in text for turn in self.turns for text in turn.content.texts)
        for turn in template.lost_turns:
            role, content, _ = self.turns[turn]
            if content.columns or any(map(str.strip, content.texts)):
                raise BadInput(
                    f"the model's chat template leaves out the text of message {turn + 1}, the {role}'s, so the model "
                    "would never read it. Put that text into another message, or say `chat: false`."
                )
        return template

    def _render(self, rows: Sequence[Cells]) -> list[str]:
        chats = [[turn.content.render(cells) for turn in self.turns] for cells in rows]
        if not self.template:
            return list(map("\n\n".join, chats))
        return self.template.render(chats, self._extras(rows[0]))  # turns that have any come a row at a time

    def _extras(self, cells: Cells) -> Extras:
        return [json.loads(cells[turn.extra_cell]) if turn.extra_cell else {} for turn in self.turns]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Tokenize `texts`, and the turns that all begin with only once: a tokenizer restarts at a special token."""
        first = min(texts)
        last = max(texts)  # what the first and the last in sorted order begin with, all do
        cut = 0
        for match in self._special_pattern.finditer(first):
            if not last.startswith(first[: match.end()]):
                break
            cut = match.start()
        if cut and len(texts) > 2:
            pieces = [texts[0], texts[0][:cut], *(text[cut:] for text in texts)]
            whole, prefix, *suffixes = encode_all(self.tokenizer, pieces)
            if whole == prefix + suffixes[0]:  # not so where the token swallows the spaces before it
                return [prefix + suffix for suffix in suffixes]
        return encode_all(self.tokenizer, texts)

    def _encode_plain(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options))

    def _masked(self, cells: Cells) -> Cells:
        """The cells with any special token masked, so that an end-of-turn marker in a cell ends no turn."""

        def mask(match: re.Match[str]) -> str:
            return _MASK.format(self._special_tokens.index(match[0]))

        return {name: self._special_pattern.sub(mask, cell) for name, cell in cells.items()}

    def _encode_masked(self, text: str) -> list[int]:
        """Tokenize a prompt that was rendered from masked cells. Its special tokens are the template's own."""

        def unmask(match: re.Match[str]) -> str:
            index = int(match[1])
            return self._special_tokens[index] if index < len(self._special_tokens) else match[0]

        tokens = []
        for i, piece in enumerate(self._special_pattern.split(text)):
            is_text = i % 2 == 0  # the odd pieces are the template's special tokens
            tokens += self._encode_plain(_MASKED.sub(unmask, piece), split_special_tokens=is_text)
        return tokens

    def _processed(self, cells: Cells) -> tuple[list[int], PromptImages]:
        assert self._images is not None
        return self._images(self.text(self._masked(cells)))

    def _encode_with_images(self, cells: Cells) -> list[int]:
        tokens, _ = self._processed(cells)
        if any(map(self._special_pattern.search, cells.values())):
            return self._encode_masked(decode(self.tokenizer, tokens))
        return tokens

    @property
    def _text_columns(self) -> list[str]:
        return list(dict.fromkeys(column for turn in self.turns for column in turn.content.columns))

    def _clipped(self, cells: Cells) -> Cells:
        """Under `too_long: truncate`, cut a huge cell to a start that overflows the context by itself."""
        context = self.context_tokens
        if self.task.too_long != "truncate" or context is None:
            return cells
        clipped = dict(cells)
        for name in self._text_columns:
            cell = cells[name]
            length = CLIP_CHARS_A_TOKEN * context
            while 2 * length < len(cell) and len(self._encode_plain(cell[:length])) <= context:
                length *= 2
            if 2 * length < len(cell):
                clipped[name] = cell[:length]
        return clipped

    def _truncate(self, cells: dict[str, str], num_tokens: int, max_tokens: int) -> list[int]:
        """Cut the end off the longest cell until the prompt fits. The instructions stay whole."""
        names = self._text_columns
        while any(cells[name] for name in names):
            lengths = {name: len(self._encode_plain(cells[name])) for name in names}
            name = max(names, key=lambda name: (lengths[name], len(cells[name])))
            num_uses = sum(turn.content.columns.count(name) for turn in self.turns)
            excess = max(1, (num_tokens - max_tokens) // num_uses)
            kept_tokens = max(lengths[name] - excess, lengths[name] // 2)  # at most half goes, as another may be longer
            kept_chars = len(cells[name]) * kept_tokens // max(1, lengths[name])
            cells[name] = cells[name][:kept_chars]
            tokens = self.encode([cells])[0]
            num_tokens = len(tokens)
            if num_tokens <= max_tokens:
                return tokens
        raise BadPrompt(f"the instructions alone have {num_tokens} tokens, and there is room for {max_tokens}")


def _special_tokens(tokenizer: Tokenizer, answer_format: AnswerFormat) -> list[str]:
    """The tokens that a cell must not produce."""
    names = set(tokenizer.all_special_tokens)
    marks = TAG.findall(answer_format.thinking.format.text) if answer_format.thinking else []
    for token in tokenizer.added_tokens_decoder.values():
        if token.special or token.content in marks:
            names.add(token.content)
    return sorted(filter(str.strip, names))
