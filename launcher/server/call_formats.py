"""Find the tool calls in a reply, in each family's own format. The reply's special tokens are spelled out."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpuplan.job.spec.schema import JsonSchema, alternatives_of, json_types, properties_of

Schemas = Mapping[str, JsonSchema]  # of each tool's arguments, by its name

_JSON_CALL = re.compile(r'\{\s*"(name|type|arguments|parameters)"')
_BETWEEN_CALLS = re.compile(r"(\s|<[^<>\s]{1,40}>|```\w*|[\[\],;])*")
_BEFORE_A_CALL = re.compile(r"(\s|<[^<>\s]{1,40}>|```\w*|\[[A-Z_]+\]|\[)*\Z")
MISTRAL_TAG = "[TOOL_CALLS]"

# Formats that name the tool, and then have its arguments as a JSON object.
_HARMONY_PART = r"(?:<\|(?:channel|constrain)\|>[^<]*)*"
_NAME_THEN_JSON = (
    re.compile(r"\[TOOL_CALLS\]\s*([^\s\[{]+)\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*"),  # Mistral's
    re.compile(r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>([^\s{]+)\s*```json\s*"),  # DeepSeek V3's and R1's  # noqa: RUF001
    re.compile(r"<｜tool▁call▁begin｜>([^<]+)<｜tool▁sep｜>\s*"),  # V3.1's  # noqa: RUF001
    re.compile(  # gpt-oss's
        rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.([^\s<]+)[^<]*{_HARMONY_PART}<\|message\|>\s*"
    ),
)
# Formats that have a tag for each argument: the call's pattern, and an argument's. A model may leave a value open.
_DSML = "｜DSML｜"  # noqa: RUF001
_TAGGED_ARGUMENTS = (
    (  # Qwen's
        re.compile(r"<function=([^<>\n]+)>(.*?)(?:</function>|(?=</tool_call>))", re.DOTALL),
        re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL),
    ),
    (  # GLM's
        re.compile(r"<tool_call>\s*([^\s<{]+)\s*((?:<arg_key>.*?)?)</tool_call>", re.DOTALL),
        re.compile(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\s*(?=<arg_key>)|\s*\Z)", re.DOTALL),
    ),
    (  # DeepSeek's, from V3.2
        re.compile(rf'<{_DSML}invoke name="([^"]+)">(.*?)</{_DSML}invoke>', re.DOTALL),
        re.compile(rf'<{_DSML}parameter name="([^"]+)"[^<>]*>(.*?)</{_DSML}parameter>', re.DOTALL),
    ),
)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class _Found(NamedTuple):
    start: int
    end: int
    call: ToolCall


def find_calls(text: str, schemas: Schemas, json_tag: str | None) -> tuple[str, list[ToolCall]]:
    """The reply's own words, and its calls. `json_tag` is what the model writes before a call in JSON, if anything."""
    found = [*_named_calls(text, schemas)] or [*_tagged_calls(text, schemas)] or _json_calls(text, schemas, json_tag)
    if not found:
        return text, []
    found.sort(key=lambda one: one.start)
    before, after = text[: found[0].start], text[found[-1].end :]
    before = before[:-200] + _BEFORE_A_CALL.sub("", before[-200:], count=1)
    after = _BETWEEN_CALLS.sub("", after, count=1)
    return "\n\n".join(filter(None, (before, after))), [one.call for one in found]


def as_call(value: Mapping[str, Any], schemas: Schemas) -> ToolCall | None:
    """A JSON object as a call, if it is one to a tool on offer. Its arguments may be left out, or be JSON text."""
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() <= {"name", "type", "id", "arguments"}:
        arguments = {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    is_call = isinstance(name, str) and name in schemas and isinstance(arguments, dict)
    return ToolCall(value["name"], arguments) if is_call else None


def _named_calls(text: str, schemas: Schemas) -> Iterator[_Found]:
    for pattern in _NAME_THEN_JSON:
        for match in pattern.finditer(text):
            arguments, end = _json_at(text, match.end())
            if match[1] in schemas and isinstance(arguments, dict):
                yield _Found(match.start(), end, ToolCall(match[1], arguments))


def _tagged_calls(text: str, schemas: Schemas) -> Iterator[_Found]:
    for call_pattern, argument_pattern in _TAGGED_ARGUMENTS:
        for match in call_pattern.finditer(text):
            if (schema := schemas.get(match[1])) is not None:
                arguments = {name: _typed(value, name, schema) for name, value in argument_pattern.findall(match[2])}
                yield _Found(match.start(), match.end(), ToolCall(match[1], arguments))


def _json_calls(text: str, schemas: Schemas, tag: str | None) -> list[_Found]:
    """Calls as Hermes, Qwen3 and Llama write them. JSON that a reply only shows is none.

    So a call follows the model's tag; or, where it has none, is the reply's end.
    """
    found: list[_Found] = []
    end = 0
    while match := _JSON_CALL.search(text, end):
        value, end = _json_at(text, match.start())
        end = max(end, match.end())
        if isinstance(value, dict) and (call := as_call(value, schemas)):
            found.append(_Found(match.start(), end, call))
    calls: list[_Found] = []
    for one in found:
        lead = text[: one.start].rstrip().removesuffix("[").removesuffix("```json").rstrip()
        is_listed = calls and text[calls[-1].end : one.start].strip() == ","
        if is_listed or lead.endswith((tag or "<tool_call>", MISTRAL_TAG)):
            calls.append(one)
    if calls or tag:
        return calls
    limit = len(text)
    while found and _BETWEEN_CALLS.fullmatch(text, found[-1].end, limit):
        calls.insert(0, found.pop())
        limit = calls[0].start
    return calls


def _json_at(text: str, start: int) -> tuple[object, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _typed(text: str, name: str, schema: JsonSchema) -> object:
    """An argument that was written as bare text, in the type that its tool's schema gives it."""
    own = properties_of(schema).get(name, {})
    types = json_types(own, schema)
    is_listed = any(text in (one.get("enum") or [one.get("const")]) for one in alternatives_of(own, schema))
    may_be_null = "null" in types or name not in (schema.get("required") or ())
    if is_listed:
        return text
    if text.strip() in ("null", "None") and (may_be_null or "string" not in types):
        return None
    value = _literal(text.strip(), default=text)
    if "string" in types or not types:
        is_wanted = (isinstance(value, list) and "array" in types) or (isinstance(value, dict) and "object" in types)
        return value if is_wanted else text
    return value


def _literal(text: str, default: object) -> object:
    """The value of JSON, or of Python's own text for one, which templates write too."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(json.dumps(json.loads(text), allow_nan=False))
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    return default
