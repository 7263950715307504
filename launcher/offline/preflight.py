"""Check where a run will write, before any work."""

import os

from gpuplan.errors import BadInput
from gpuplan.job.table import check_output
from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.offline.report import is_report


def check_paths(config: RunConfig) -> None:
    source = config.data.source
    if config.output:
        check_output(config.output)
    for path, what in ((config.output, "output"), (config.report, "report")):
        if path and isinstance(source, str) and path.exists() and os.path.exists(source) and path.samefile(source):
            raise BadInput(f"the {what} would overwrite the input, {source}. Give it another name.")
    if report := config.report:
        if not os.access(report.parent, os.W_OK) or report.is_dir():
            raise BadInput(f"cannot write the report {report}. Choose a file in a folder that you may write in.")
        if config.output and report.resolve() == config.output.resolve():
            raise BadInput("the report and the output are the same file. Give one another name.")
        if report.is_file() and report.stat().st_size and not config.overwrite and not is_report(report):
            raise BadInput(f"{report} exists, and is not a gpuplan report. Choose another name, or pass --overwrite.")
