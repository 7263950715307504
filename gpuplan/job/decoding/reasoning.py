"""The marks that a reasoning model writes round its thinking and its answer, and how to tell which a model uses."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpuplan.job.decoding.pattern_example import shortest_match
from gpuplan.job.prompt.tokenizer import Tokenizer

THINKING_FIELDS = ("thinking", "reasoning_content", "reasoning")  # what response templates call it
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^▷]+▷")  # a piece of a mark that a tokenizer may have as one token


@dataclass(frozen=True)
class Mark:
    """A delimiter: the text that is fed in when it is forced, and a pattern of what a model may write for it."""

    text: str
    pattern: str

    @classmethod
    def literal(cls, text: str) -> "Mark":
        """A mark that is this text, give or take white space."""
        pieces = TAG.sub(r" \g<0> ", text).split()
        return cls(text, r"\s*".join(map(re.escape, pieces)))


@dataclass(frozen=True)
class ReasoningFormat:
    """How a reply is laid out: `open`, thinking, `close`, `between`, `answer_open`, the answer, `answer_close`."""

    open: Mark
    close: Mark
    between: str = ""
    answer_open: Mark | None = None
    answer_close: str = ""
    call_open: Mark | None = None  # of a tool call, where that would pass for `open`

    @property
    def text(self) -> str:
        """All of its marks."""
        answer_open = self.answer_open.text if self.answer_open else ""
        return self.open.text + self.close.text + self.between + answer_open + self.answer_close


def _format(open: str, close: str, between: str = "", answer_open: str = "", answer_close: str = "") -> ReasoningFormat:
    answer_mark = Mark.literal(answer_open) if answer_open else None
    return ReasoningFormat(Mark.literal(open), Mark.literal(close), between, answer_mark, answer_close)


def _harmony_header(channel: str, channels: str) -> Mark:
    """A message's header in gpt-oss's format. It may name a recipient and a content type."""
    pattern = rf"[^<]*<\|channel\|>\s*(?:{channels})[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"
    return Mark(f"<|channel|>{channel}<|message|>", pattern)


THINK = _format("<think>", "\n</think>", "\n\n")
# Of two that a model could have, the more particular comes first.
KNOWN_FORMATS = {
    "gpt-oss": ReasoningFormat(
        open=_harmony_header("analysis", "analysis|commentary"),
        close=Mark.literal("<|end|>"),
        between="<|start|>assistant",
        answer_open=_harmony_header("final", "final"),
        answer_close="<|end|>",
        # The recipient comes before the channel in what the template writes, and after it in what the model does.
        call_open=Mark(
            "<|channel|>", r"(?:[^<]*<\|channel\|>)?[^<]*\bto=[^<]*(?:<\|(?:channel|constrain)\|>[^<]*)*<\|message\|>"
        ),
    ),
    "Gemma 4": _format("<|channel>thought\n", "\n<channel|>"),
    "Command": _format("<|START_THINKING|>", "<|END_THINKING|>", "", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "Command, with text blocks": _format(
        "<|START_THINKING|>", "<|END_THINKING|>", "", "<|START_TEXT|>", "<|END_TEXT|>"
    ),
    "Kimi K3": _format(
        "<|open|>think<|sep|>", "<|close|>think<|sep|>", "", "<|open|>response<|sep|>", "<|close|>response<|sep|>"
    ),
    "Inkling": _format(
        "<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>", "<|end_message|>"
    ),
    "Muse": _format(" to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>"),
    "Qwen3, DeepSeek, GLM and most others": THINK,
    "Magistral": _format("[THINK]", "[/THINK]"),
    "Seed": _format("<seed:think>", "</seed:think>"),
    "MiniMax M3": _format("<mm:think>", "</mm:think>"),
    "Kimi-VL": _format("◁think▷", "◁/think▷"),
    "Apertus": _format("<|inner_prefix|>", "<|inner_suffix|>"),
    "EXAONE Deep": _format("<thought>", "\n</thought>", "\n\n"),
    "PLaMo": _format("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    "OpenThinker": _format(
        "<|begin_of_thought|>", "<|end_of_thought|>", "\n\n", "<|begin_of_solution|>", "<|end_of_solution|>"
    ),
}
_BARE_COMMAND = _format("<|START_THINKING|>", "<|END_THINKING|>")
_ANSWER_TAGS = ("answer", "response")  # Hunyuan's, and ERNIE's and Granite's, after `</think>`


@functools.lru_cache(maxsize=4)
def find_reasoning_format(tokenizer: Tokenizer) -> ReasoningFormat | None:
    """The format of the model's response template, or else a known one whose marks its files name."""
    if shipped := _from_response_template(getattr(tokenizer, "response_template", None) or {}):
        return shipped
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    template = str(tokenizer.chat_template or "")
    candidates = [*KNOWN_FORMATS.values(), *_renamed_think_formats(added)]
    # A vocabulary may hold the marks of several formats, so those that the template names come first.
    for tokens, formats in (set(), candidates), (added, [*candidates, _BARE_COMMAND]):
        for candidate in formats:
            answer_open = candidate.answer_open.text if candidate.answer_open else ""
            tags = TAG.findall(candidate.open.text + candidate.close.text + answer_open)
            if all(tag in tokens or tag in template for tag in tags):
                return _with_answer_tags(added, template) if candidate is THINK else candidate
    return _with_answer_tags(added, template) if re.search("</?think>", template) else None


