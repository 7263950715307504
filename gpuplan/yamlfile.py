"""Reading job files and hardware profiles: YAML in, a validated model or a clear error out."""

import io
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from gpuplan.encoding import detect_encoding, encoding_label
from gpuplan.errors import BadInput, nearest
from gpuplan.units import MIB, size

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = MIB
MAX_DEPTH = 32
MAX_NODES = 100_000  # with aliases expanded

Schema = TypeVar("Schema", bound=BaseModel)

_JSON_LITERAL = re.compile(r"true|false|True|False|-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


class Unquoted(str):
    """Text that spells a number or a boolean, and had no quotes. A key with no fixed type may take it as one."""

    @property
    def value(self) -> Any:
        return json.loads(self.lower())


def unquoted(text: str) -> str:
    """Text that was written with no quotes."""
    return Unquoted(text) if _JSON_LITERAL.fullmatch(text) else text


def read_yaml(path: Path, what: str) -> Any:
    """Read the file as dicts, lists, strings and None. `what` names the kind of file in messages.

    Scalars stay text, and the schema gives them their types. So `yes`, `007` and `1e-1` mean what
    their key expects, and no tag builds an object.
    """
    text = _read_text(path, what)
    if path.suffix == ".json":  # YAML would refuse the tabs that indent it, which mean nothing in JSON
        text = text.replace("\t", " ")
    return parse_yaml(text, str(path))


def read_settings(path: Path, what: str) -> list[tuple[int, str, Any]]:
    """Read a file of `key: value` lines, as each key's line number, the key and its value."""
    text = _read_text(path, what)
    values = parse_yaml(text, str(path))
    root = yaml.compose(text, Loader=yaml.SafeLoader)
    if root is None or values is None:
        return []
    if not isinstance(values, dict):
        raise BadInput(f"{path}, line {root.start_mark.line + 1}: a {what} holds `key: value` lines.")
    lines = {key.value: key.start_mark.line + 1 for key, _ in root.value}
    return [(lines.get(key, 1), key, value) for key, value in values.items()]


def parse_yaml(text: str, path: str) -> Any:
    """The values in `text`, as `read_yaml` gives them. `path` names it in messages."""
    try:
        return _Builder(path).build(yaml.compose(text, Loader=yaml.SafeLoader), 0)
    except RecursionError:
        raise BadInput(f"{path} is nested more than {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_message(path, text, error)) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise BadInput(f"{path} is not YAML text: {str(error).splitlines()[0]}") from None


def validate(schema: type[Schema], data: Any, source: str) -> Schema:
    """Build `schema` from `data`, or raise `BadInput` for its first problem. `source` names it in messages."""
    if not isinstance(data, Mapping):
        raise BadInput(f"{source} must hold `key: value` lines, such as `{next(iter(schema.model_fields))}: ...`.")
    try:
        return schema.model_validate(dict(data))
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise BadInput(f"{source}: {_explain(schema, problems[0])}") from None


def _explain(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors for someone who is editing the file."""
    location = [part for part in problem["loc"] if not str(part).startswith("(")]  # less a union's tag
    where = ".".join(map(str, location))
    if problem["type"] == "extra_forbidden":
        *parents, key = location
        for parent in parents:
            if parent in schema.model_fields:
                schema = _schema_in(schema.model_fields[parent].annotation) or schema
        return f"unknown key `{where}`. {nearest(str(key), schema.model_fields)}"
    if problem["type"] == "missing":
        return f"the key `{where}` is missing."
    if problem["type"] == "value_error":
        cause = problem["msg"].removeprefix("Value error, ")
        return f"`{where}`: {cause}" if where else cause
    message = f"`{where}` is {str(problem['input'])[:80]!r}, but {problem['msg'].replace('Input', 'it', 1)}."
    if problem["type"] == "string_type" and isinstance(problem["input"], dict):
        message += " Put text that starts with { in quotes."
    return message


def _schema_in(annotation: Any) -> type[BaseModel] | None:
    """Find the model inside an annotation such as `dict[str, Task]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_schema_in, get_args(annotation))), None)


def _read_text(path: Path, what: str) -> str:
    """Read and decode the file, with a warning if it is not UTF-8."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{path} is over {size(MAX_FILE_BYTES)}, too large for a {what}. Is it the right file?")
    encoding = detect_encoding(io.BytesIO(data))
    label = encoding_label(encoding)
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise BadInput(f"{path} is not valid {label} text. Save the {what} as UTF-8.") from None
    if encoding != "utf-8":
        logger.warning("Read the %s %s as %s. If that is wrong, save it as UTF-8.", what, path, label)
    return text.removeprefix("\ufeff")


def _syntax_message(path: str, text: str, error: yaml.MarkedYAMLError) -> str:
    """Word a syntax error, naming the usual causes: tabs, Markdown fences, no-break spaces and missing quotes."""
    mark = error.problem_mark or error.context_mark
    line_number = mark.line + 1 if mark else 1
    column = mark.column if mark else 0
    lines = text.splitlines()
    line = lines[line_number - 1] if line_number <= len(lines) else ""
    if "\t" in line[: column + 1]:
        return f"{path}, line {line_number}: YAML does not allow a tab here. Use spaces."
    if line.startswith("```"):
        return f"{path}, line {line_number}: this is a Markdown fence, not YAML. Remove the line."
    for number, earlier in enumerate(lines[:line_number], 1):
        if re.match(r" *\xa0| *[\w-]+:\xa0", earlier):
            return f"{path}, line {number}: there is a no-break space, as pasted from a web page. Retype it as a space."
    return (
        f"{path}, line {line_number}: {error.problem}. Text that holds `: ` or starts with `{{` "
        "needs quotes, or `|` after the key and the text indented below it."
    )


class _Builder:
    """Builds plain values from YAML's nodes. It refuses tags, repeated keys, and aliases that expand too far."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.num_nodes = 0

    def build(self, node: yaml.Node | None, depth: int) -> Any:
        self.num_nodes += 1
        if depth > MAX_DEPTH or self.num_nodes > MAX_NODES:
            raise BadInput(f"{self.path} is over {MAX_DEPTH} levels deep or holds over {MAX_NODES:,} values.")
        if node is None or node.tag.endswith(":null"):
            return None
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise BadInput(f"{self._location(node)}: tags are not allowed. Put text that starts with ! in quotes.")
        if isinstance(node, yaml.ScalarNode):
            return unquoted(node.value) if node.style is None else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._mapping(node, depth)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise BadInput(f"{self._location(key)}: put text that starts with {{ or [ in quotes.")
            if key.value in own:
                raise BadInput(f"{self._location(key)}: the key `{key.value}` is given twice. Keep one.")
            built = self.build(value, depth + 1)
            if key.tag.endswith(":merge") and isinstance(built, dict):
                merged |= built
            else:
                own[key.value] = built
        return merged | own

    def _location(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"
