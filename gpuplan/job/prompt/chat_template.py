"""Applying a model's chat template, in the shape of messages that it reads."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from gpuplan.errors import BadInput, first_line
from gpuplan.job.decoding.reasoning import TAG
from gpuplan.job.prompt.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

IMAGE_MARK = "\ufdd0"  # in a turn's text, where an image goes; Unicode keeps it for a program's own use
_PROBE = "7350419{:04}"  # digits come through a template's filters as they are
_PRINTED_PARTS = "'type': 'text'"  # what a template for strings makes of a list of parts
# transformers passes only plain data to a template, so its clock is replaced by a macro.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code in pinned_date %}{% set now.text = now.text.replace(code, pinned_date[code]) %}{% endfor %}"
    "{{ now.text }}{% endmacro %}\n"
)
_DATE_LETTERS = "aAbBcCdDefFGhHIjmMpRSTuUVwWxXyYzZ"


Extras = Sequence[Mapping[str, Any]]  # each turn's other keys, such as `tool_calls`; empty if none has any


class ChatTemplate:
    """Renders chats that have the given roles.

    A template reads a message's content as a string or as a list of typed parts, and given the other it may write an
    empty turn. So each role's shape is found by trial. `lost_turns` are those whose text appears in neither.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        roles: Sequence[str],
        arguments: Mapping[str, Any],
        date: datetime | None,
        extras: Extras = (),
    ) -> None:
        """`date` is what the template takes for the present. None is the time of each rendering.

        `extras` are those of one such chat, for the trial: a template may refuse a tool's turn that has no call.
        """
        self._trial_extras = extras
        self._tokenizer = tokenizer
        self._roles = roles
        self._arguments = {"add_generation_prompt": True, **arguments, "tokenize": False}
        templates = tokenizer.chat_template
        if isinstance(templates, dict) and "default" not in templates and "chat_template" not in arguments:
            raise BadInput(
                f"the model has no default chat template, only {', '.join(sorted(templates))}. "
                f"Choose one, as in `template_args: {{chat_template: {min(templates)}}}`."
            )
        source = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        if date and "strftime_now" in source:
            codes = (f"%{flag}{letter}" for letter in _DATE_LETTERS for flag in ("", "-"))
            pinned_date = {code: date.strftime(code) for code in codes}
            self._arguments |= {"chat_template": _PINNED_CLOCK + source, "pinned_date": pinned_date}
        self.has_images = False  # its turns' `IMAGE_MARK`s stand for images
        self.folds_system = False  # the system message opens the turn after it
        self._roles_in_parts: tuple[str, ...] = ()
        self.lost_turns = self._choose_shape() if roles else []

    def render(self, chats: Sequence[Sequence[str]], extras: Extras = ()) -> list[str]:
        """Each chat's prompt, from the texts of its turns."""
        conversations = [self._messages(texts, extras) for texts in chats]
        try:
            return list(self._tokenizer.apply_chat_template(conversations, **self._arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadInput(f"the model's chat template refuses these messages: {first_line(error)}") from None

    def turn_end(self) -> int | None:
        """The added token with which the template ends the assistant's turn, if it has one."""
        answer = _PROBE.format(1)
        messages = [self._message("user", "x"), self._message("assistant", answer)]
        try:
            whole_turn = {"add_generation_prompt": False, "continue_final_message": False}
            text = self._tokenizer.apply_chat_template(messages, **self._arguments | whole_turn)
        except Exception as error:
            logger.debug("the chat template raises %s at an assistant's message", type(error).__name__)
            return None
        rest = str(text).partition(answer)[2].lstrip()
        added = self._tokenizer.added_tokens_decoder.items()
        marks = {id: token.content for id, token in added if token.special or TAG.fullmatch(token.content)}
        return next((id for id, mark in marks.items() if rest.startswith(mark)), None)

    def _choose_shape(self) -> list[int]:
        """Settle on the plainest shape that loses the fewest turns, and return those."""
        roles = list(dict.fromkeys(self._roles))
        subsets = [subset for size in range(len(roles) + 1) for subset in itertools.combinations(roles, size)]
        may_fold = self._roles[0] == "system" and len(self._roles) > 1
        outcomes = {}
        refusals = []
        for shape in itertools.product((False, True) if may_fold else (False,), subsets):
            self.folds_system, self._roles_in_parts = shape
            try:
                outcomes[shape] = self._probe()
            except BadInput as refusal:
                refusals.append(refusal)
            if outcomes.get(shape) == []:
                break
        if not outcomes or (refusals and min(map(len, outcomes.values())) == len(self._roles)):
            raise refusals[0]
        best = min(outcomes, key=lambda shape: len(outcomes[shape]))
        self.folds_system, self._roles_in_parts = best
        return outcomes[best]

    def _probe(self) -> list[int]:
        """The turns whose text does not reach the prompt in the present shape."""
        texts = [_PROBE.format(turn) for turn in range(len(self._roles))]
        (prompt,) = self.render([texts], self._trial_extras)
        is_garbled = bool(self._roles_in_parts) and _PRINTED_PARTS in prompt
        return [turn for turn, text in enumerate(texts) if is_garbled or text not in prompt]

    def _messages(self, texts: Sequence[str], extras: Extras) -> list[dict[str, Any]]:
        roles = self._roles
        if self.folds_system:
            system, first, *rest = texts
            texts = [f"{system.rstrip()}\n\n{first}", *rest]
            roles = roles[1:]
            extras = extras[1:]
        messages = list(map(self._message, roles, texts))
        for message, extra in zip(messages, extras, strict=False):
            message.update(extra)
        return messages

    def _message(self, role: str, text: str) -> dict[str, Any]:
        if IMAGE_MARK in text and self.has_images:
            pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
            parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
            return {"role": role, "content": parts}
        return {"role": role, "content": [{"type": "text", "text": text}] if role in self._roles_in_parts else text}
