"""Tool calls: showing the model its tools, holding it to a call, and finding the calls in its reply."""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import secrets
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuplan.job.decoding.grammar import check_grammar
from gpuplan.job.decoding.response_template import PREFIX_TOKENS
from gpuplan.job.decoding.validation import validator_of
from gpuplan.job.prompt.chats import with_parsed_arguments
from gpuplan.job.prompt.tokenizer import Tokenizer, any_of, decode
from gpuplan.job.spec.schema import JsonSchema, as_meant, json_grammar
from gpuplan.launcher.frontend.api_errors import FieldError
from gpuplan.launcher.frontend.openai_requests import ChatCompletion, Function, Tool, checked_schema
from gpuplan.launcher.request import GenerateRequest, GenerateResult
from gpuplan.launcher.server.call_formats import Schemas, ToolCall, as_call, find_calls

logger = logging.getLogger(__name__)

Message = dict[str, Any]
MAY_OPEN_A_CALL = re.compile(r"[<{\[]|`")  # a stream holds its text back from here on
_TAG_BEFORE_A_CALL = re.compile(r'(<(?!/)[^<>\s]+>|\[[A-Z_]+\])\s*\[?\s*(\{\s*"(name|type)"|<function=|look_up_)')
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_CALL_FORMAT = '{"name": <its name>, "arguments": <its arguments>}'


def call_json(call: ToolCall) -> dict[str, Any]:
    id = "".join(secrets.choice(string.ascii_letters) for _ in range(9))  # Mistral's templates take no other
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": id, "type": "function", "function": function}


class _CallFormat(NamedTuple):
    """How a chat template writes a call that can be read back."""

    json_tag: str | None  # that opens one. Without it, JSON in the reply is no call


class Toolbox:
    """The tools that one request offers. It may offer none, and still have calls among its earlier messages.

    A model is shown them by its own chat template, if a call that the template writes can be read back. Any other
    model is shown them in the system message, and asked for calls in JSON.
    """

    def __init__(self, body: ChatCompletion, tokenizer: Tokenizer, uses_template: bool) -> None:
        choice = body.tool_choice or "auto"
        self.functions = {} if choice == "none" else {tool.function.name: tool.function for tool in body.tools or ()}
        self.must_call = choice not in ("auto", "none")
        self._callable = [choice.function.name] if isinstance(choice, Tool) else list(self.functions)
        self._max_calls = 1 if body.parallel_tool_calls is False else None
        self._tokenizer = tokenizer
        self._format = own_call_format(tokenizer) if uses_template else None
        self._is_native = self._format is not None
        if self.must_call and not (self._callable and set(self._callable) <= self.functions.keys()):
            raise FieldError("tool_choice", "`tool_choice` asks for a call to a tool that is not among `tools`.")
        self._schemas = {name: as_meant(one.parameters or _NO_ARGUMENTS) for name, one in self.functions.items()}
        for function in self.functions.values():
            if function.strict and not self.must_call:  # so that it is refused now, if it cannot be enforced
                check_grammar(json_grammar(self.call_schema([function.name])), tokenizer, f"the tool `{function.name}`")

    @property
    def descriptions(self) -> list[dict[str, Any]]:
        return list(map(_described, self.functions.values()))

    @property
    def template_arguments(self) -> dict[str, Any]:
        return {"tools": self.descriptions} if self._is_native and self.functions else {}

    def messages(self, given: Sequence[Message]) -> list[Message]:
        """The chat, in the roles that the model's template knows."""
        if self._is_native:
            return list(given)
        messages: list[Message] = []
        for is_result, group in itertools.groupby(given, lambda message: message.get("role") == "tool"):
            if is_result:
                results = (part for one in group for part in _parts("The tool's result:") + _parts(one.get("content")))
                messages.append({"role": "user", "content": list(results)})
            else:
                messages += map(_with_calls_as_text, group)
        if not self.functions:
            return messages
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.descriptions)
        offer = f"You may call these tools:\n{listing}\nTo call one, reply with only this JSON: {_CALL_FORMAT}"
        system = messages.pop(0) if messages[0].get("role") in ("system", "developer") else {}
        return [{"role": "system", "content": _parts(system.get("content")) + _parts(offer)}, *messages]

    def call_schema(self, names: Sequence[str] = ()) -> JsonSchema:
        """The schema of one call in JSON: to one of these tools, or else to any that the request allows."""
        definitions, calls = {}, []
        for index, name in enumerate(names or self._callable):
            place = f"#/$defs/tool{index}"
            parameters = checked_schema(self.functions[name].parameters or _NO_ARGUMENTS, "tools")
            definitions[f"tool{index}"] = json.loads(json.dumps(parameters).replace('"$ref": "#', f'"$ref": "{place}'))
            properties = {"name": {"const": name}, "arguments": {"$ref": place}}
            calls.append({"type": "object", "properties": properties, "required": list(properties)})
        return {"anyOf": calls, "$defs": definitions}

    def calls_in(self, text: str, request: GenerateRequest, result: GenerateResult) -> tuple[str, list[ToolCall]]:
        """The reply's own words, and its calls. `text` is the result's, which has no special tokens."""
        if request.answer_format and request.answer_format.grammar:  # it was held to JSON, with no tag
            return find_calls(text, self._schemas, json_tag=None)
        tag = self._format.json_tag if self._format else None
        answer = list(itertools.takewhile(lambda token: token not in request.stop_token_ids, result.tokens))
        content, calls = _find_calls(
            self._tokenizer, self._schemas, tag, request.prompt, result.preamble.tokens, answer
        )
        return (content if calls else text), calls[: self._max_calls]

    def breaks_its_schema(self, call: ToolCall) -> bool:
        """True for a call to a `strict` tool whose arguments do not follow its schema."""
        try:
            if self.functions[call.name].strict:
                validator_of(self._schemas[call.name]).check(call.arguments)
        except ValueError:
            return True
        return False


