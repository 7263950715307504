"""`layout.json`: all that a viewer needs, beside the journal, to put a run's rows together."""

import base64
from typing import Any, Literal

from pydantic import BaseModel

from gpuplan.job.table import Style

LAYOUT = "layout.json"


class StepFile(BaseModel):
    """A step that has begun."""

    tasks: list[int]
    section: str  # of the journal
    keys: str  # the file of its work items' journal keys


class SavedStyle(BaseModel):
    """How the input was saved."""

    delimiter: str
    bom: bool
    line_end: str
    arrow_schema: str | None  # in base64

    @classmethod
    def of(cls, style: Style) -> "SavedStyle":
        schema = None
        if style.arrow_types:
            import pyarrow as pa

            schema = base64.b64encode(pa.schema(style.arrow_types.items()).serialize()).decode()
        return cls(delimiter=style.delimiter, bom=style.bom, line_end=style.line_end, arrow_schema=schema)

    def restored(self) -> Style:
        types = {}
        if self.arrow_schema:
            import pyarrow as pa

            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.arrow_schema)))
            types = {field.name: field.type for field in schema}
        return Style(self.delimiter, self.bom, self.line_end, types)


class Layout(BaseModel):
    """The files that it names never change, so they can be read with no lock. A run replaces them, and then this."""

    version: Literal[1] = 1
    job: dict[str, Any]
    tasks: dict[str, dict[str, Any]]  # each with its model's kind, and all that it inherits
    thinking: list[str]  # the tasks whose model reasons
    unasked_limits: list[int | None]  # by task
    inputs: list[str]  # the input's columns
    sources: list[str] | None  # the files whose readers may read the table. None: its owner alone
    style: SavedStyle
    formula_guard: bool
    num_rows: int
    rows: str  # the file of the input's cells
    steps: list[StepFile]
