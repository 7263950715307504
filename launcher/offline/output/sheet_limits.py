"""Cells that are too long for a workbook: refused before the run where that is known, and else kept beside it."""

from collections.abc import Sequence
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.job.table import cell_text
from gpuplan.job.table.table import MAX_SHEET_CELL_CHARS
from gpuplan.launcher.offline.chain import Chain

CHARS_A_NUMBER = 22  # of a vector, as JSON
_LIMIT = f"a workbook's cell holds {MAX_SHEET_CELL_CHARS:,} characters"
_CURE = "Write .parquet, .jsonl or .csv with -o"


def is_workbook(output: Path) -> bool:
    return output.suffix.lower() == ".xlsx"


def whole_table_beside(workbook: Path) -> Path:
    return workbook.with_name(f"{workbook.name}.jsonl")


def check_fits_a_workbook(chain: Chain) -> None:
    for processor in chain.processors.values():
        if processor.dimensions * CHARS_A_NUMBER > MAX_SHEET_CELL_CHARS:
            raise BadInput(f"{_LIMIT}, which is too few for a vector of {processor.dimensions:,} numbers. {_CURE}.")
    outputs = chain.outputs
    for number, row in enumerate(chain.row_store.rows(), 1):
        if names := _overlong(outputs.kept_names, [row[index] for index in outputs.kept]):
            raise BadInput(
                f"{_LIMIT}, and row {number} of `{names[0]}` has more. {_CURE}, or leave it out with `keep`."
            )


def overlong_error(names: Sequence[str], cells: Sequence[object], whole_table: str) -> str | None:
    if overlong := _overlong(names, cells):
        return f"`{overlong[0]}` is cut, since {_LIMIT}; it is whole in {whole_table}"
    return None


def _overlong(names: Sequence[str], cells: Sequence[object]) -> list[str]:
    return [name for name, cell in zip(names, cells, strict=False) if len(cell_text(cell)) > MAX_SHEET_CELL_CHARS]
