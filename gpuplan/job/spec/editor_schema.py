"""The job file's JSON Schema, for editors. It is made from the classes that read the file."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from gpuplan.job.spec.base_model import listed
from gpuplan.job.spec.job import Job

# What a key's own validator takes, beyond its type.
_ALSO: dict[str, JsonSchemaValue] = {
    "chat": {"const": "auto"},
    "include": {"const": "none"},
    "schema": {"type": "string"},
}


class _AsWritten(GenerateJsonSchema):
    """Describes what may be written, where pydantic describes what it becomes."""

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().function_before_schema(schema)
        return {"anyOf": [described, described["items"]]} if schema["function"]["function"] is listed else described


def job_file_schema() -> JsonSchemaValue:
    schema = Job.model_json_schema(schema_generator=_AsWritten)
    for section in (schema, schema["$defs"]["ModelTask"]):
        for key, described in section["properties"].items():
            del described["title"]
            about = {name: described.pop(name) for name in ("description", "default") if name in described}
            forms = described.get("anyOf", [described])
            blank = [] if {"type": "null"} in forms else [{"type": "null"}]  # a key with no value takes its default
            section["properties"][key] = about | {"anyOf": [*forms, *([_ALSO[key]] if key in _ALSO else []), *blank]}
    return {"$schema": _AsWritten.schema_dialect} | schema | {"title": "gpuplan job file"}
