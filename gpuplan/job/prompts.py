"""From a row's cells to the tokens that the model reads."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gpuplan.errors import BadInput, first_line
from gpuplan.job.answer_format import CLOSE, OPEN, build_form
from gpuplan.job.spec import Task
from gpuplan.job.tokenizer import encode_all

Cells = Mapping[str, str]
_MASK = "\U000f0000{}\U000f0001"  # private-use characters, round the number of a special token
_MASKED = re.compile(_MASK.format(r"(\d+)"))


class BadPrompt(Exception):
    """This row cannot be asked. The others can."""


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    max_new_tokens: int  # the task's, or what the context has left
    truncated: bool = False


class Prompter:
    def __init__(
        self, task: Task, tokenizer: Any, context_tokens: int | None, vocab_size: int, encoder_decoder: bool = False
    ) -> None:
        self.task, self.tokenizer, self.turns = task, tokenizer, task.turns
        self.context_tokens, self.vocab_size, self.encoder_decoder = (context_tokens, vocab_size, encoder_decoder)
        if task.chat and not tokenizer.chat_template:
            raise BadInput("the job says `chat: true`, but the model has no chat template. Leave `chat` out.")
        self.chat = not task.raw and task.chat is not False and bool(tokenizer.chat_template)
        self.notes: list[str] = []
        self.form = build_form(task, tokenizer)
        if task.template_args and not self.chat:
            raise BadInput("`template_args` are for a chat template, and this job applies none.")
        for name in task.template_args:
            if name not in str(tokenizer.chat_template):
                self.notes.append(f"The model's chat template does not mention `{name}`, so that has no effect.")
        if task.n > 1 and not task.temperature:
            self.notes.append(f"With `temperature: 0` all {task.n} samples of a row are the same.")
        self._fold_system = self.chat and not self._template_takes_system()
        if self._fold_system:
            self.notes.append("The model's chat template has no system role, so `system` opens the user turn.")
        added = tokenizer.added_tokens_decoder.values()
        names = {
            *tokenizer.all_special_tokens,
            *(token.content for token in added if token.special or token.content in (OPEN, CLOSE)),
        }
        self._specials = sorted(filter(str.strip, names), key=lambda name: (-len(name), name))
        self._special = re.compile("(" + ("|".join(map(re.escape, self._specials)) or "(?!)") + ")")
        framed, bare = tokenizer.encode("x"), self._plain("x")
        at = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
        self._frame = framed[:at], framed[at + len(bare) :]
        if task.raw and at and self.turns and (start := tokenizer.decode(framed[:at])) not in self.turns[0][1].texts[0]:
            self.notes.append(f"With `raw` nothing is added: the prompts should begin with {start} themselves.")

    def prompt(self, cells: Cells, encoded: list[int] | None = None) -> Prompt:
        tokens = self.encode([cells])[0] if encoded is None else encoded
        wanted, context = self.form.max_tokens, self.context_tokens
        if not tokens:
            raise BadPrompt("the prompt has no tokens")
        if max(tokens) >= self.vocab_size:  # on a GPU this would be a device-side assert
            raise BadPrompt(f"the tokenizer gives token {max(tokens)}, but the model has only {self.vocab_size}")
        if context is None:
            return Prompt(tuple(tokens), wanted)
        least = self.form.min_tokens
        room = context if self.encoder_decoder else context - max(min(wanted, context // 2), least)
        truncated = self.task.too_long == "truncate" and len(tokens) > room
        if truncated:
            tokens = self._truncated(dict(cells), len(tokens) - room, room)
        left = context - (1 if self.encoder_decoder else len(tokens))
        if left < least or len(tokens) > context:
            raise BadPrompt(
                f"the prompt has {len(tokens)} tokens, and the model's context holds {context}"
                + f", of which the answer needs {least}" * (least > 1)
                + "; `too_long: truncate` cuts the longest cell"
            )
        return Prompt(tuple(tokens), min(wanted, left), truncated)

    def with_settings(self, settings: Mapping[str, Any]) -> "Prompter":
        """The same prompts, with other sampling keys and another length of answer."""
        other = copy.copy(self)
        other.task = self.task.model_copy(update=settings)
        other.form = build_form(other.task, self.tokenizer)
        return other

    def shown(self, cells: Cells) -> str:
        """Exactly what the model reads, special tokens included."""
        return str(self.tokenizer.decode(list(self.prompt(cells).tokens), clean_up_tokenization_spaces=False))

    def text(self, cells: Cells) -> str:
        return self._texts([cells])[0]

    def _texts(self, rows: Sequence[Cells]) -> list[str]:
        chats = [[{"role": role, "content": t.render(cells)} for role, t in self.turns] for cells in rows]
        if not self.chat:
            return ["\n\n".join(message["content"] for message in messages) for messages in chats]
        if self._fold_system:
            chats = [
                [first | {"content": f"{system['content'].rstrip()}\n\n{first['content']}"}, *rest]
                for system, first, *rest in chats
            ]
        try:
            return self._templated(chats)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadInput(f"the model's chat template refuses these messages: {first_line(error)}") from None

    def _templated(self, chats: list[list[dict[str, str]]]) -> list[str]:
        arguments = {"add_generation_prompt": True, **self.task.template_args, "tokenize": False}
        return list(self.tokenizer.apply_chat_template(chats, **arguments))

    def _template_takes_system(self) -> bool:
        """Some templates raise at a system message, and some drop it in silence."""
        if not self.turns or self.turns[0][0] != "system":
            return True
        mark = _MASK.format(0)
        try:
            return mark in self._templated([[{"role": "system", "content": mark}, {"role": "user", "content": "x"}]])[0]
        except Exception:
            return False

    def encode(self, rows: Sequence[Cells]) -> list[list[int]]:
        """Many at once is several times as quick."""
        if not rows:
            return []
        encoded = self._encoded(self._texts(rows))
        if self.task.raw:
            return encoded
        prompts = [
            self._with_cells_as_text(cells) if any(map(self._special.search, cells.values())) else tokens
            for cells, tokens in zip(rows, encoded, strict=True)
        ]
        return prompts if self.chat else list(map(self.framed, prompts))

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        """The turns that all begin with are tokenized once: a tokenizer starts afresh at a special token."""
        least, most = min(texts), max(texts)  # what these two begin with, all do
        marks = takewhile(lambda mark: most.startswith(least[: mark.end()]), self._special.finditer(least))
        if len(texts) > 2 and (cut := max((mark.start() for mark in marks), default=0)):
            whole, head, *rests = encode_all(self.tokenizer, [texts[0], texts[0][:cut], *(t[cut:] for t in texts)])
            if whole == head + rests[0]:  # not so where the token swallows the spaces before it
                return [head + rest for rest in rests]
        return encode_all(self.tokenizer, texts)

    def _plain(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options))

    def framed(self, tokens: list[int]) -> list[int]:
        """With the tokenizer's own opening and closing tokens, unless the prompt spells them already."""
        opening, closing = self._frame
        opened, closed = tokens[: len(opening)] == opening, tokens[len(tokens) - len(closing) :] == closing
        return [*(() if opened else opening), *tokens, *(() if closed else closing)]

    def _with_cells_as_text(self, cells: Cells) -> list[int]:
        """A cell that spells an end-of-turn marker must not end the turn."""

        def mask(match: re.Match[str]) -> str:
            return _MASK.format(self._specials.index(match[0]))

        def unmask(match: re.Match[str]) -> str:
            return self._specials[int(match[1])] if int(match[1]) < len(self._specials) else match[0]

        pieces = self._special.split(self.text({name: self._special.sub(mask, cell) for name, cell in cells.items()}))
        return [
            token
            for at, piece in enumerate(pieces)  # the odd ones are the template's own special tokens
            for token in self._plain(_MASKED.sub(unmask, piece), split_special_tokens=at % 2 == 0)
        ]

    def _truncated(self, cells: dict[str, str], excess: int, room: int) -> list[int]:
        """Cut the end off the longest cell until the prompt fits. The instructions stay whole."""
        while any(cells.values()):
            lengths = {name: len(self._plain(cell)) for name, cell in cells.items()}
            name = max(cells, key=lambda name: (lengths[name], len(cells[name])))
            uses = sum(template.columns.count(name) for _, template in self.turns)
            keep = max(lengths[name] - max(1, excess // uses), lengths[name] // 2)
            cells[name] = cells[name][: len(cells[name]) * keep // max(1, lengths[name])]
            tokens = self.encode([cells])[0]
            if (excess := len(tokens) - room) <= 0:
                return tokens
        raise BadPrompt(f"the instructions alone have {room + excess} tokens, and there is room for {room}")
