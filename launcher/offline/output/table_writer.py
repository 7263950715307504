"""Write a run's table and its reports, each no more readable than the inputs."""

import hashlib
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from gpuplan.errors import GpuplanError
from gpuplan.job.table import remove_draft, write_table
from gpuplan.job.table.table import Row
from gpuplan.launcher.ipc.commands import RunConfig, folder_for
from gpuplan.launcher.ipc.report import Report
from gpuplan.launcher.offline.output import sheet_limits
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.output.output_file import OutputFile
from gpuplan.launcher.offline.output.output_rows import OutputRows
from gpuplan.launcher.offline.output.report import write_report
from gpuplan.launcher.offline.output.tally import Tally
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.run_dir import REPORT, RunDir
from gpuplan.planner.hardware.host import user_cache
from gpuplan.privacy import OWNER, Readers, make_private_folder, readers_of


class TableWriter:
    """Making it refuses an output that is not gpuplan's. A shard writes only the report in its own folder."""

    def __init__(self, config: RunConfig, row_store: RowStore, run_dir: RunDir) -> None:
        self._config = config
        self._row_store = row_store
        self._run_dir = run_dir
        self._output: OutputFile | None = None
        if config.output and config.data.shard:  # so that it is not the gathering run that finds out
            OutputFile(config.output, folder_for(config.output), config.overwrite).check_replaceable()
        elif config.output:
            self._output = OutputFile(config.output, run_dir.path, config.overwrite)
            remove_draft(config.output)
            self._output.check_replaceable()
            if config.fresh:
                self._output.forget_origin()
        self._readers = {path: self._readers_at(path) for path in (config.output, config.report) if path}

    def write(
        self, output_rows: OutputRows, tally: Tally, journal: Journal, made_with: Sequence[str]
    ) -> tuple[list[Row], list[str]]:
        """Write the table and count its rows. Returns them if the caller wants them, and notes for the user.

        `made_with` are the journal's sections that the answers come from.
        """
        output = self._output
        is_workbook = output and sheet_limits.is_workbook(output.path)
        whole_table = sheet_limits.whole_table_beside(output.path) if output and is_workbook else None
        rows: Iterable[Row] = output_rows.rows(tally, whole_table.name if whole_table else None)
        returned: list[Row] = []
        if self._config.return_rows:
            rows = returned = list(rows)
        if output is None:
            deque(rows, maxlen=0)
            return returned, []
        write = partial(self._write, output_rows.outputs, journal, made_with, self._readers[output.path])
        notes = write(output, rows)
        if whole_table and tally.overlong:
            make_private_folder(records := self._run_dir.path / "whole")
            notes += write(OutputFile(whole_table, records, self._config.overwrite), output_rows.rows())
        return returned, notes

    def write_report(self, report: Report) -> None:
        if self._config.report and not self._config.data.shard:
            write_report(self._config.report, report, self._readers[self._config.report])
        write_report(self._run_dir.path / REPORT, report, OWNER)

    def _readers_at(self, destination: Path) -> Readers:
        """Who may read a file of this run's. A table in memory is its owner's alone."""
        tables = self._row_store.paths
        return OWNER if tables is None else readers_of([*tables, *filter(None, [self._config.job_file])], destination)

    def _write(
        self,
        outputs: Outputs,
        journal: Journal,
        made_with: Sequence[str],
        readers: Readers,
        output: OutputFile,
        rows: Iterable[Row],
    ) -> list[str]:
        """Write one file, and return notes. If its folder is gone for good, it goes into the user's cache."""
        row_store = self._row_store
        write = partial(
            write_table,
            columns=(*outputs.kept_names, *outputs.names),
            rows=rows,
            style=row_store.style,
            generated=outputs.generated,
            guarded=outputs.free_text if self._config.formula_guard else (),
        )
        if not self._run_dir.keep():
            rescued = user_cache() / "gpuplan" / "rescued" / f"{time.time_ns()}-{output.path.name}"
            make_private_folder(rescued.parent)
            write(rescued)
            raise GpuplanError(f"the folder of {output.path} is gone, and cannot be made. The table is in {rescued}.")
        journal.keep()
        move = partial(output.replace, num_rows=row_store.n_rows, origins_of=partial(self._origins, made_with))
        return write(output.path, move_into_place=move, readers=readers) + output.notes

    def _origins(self, made_with: Sequence[str], num_rows: int) -> Iterator[str]:
        """Digests of all that a table of so many of the rows is made from."""
        job = self._config.job.model_dump_json(exclude_defaults=True)
        for rows in self._row_store.digests(num_rows):
            yield hashlib.sha256(ascii([job, list(made_with), rows]).encode()).hexdigest()
