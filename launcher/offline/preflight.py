"""What comes before any work: checking where a run will write, and reading its table."""

import os
from collections.abc import Sequence

from gpuplan.errors import BadInput
from gpuplan.job.spec.reports import read_report
from gpuplan.job.table import TableFiles, check_output
from gpuplan.launcher.ipc.commands import InMemoryTable, RunConfig, folder_for
from gpuplan.launcher.offline.storage.row_store import RowStore


def read_input(config: RunConfig) -> RowStore:
    """Check the paths, and read the table."""
    own = [config.output] if config.output and folder_for(config.output).is_dir() else []
    own += [config.report] if config.report and read_report(config.report) else []
    source = config.data.source
    files = None if isinstance(source, InMemoryTable) else TableFiles.find(source, own)
    _check_paths(config, files.paths if files else ())
    return RowStore(config.job, config.data, files)


def _check_paths(config: RunConfig, inputs: Sequence[str]) -> None:
    if config.output:
        check_output(config.output)
    for path, what in ((config.output, "output"), (config.report, "report")):
        if not (path and path.exists()):
            continue
        for source in filter(os.path.exists, inputs):
            if path.samefile(source):
                raise BadInput(f"the {what} would overwrite the input, {source}. Give it another name.")
    if report := config.report:
        if not os.access(report.parent, os.W_OK) or report.is_dir():
            raise BadInput(f"cannot write the report {report}. Choose a file in a folder that you may write in.")
        if config.output and report.resolve() == config.output.resolve():
            raise BadInput("the report and the output are the same file. Give one another name.")
        if report.is_file() and report.stat().st_size and not config.overwrite and not read_report(report):
            raise BadInput(f"{report} exists, and is not a gpuplan report. Choose another name, or pass --overwrite.")
