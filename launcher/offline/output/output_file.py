"""Replacing a run's output without losing what was there: a file of the user's, or an earlier job's table."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.privacy import write_file

_UNFINISHED = "writing"  # version 1's record of a write that was under way


class OutputFile:
    """The output's path, with the run folder's record of the table that gpuplan last wrote there.

    `written` holds that table's digest and, while it is being replaced, the next one's on a second line.
    `origin.json` says what it was made from.
    """

    def __init__(self, path: Path, folder: Path, overwrite: bool) -> None:
        self.path = path
        self._folder = folder
        self._overwrite = overwrite
        self._digests = self._read("written").split()
        self._origin: tuple[int, str] | None = None  # how many rows it has, and a digest of those and of the job
        with contextlib.suppress(ValueError, KeyError, TypeError):
            origin = json.loads(self._read("origin.json"))
            self._origin = (int(origin["rows"]), origin["digest"])
        self.notes: list[str] = []

    def check_replaceable(self) -> None:
        """Raise unless the output is absent, empty, or as gpuplan left it."""
        if self._is_foreign():
            how = "has been changed since gpuplan wrote it" if self._digests else "exists, and gpuplan did not write it"
            raise BadInput(f"{self.path} {how}. Choose another output with -o, or pass --overwrite.")

    def replace(self, draft: Path, target: Path, num_rows: int, origins_of: Callable[[int], Iterator[str]]) -> None:
        """Move a finished draft to the output's real path.

        `origins_of` digests the job with each choice of so many rows that the draft holds, its first rows first.
        """
        digest = _digest(draft)
        if self._is_foreign():
            ours = shutil.move(draft, self._folder / self.path.name)
            raise BadInput(
                f"{self.path} was saved by something else during the run, and is left as it is. "
                f"This run's table is in {ours}; the same command with --overwrite puts it in place."
            )
        is_continued = self._origin is not None and self._origin[1] in origins_of(self._origin[0])
        if not (is_continued or self._overwrite) and _has_content(target) and _digest(target) != digest:
            self.notes.append(f"{self.path} held another job's table, which is kept as {self._keep(target)}.")
        self._record("written", "\n".join([*self._digests, digest]))
        os.replace(draft, target)
        self._record("written", digest)
        self._record("origin.json", json.dumps({"version": 1, "rows": num_rows, "digest": next(origins_of(num_rows))}))

    def forget_origin(self) -> None:
        """Note that the table's answers are no longer the journal's, so that the next does not continue it."""
        self._origin = None
        with contextlib.suppress(OSError):
            (self._folder / "origin.json").unlink()

    def _is_foreign(self) -> bool:
        if self._overwrite or _UNFINISHED in self._digests:
            return False
        return _has_content(self.path) and _digest(self.path) not in self._digests

    def _keep(self, table: Path) -> Path:
        written_at = time.strftime("%Y%m%d-%H%M%S", time.localtime(table.stat().st_mtime))
        kept = self._folder / "replaced" / f"{written_at}-{_digest(table)[:6]}{self.path.suffix}"
        try:
            kept.parent.mkdir(exist_ok=True)
            shutil.copy2(table, kept)
        except OSError as error:
            raise GpuplanError(
                f"cannot keep the table that is in {self.path}: {error.strerror}. "
                "Move it away or pass --overwrite; the new answers are in the journal."
            ) from None
        return kept

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def _record(self, name: str, text: str) -> None:
        write_file(self._folder / name, text.encode())


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
