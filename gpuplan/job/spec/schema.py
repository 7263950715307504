"""A job's `schema`: reading it as a JSON Schema, its columns, and the grammar that enforces it."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, PydanticUserError

from gpuplan.errors import first_line
from gpuplan.job.decoding.grammar import MAX_FORCED_CHARS
from gpuplan.job.decoding.pattern_example import shortest_length
from gpuplan.job.spec.base_model import listed
from gpuplan.yamlfile import Unquoted

JsonSchema = dict[str, Any]

# The keywords whose value is a schema, a list of schemas, or schemas by name.
_ONE = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_SEVERAL = ("anyOf", "oneOf", "allOf", "prefixItems")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_TEXT = ("title", "description", "pattern", "format", "required", "$ref")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "uniqueItems")
_KEYWORDS = (*_ONE, *_SEVERAL, *_BY_NAME, *_TEXT, *_BOUNDS, *_SIZES, "type", "enum", "const")
_CELL_TYPES: dict[str, type] = {"string": str, "integer": int, "number": float, "boolean": bool}
_JSON_TYPES = {kind: name for name, kind in _CELL_TYPES.items()} | {list: "array", dict: "object", type(None): "null"}
MAX_PROPERTIES = 2000
_MAX_REFERENCES = 4  # that are followed in a row; they may go round in a circle
JSON_GRAMMAR_START = "start: %json "
# With free white space, a model may write nothing else until its tokens run out.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "lenient": False}


def as_json_schema(given: Any) -> JsonSchema:
    """A JSON Schema from a mapping, its JSON text or a pydantic class. Raises `ValueError`."""
    try:
        if isinstance(given, type) and issubclass(given, BaseModel):
            given = given.model_json_schema()
        elif isinstance(given, str):
            given = json.loads(given)
        if isinstance(given, Mapping):
            given = json.loads(json.dumps(_typed(given), allow_nan=False))
    except (ValueError, TypeError, RecursionError, PydanticUserError) as error:
        raise ValueError(f"it is not JSON Schema: {first_line(error)}") from None
    if not isinstance(given, dict):
        raise ValueError("give a JSON Schema, the path of a file that holds one, or a pydantic class.")
    if not given.keys() & {"type", "properties", "enum", "const", "$ref", *_SEVERAL}:
        raise ValueError("it would allow any answer. Begin with `type: object`, and list its `properties`.")
    for part in _parts(given):
        if isinstance(part.get("properties"), dict) and len(part["properties"]) > MAX_PROPERTIES:
            raise ValueError(f"an object has over {MAX_PROPERTIES:,} properties, which is the limit. Divide it.")
        if isinstance(part.get("pattern"), str) and shortest_length(part["pattern"]) > MAX_FORCED_CHARS:
            raise ValueError(f"a `pattern` matches nothing within the limit of {MAX_FORCED_CHARS:,} characters.")
        if part.get("uniqueItems"):
            raise ValueError("`uniqueItems` cannot be enforced while decoding. Leave it out, and say it in the prompt.")
        for key in part.keys() - set(_KEYWORDS):
            if close := difflib.get_close_matches(key, _KEYWORDS, n=1, cutoff=0.85):
                raise ValueError(f"`{key}` is no keyword of JSON Schema, and would be ignored. Is it `{close[0]}`?")
    return given


def schema_request(schema: JsonSchema) -> str:
    """The paragraph that ends the prompt and asks for an answer in this schema."""
    return f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"


def property_types(schema: JsonSchema) -> dict[str, type]:
    """The type of each top-level property's cells. It is `object` for lists, objects and mixed types."""
    schema = as_meant(schema)
    return {name: _cell_type(part, schema) for name, part in properties_of(schema).items()}


def is_choice(schema: JsonSchema, name: str) -> bool:
    """True if a top-level property takes one of a few listed values."""
    alternatives = alternatives_of(properties_of(schema)[name], schema)
    return all("enum" in one or one.get("type") in ("boolean", "null") for one in alternatives)


def properties_of(schema: JsonSchema) -> dict[str, Any]:
    """The schema of each top-level property that is listed or required. Empty unless the top itself lists some."""
    top = schema if "properties" in schema else _resolved(schema, schema)
    if not isinstance(top.get("properties"), dict):
        return {}
    combined = [one for key in ("allOf", "anyOf", "oneOf") if isinstance(top.get(key), list) for one in top[key]]
    parts = [top, *(_resolved(one, schema) for one in (top, *combined))]
    properties: dict[str, Any] = {}
    for part in parts:
        if isinstance(part.get("properties"), dict):
            properties = properties | part["properties"] | properties
    for part in parts:
        if isinstance(part.get("required"), list):
            unlisted = {} if "patternProperties" in top else top.get("additionalProperties", {})
            properties = properties | dict.fromkeys(map(str, part["required"]), unlisted) | properties
    return properties