@functools.lru_cache(maxsize=4)
def own_call_format(tokenizer: Tokenizer) -> _CallFormat | None:
    """None unless the chat template shows the model its tools, and writes a call in a format that is known here."""
    parameters = {"type": "object", "properties": {"count": {"type": "integer", "description": "How many."}}}
    function = Function(name="look_up_7350419", description="Looks it up.", parameters=parameters)
    call = ToolCall(function.name, {"count": 3})
    question = {"role": "user", "content": "Look it up."}
    written = call_json(call) | {"function": call._asdict()}
    render: Any = functools.partial(tokenizer.apply_chat_template, tools=[_described(function)], tokenize=False)
    try:
        prompt = render([question], add_generation_prompt=True)
        whole = render([question, {"role": "assistant", "content": "", "tool_calls": [written]}])
    except Exception as error:  # a template is a program, and may raise anything
        logger.debug("the chat template raises %s at a tool call", type(error).__name__)
        return None
    start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    if whole.rfind("<", 0, start) > whole.rfind(">", 0, start):  # they part inside a tag
        start = whole.rfind("<", 0, start)
    match = _TAG_BEFORE_A_CALL.search(whole, start)
    tag = match[1] if match else None
    before, reply = (tokenizer.encode(text, add_special_tokens=False) for text in (whole[:start], whole[start:]))
    _, calls = _find_calls(tokenizer, {call.name: parameters}, tag, before, (), reply)
    return _CallFormat(tag) if function.name in prompt and calls == [call] else None


def _find_calls(
    tokenizer: Tokenizer,
    schemas: Schemas,
    json_tag: str | None,
    prompt: Sequence[int],
    preamble: Sequence[int],
    answer: Sequence[int],
) -> tuple[str, list[ToolCall]]:
    if getattr(tokenizer, "response_template", None):  # the model's own files say how it writes a call
        with contextlib.suppress(Exception):  # its parsers each fail in their own way
            message: Any = tokenizer.parse_response([*preamble, *answer], prefix=list(prompt[-PREFIX_TOKENS:]))
            calls = [as_call(call.get("function", call), schemas) for call in message.get("tool_calls") or ()]
            if calls and all(calls):
                return str(message.get("content") or "").strip(), list(filter(None, calls))
    content, found = find_calls(decode(tokenizer, answer), schemas, json_tag)
    special = any_of(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return special.sub("", content).strip(), found


def _described(function: Function) -> dict[str, Any]:
    about = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": about | {"parameters": function.parameters or _NO_ARGUMENTS}}


def _with_calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = (call["function"] for call in with_parsed_arguments(message["tool_calls"]))
    lines = (json.dumps({key: call.get(key) for key in ToolCall._fields}, ensure_ascii=False) for call in calls)
    return {"role": message.get("role"), "content": _parts(message.get("content")) + _parts("\n".join(lines))}


def _parts(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
