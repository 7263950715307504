"""A row's own messages, as OpenAI's API, transformers and ShareGPT write them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpuplan.errors import BadPrompt
from gpuplan.job.decoding.reasoning import THINKING_FIELDS
from gpuplan.job.prompt.chat_template import IMAGE_MARK
from gpuplan.job.prompt.images import Folders, ImageSource, image_sources
from gpuplan.job.spec.task import Turn
from gpuplan.job.spec.template import Template
from gpuplan.job.table.cells import cell_text

ROLES = ("system", "user", "assistant", "tool")
_ROLE_NAMES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "function": "tool"}
_EXTRA_KEYS = ("name", "tool_calls", "tool_call_id", *THINKING_FIELDS)
_CELL = "\0{}"  # no column has such a name
_EXAMPLE = '[{"role": "user", "content": "..."}]'


@dataclass
class Chat:
    """Messages as turns whose every text is a cell, so that it is tokenized and truncated as cells are."""

    turns: list[Turn] = field(default_factory=list)
    cells: dict[str, str] = field(default_factory=dict)
    images: list[ImageSource | None] = field(default_factory=list)  # None: a place for one of the row's `images`

    @classmethod
    def of_cell(cls, text: str, folders: Folders) -> "Chat":
        try:
            messages = json.loads(text)
        except (ValueError, RecursionError):
            is_repr = text.lstrip().startswith("[{'")
            cause = (
                "are Python's text, not JSON: save them with json.dumps" if is_repr else f"are not JSON like {_EXAMPLE}"
            )
            raise BadPrompt(f"the messages {cause}") from None
        return cls.of(messages, folders)

    @classmethod
    def of(cls, messages: object, folders: Folders) -> "Chat":
        """Raises `BadPrompt`. `folders` are where the paths of images start."""
        if not (isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)):
            raise BadPrompt(f"the messages are not a list like {_EXAMPLE}")
        chat = cls()
        for number, message in enumerate(messages, 1):
            given_role = str(message.get("role") or message.get("from")).lower()
            role = _ROLE_NAMES.get(given_role, given_role)
            if role not in ROLES:
                raise BadPrompt(f"message {number} has the role `{given_role[:40]}`, not one of {', '.join(ROLES)}")
            content = message.get("value") if message.get("content") is None else message["content"]
            extra = {key: message[key] for key in _EXTRA_KEYS if message.get(key)}
            if "reasoning" in extra:  # vLLM's name for it, which few templates read
                extra.setdefault("reasoning_content", extra["reasoning"])
            if content is None and "tool_calls" not in extra:
                raise BadPrompt(f"message {number} has no `content`")
            if "tool_calls" in extra:
                extra["tool_calls"] = with_parsed_arguments(extra["tool_calls"])
            template = sum(chat._parts(content, folders), Template.literal(""))
            chat.turns.append(Turn(role, template, chat._add_cell(extra) if extra else None))
        return chat

    def add_paragraph(self, text: str) -> None:
        """End the user's last turn with this text; or, if the user has none, the last turn."""
        index = max((i for i, turn in enumerate(self.turns) if turn.role == "user"), default=-1)
        turn = self.turns[index]
        self.turns[index] = turn._replace(content=turn.content.followed_by(Template.cell(self._add_cell(text))))

    def _parts(self, content: Any, folders: Folders) -> Iterator[Template]:
        follows_text = False
        for part in content if isinstance(content, list) else [content]:
            kind = part.get("type") if isinstance(part, dict) else "text"
            if kind in ("image", "image_url", "input_image"):
                given = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
                self.images.append(next(image_sources(given, folders), None))
                follows_text = False
                yield Template.literal(IMAGE_MARK)
            elif kind not in ("text", "input_text", "output_text"):
                raise BadPrompt(
                    f"a message has a part of the type `{str(kind)[:40]}`; only text and images can be read"
                )
            elif isinstance(part, dict) and part.get("text") is None and part.keys() != {"type", "text"}:
                raise BadPrompt(f"a message has a text part with no `text`, only {', '.join(part)[:80]}")
            elif text := cell_text(part["text"] if isinstance(part, dict) else part):
                yield Template.literal("\n" if follows_text else "") + Template.cell(self._add_cell(text))
                follows_text = True

    def _add_cell(self, value: object) -> str:
        name = _CELL.format(len(self.cells))
        self.cells[name] = cell_text(value)
        return name


def with_parsed_arguments(calls: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and chat templates expect an object."""
    try:
        functions = [call["function"] for call in calls]
        arguments = [json.loads(a) if isinstance(a := f.get("arguments") or {}, str) else a for f in functions]
    except (TypeError, KeyError, AttributeError, ValueError):
        raise BadPrompt("each of `tool_calls` needs a `function`, whose `arguments` are JSON") from None
    return [call | {"function": call["function"] | {"arguments": a}} for call, a in zip(calls, arguments, strict=True)]
