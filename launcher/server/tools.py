"""Tool calls: showing the model its tools, holding it to a call, and finding the calls in its reply."""

import contextlib
import functools
import itertools
import json
import logging
import re
import secrets
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuplan.job.chats import with_parsed_arguments
from gpuplan.job.response_template import PREFIX_TOKENS
from gpuplan.job.schema import JsonSchema, json_grammar
from gpuplan.job.tokenizer import Tokenizer, decode
from gpuplan.launcher.server.errors import FieldError, unsupported
from gpuplan.launcher.server.openai_requests import ChatCompletion, Function, Tool, checked_schema

logger = logging.getLogger(__name__)

Message = dict[str, Any]
MAY_OPEN_A_CALL = re.compile(r"[<{\[]|`")  # a stream holds its text back from here on
_BEFORE_A_CALL = re.compile(r"(\s|<[^<>\s]{1,40}>|```\w*|\[)*\Z")
_XML_CALL = re.compile(r"<function=([^<>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_JSON_CALL = re.compile(r'\{\s*"(name|type|arguments|parameters)"')
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_CALL_FORMAT = '{"name": <its name>, "arguments": <its arguments>}'


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        id = "".join(secrets.choice(string.ascii_letters) for _ in range(9))  # Mistral's templates take no other
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": id, "type": "function", "function": function}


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
        self._is_native = uses_template and reads_back_its_calls(tokenizer)
        if self.must_call and not (self._callable and set(self._callable) <= self.functions.keys()):
            raise FieldError("tool_choice", "`tool_choice` asks for a call to a tool that is not among `tools`.")
        if not self.must_call and any(function.strict for function in self.functions.values()):
            raise unsupported("tools", "can be `strict` only if `tool_choice` is `required` or names one")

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

    def grammar(self) -> str:
        """llguidance's grammar for one call, in JSON."""
        definitions, calls = {}, []
        for index, name in enumerate(self._callable):
            place = f"#/$defs/tool{index}"
            parameters = checked_schema(self.functions[name].parameters or _NO_ARGUMENTS, "tools")
            definitions[f"tool{index}"] = json.loads(json.dumps(parameters).replace('"$ref": "#', f'"$ref": "{place}'))
            properties = {"name": {"const": name}, "arguments": {"$ref": place}}
            calls.append({"type": "object", "properties": properties, "required": list(properties)})
        return json_grammar({"anyOf": calls, "$defs": definitions})

    def calls_in(self, text: str, prompt: Sequence[int], reply: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """The words before the first call, and the calls. `reply` is the text's tokens, with any thinking."""
        content, calls = _find_calls(self._tokenizer, self.functions, text, prompt, reply)
        return content, calls[: self._max_calls]


@functools.lru_cache(maxsize=4)
def reads_back_its_calls(tokenizer: Tokenizer) -> bool:
    """True if the chat template shows the model its tools, and writes a call in a format that is known here."""
    parameters = {"type": "object", "properties": {"count": {"type": "integer", "description": "How many."}}}
    function = Function(name="look_up_7350419", description="Looks it up.", parameters=parameters)
    call = ToolCall(function.name, {"count": 3})
    question = {"role": "user", "content": "Look it up."}
    written = call.to_json() | {"function": call._asdict()}
    render: Any = functools.partial(tokenizer.apply_chat_template, tools=[_described(function)], tokenize=False)
    try:
        prompt = render([question], add_generation_prompt=True)
        whole = render([question, {"role": "assistant", "content": "", "tool_calls": [written]}])
    except Exception as error:  # a template is a program, and may raise anything
        logger.debug("the chat template raises %s at a tool call", type(error).__name__)
        return False
    start = next((i for i, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(prompt))
    before, reply = (tokenizer.encode(text, add_special_tokens=False) for text in (whole[:start], whole[start:]))
    text = decode(tokenizer, reply, skip_special=True)
    return function.name in prompt and _find_calls(tokenizer, {call.name: function}, text, before, reply)[1] == [call]


def _find_calls(
    tokenizer: Tokenizer, functions: Mapping[str, Function], text: str, prompt: Sequence[int], reply: Sequence[int]
) -> tuple[str, list[ToolCall]]:
    if getattr(tokenizer, "response_template", None):  # the model's own files say how it writes a call
        with contextlib.suppress(Exception):  # its parsers each fail in their own way
            message: Any = tokenizer.parse_response(list(reply), prefix=list(prompt[-PREFIX_TOKENS:]))
            calls = [_as_call(call.get("function", call), functions) for call in message.get("tool_calls") or ()]
            if calls and all(calls):
                return str(message.get("content") or "").strip(), list(filter(None, calls))
    found = list(_xml_calls(text, functions)) or list(_json_calls(text, functions))
    if not found:
        return text, []
    lead = text[: found[0][0]]
    return lead[:-200] + _BEFORE_A_CALL.sub("", lead[-200:], count=1), [call for _, call in found]


def _json_calls(text: str, functions: Mapping[str, Function]) -> Iterator[tuple[int, ToolCall]]:
    """Calls as Hermes, Qwen3 and Llama write them, with where each starts."""
    end = 0
    while match := _JSON_CALL.search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, match.start())
        except (ValueError, RecursionError):
            end = match.end()
            continue
        if call := _as_call(value, functions):
            yield match.start(), call


def _xml_calls(text: str, functions: Mapping[str, Function]) -> Iterator[tuple[int, ToolCall]]:
    """Calls as Qwen3.5 writes them. A value's type comes from the tool's schema."""
    for match in _XML_CALL.finditer(text):
        if function := functions.get(match[1]):
            schemas = (function.parameters or {}).get("properties") or {}
            arguments = {name: _typed(value, schemas.get(name)) for name, value in _XML_ARGUMENT.findall(match[2])}
            yield match.start(), ToolCall(match[1], arguments)


def _typed(text: str, schema: JsonSchema | None) -> object:
    if isinstance(schema, dict) and '"string"' not in json.dumps(
        [one.get("type") for one in schema.get("anyOf", [schema])]
    ):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _as_call(value: Mapping[str, Any], functions: Mapping[str, Function]) -> ToolCall | None:
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
    is_call = isinstance(name, str) and name in functions and isinstance(arguments, dict)
    return ToolCall(value["name"], arguments) if is_call else None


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
