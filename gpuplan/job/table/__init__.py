"""Reading and writing tables, a row at a time. See docs/tables.md."""

from gpuplan.job.table.cells import cell_text
from gpuplan.job.table.columns import find_column
from gpuplan.job.table.files import TableFiles
from gpuplan.job.table.joining import open_files
from gpuplan.job.table.reading import open_table
from gpuplan.job.table.table import ReadOptions, Style, Table
from gpuplan.job.table.writing import check_output, default_output, remove_draft, write_table

__all__ = [
    "ReadOptions",
    "Style",
    "Table",
    "TableFiles",
    "cell_text",
    "check_output",
    "default_output",
    "find_column",
    "open_files",
    "open_table",
    "remove_draft",
    "write_table",
]
