"""Reading a whole table, for tests to compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuplan.job.table import ReadOptions, Style, TableFiles, cell_text, find_column, open_files


@dataclass(frozen=True)
class Whole:
    columns: tuple[str, ...]
    rows: list[tuple[object, ...]]
    notes: str
    style: Style

    @property
    def texts(self) -> list[str]:
        position = find_column(self.columns, "text")
        return [cell_text(row[position]) for row in self.rows]


def read(source: Path | str | list[Path], wanted: Sequence[str] = ("text",), **options: Any) -> Whole:
    files = TableFiles.find(list(map(str, source)) if isinstance(source, list) else str(source))
    with open_files(files, ReadOptions(**options), wanted) as table:
        return Whole(table.columns, list(table.rows), " ".join(table.notes), table.style)


def save(path: Path, content: str | bytes) -> Path:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
