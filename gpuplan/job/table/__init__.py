"""Tables in and out: read as they were saved, written back unharmed. See docs/tables.md."""

from gpuplan.job.table.cells import cell_text
from gpuplan.job.table.columns import find_column
from gpuplan.job.table.reading import open_table
from gpuplan.job.table.table import ReadOptions, Table
from gpuplan.job.table.writing import check_output, default_output, write_table

__all__ = [
    "ReadOptions",
    "Table",
    "cell_text",
    "check_output",
    "default_output",
    "find_column",
    "open_table",
    "write_table",
]