def json_types(part: Any, root: JsonSchema) -> set[str]:
    """The types that a part of a schema allows, by JSON Schema's names. Empty if it does not say."""
    names: set[str] = set()
    for one in alternatives_of(part, root):
        values = [one["const"]] if "const" in one else one.get("enum")
        if isinstance(values, list):
            names |= {_JSON_TYPES[type(value)] for value in values}
        elif "type" in one:
            names |= set(map(str, listed(one["type"])))
        else:
            return set()
    return names


def alternatives_of(part: Any, root: JsonSchema, depth: int = 0) -> list[JsonSchema]:
    """The schemas of which a value must follow one, through references and wrappers."""
    part = _resolved(part, root)
    several = part.get("anyOf") or part.get("oneOf") or ([part] if "$ref" in part else None)
    if several is None and isinstance(part.get("allOf"), list) and "type" not in part:
        several = part["allOf"][:1]
    if not isinstance(several, list) or depth >= _MAX_REFERENCES:
        return [part]
    return [one for alternative in several for one in alternatives_of(alternative, root, depth + 1)]


def json_grammar(schema: JsonSchema) -> str:
    """The grammar of the answers that follow this schema."""
    return f"{JSON_GRAMMAR_START}{json.dumps(_closed(as_meant(schema)) | {'x-guidance': _LAYOUT})}"


def as_meant(schema: JsonSchema) -> JsonSchema:
    """A copy that says in today's JSON Schema what its writer meant.

    By the rules, `properties` with no `type` allow any value that is no object. OpenAPI has words of its own.
    """
    schema = json.loads(json.dumps(schema))
    for part in list(_parts(schema)):
        if not part.keys() & {"type", "enum", "const"}:
            if "properties" in part:
                part["type"] = "object"
            elif "items" in part:
                part["type"] = "array"
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
                part[flag] = part.pop(bound)
        if part.pop("nullable", False) is True:
            _allow_null(part)
    return schema


def _allow_null(part: JsonSchema) -> None:
    if part.keys() & {"$ref", "const", "allOf", "anyOf", "oneOf"}:
        inner = {key: part.pop(key) for key in list(part) if key not in ("$defs", "definitions")}
        part["anyOf"] = [inner, {"type": "null"}]
        return
    if "type" in part:
        part["type"] = list(dict.fromkeys([*listed(part["type"]), "null"]))
    if isinstance(part.get("enum"), list):
        part["enum"].append(None)


def _closed(schema: JsonSchema) -> JsonSchema:
    """Change a schema so that objects have only the properties that they list, unless they say otherwise."""
    parts = list(_parts(schema))
    # Where schemas are combined, each may list only some of an object's properties.
    combined = {"allOf", "anyOf", "oneOf", "$ref"}
    if any(len(part.get("allOf") or ()) > 1 or ("properties" in part and part.keys() & combined) for part in parts):
        return schema
    for part in parts:
        properties, required = part.get("properties"), part.get("required", [])
        if isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required):
            part.setdefault("additionalProperties", False)
    return schema


def _parts(schema: Any) -> Iterator[JsonSchema]:
    """A schema, and every schema inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in list(schema.items()):
        if key in _ONE:
            yield from _parts(value)
        elif key in _SEVERAL and isinstance(value, list):
            yield from (part for one in value for part in _parts(one))
        elif key in _BY_NAME and isinstance(value, dict):
            yield from (part for one in value.values() for part in _parts(one))


def _typed(value: Any, key: str = "") -> Any:
    """Give the scalars of a schema that was written in YAML their JSON types."""
    if isinstance(value, Mapping):
        if key in _BY_NAME:
            return {name: _typed(part) for name, part in value.items()}
        as_text = (*_TEXT, "enum", "const") if value.get("type") == "string" else _TEXT
        return {name: part if name in as_text else _typed(part, name) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item, key) for item in value]
    if value is None and key == "type":
        return "null"
    return value.value if isinstance(value, Unquoted) else value


def _resolved(part: Any, root: JsonSchema) -> JsonSchema:
    """What a `$ref` into the schema itself names. Anything else is returned as it is."""
    if not isinstance(part, dict):
        return {}
    if not str(part.get("$ref", "")).startswith("#/"):
        return part
    target: Any = root
    for key in part["$ref"].split("/")[1:]:
        target = target.get(unquote(key).replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}


def _cell_type(part: Any, root: JsonSchema) -> type:
    names = json_types(part, root) - {"null"}
    return _CELL_TYPES.get(names.pop(), object) if len(names) == 1 else object
