"""A job's `schema`: reading it as a JSON Schema, its columns, and the grammar that enforces it."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError

from gpuplan.errors import first_line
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
        for key in part.keys() - set(_KEYWORDS):
            if close := difflib.get_close_matches(key, _KEYWORDS, n=1, cutoff=0.85):
                raise ValueError(f"`{key}` is no keyword of JSON Schema, and would be ignored. Is it `{close[0]}`?")
    return given


def schema_request(schema: JsonSchema) -> str:
    """The paragraph that ends the prompt and asks for an answer in this schema."""
    return f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"


def property_types(schema: JsonSchema) -> dict[str, type]:
    """The type of each top-level property's cells. It is `object` for lists, objects and mixed types."""
    properties = _resolved(schema, schema).get("properties")
    return {name: _cell_type(part, schema) for name, part in properties.items()} if isinstance(properties, dict) else {}


def is_choice(schema: JsonSchema, name: str) -> bool:
    """True if a top-level property takes one of a few listed values."""
    part = _resolved(schema, schema)["properties"][name]
    return all("enum" in one or one.get("type") in ("boolean", "null") for one in _alternatives(part, schema))


def json_grammar(schema: JsonSchema) -> str:
    """The grammar of the answers that follow this schema."""
    return f"start: %json {json.dumps(_closed(schema) | {'x-guidance': _LAYOUT})}"


def _closed(schema: JsonSchema) -> JsonSchema:
    """A copy in which objects have only the properties that they list, unless they say otherwise."""
    schema = json.loads(json.dumps(schema))
    parts = list(_parts(schema))
    # Where schemas are combined, each may list only some of an object's properties.
    combined = {"anyOf", "oneOf", "$ref"}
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
    """What a `$ref` into the schema's own definitions names. Anything else is returned as it is."""
    if not isinstance(part, dict):
        return {}
    match str(part.get("$ref", "")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict) and isinstance(root[section].get(name), dict):
            return root[section][name]
    return part


def _alternatives(part: Any, root: JsonSchema) -> list[JsonSchema]:
    part = _resolved(part, root)
    several = part.get("anyOf") or part.get("oneOf")
    return [_resolved(one, root) for one in several] if isinstance(several, list) else [part]


def _cell_type(part: Any, root: JsonSchema) -> type:
    types: set[type] = set()
    for one in _alternatives(part, root):
        if isinstance(one.get("enum"), list):
            types |= {type(value) for value in one["enum"] if value is not None}
            continue
        names = one["type"] if isinstance(one.get("type"), list) else [one.get("type")]
        types |= {_CELL_TYPES.get(str(name), object) for name in names if name != "null"}
    return types.pop() if len(types) == 1 and types <= set(_CELL_TYPES.values()) else object