def _renamed_think_formats(added: set[str]) -> Iterator[ReasoningFormat]:
    """Each pair of added tokens such as `<acme:think>` and `</acme:think>`."""
    for name in sorted(added):
        if re.fullmatch(r"<[^/]*(?:think|reason)[^/]*>", name) and f"</{name[1:]}" in added:
            yield _format(name, f"</{name[1:]}")


def _with_answer_tags(added: set[str], template: str) -> ReasoningFormat:
    for name in _ANSWER_TAGS:
        if f"<{name}>" in added or f"<{name}>" in template:
            return _format(THINK.open.text, THINK.close.text, "\n", f"<{name}>\n", f"</{name}>")
    return THINK


def _from_response_template(template: Mapping[str, Any]) -> ReasoningFormat | None:
    fields = template.get("fields", {})
    thinking: Mapping[str, Any] = next((fields[name] for name in THINKING_FIELDS if name in fields), {})
    content = fields.get("content", {})
    close = _mark_of(thinking, "close")
    if close is None:
        return None
    open = _mark_of(thinking, "open") or Mark("", "")  # with none, a reply begins with its thinking
    if not open.text and not re.fullmatch(open.pattern, ""):  # it looks ahead to the close, as a stream cannot
        open = Mark.literal(close.text.replace("/", "") if "/" in close.text else "")
    answer_open = _mark_of(content, "open")
    answer_close = _mark_of(content, "close")
    shipped = ReasoningFormat(open, close, "", answer_open, answer_close.text if answer_close else "")
    # A response template leaves out the text between its fields, which is needed to force an answer.
    for known in KNOWN_FORMATS.values():
        if (known.open.text.strip(), known.close.text.strip()) == (open.text.strip(), close.text.strip()):
            is_same = known.answer_open and answer_open and known.answer_open.text == answer_open.text
            return (
                known
                if is_same
                else replace(shipped, close=known.close, between=known.between, call_open=known.call_open)
            )
    return shipped


def _mark_of(field: Mapping[str, Any], side: str) -> Mark | None:
    """A field's opening or closing delimiter, which is a text, a list of texts or a pattern."""
    if pattern := field.get(f"{side}_pattern"):
        return Mark(shortest_match(pattern), pattern)
    if texts := field.get(side):
        marks = [Mark.literal(text) for text in ([texts] if isinstance(texts, str) else texts)]
        return Mark(marks[0].text, "|".join(mark.pattern or re.escape(mark.text) for mark in marks))
    return None
