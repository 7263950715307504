"""Check where a run will write, before any work."""

import os

from gpuplan.errors import BadInput
from gpuplan.job.table import check_output
from gpuplan.launcher.ipc.commands import RunConfig


def check_paths(order: RunConfig) -> None:
    source = order.data.source
    if order.output:
        check_output(order.output)
    for path, what in ((order.output, "output"), (order.report, "report")):
        if path and isinstance(source, str) and path.exists() and os.path.exists(source) and path.samefile(source):
            raise BadInput(f"the {what} would overwrite the input, {source}. Give it another name.")
    if report := order.report:
        if not os.access(report.parent, os.W_OK) or report.is_dir():
            raise BadInput(f"cannot write the report {report}. Choose a file in a folder that you may write in.")
        if order.output and report.resolve() == order.output.resolve():
            raise BadInput("the report and the output are the same file. Give one another name.")
        if report.is_file() and report.stat().st_size and not order.overwrite:
            with report.open("rb") as file:
                if b'"rows"' not in file.read(64):
                    raise BadInput(
                        f"{report} exists, and is not a gpuplan report. Choose another name, or pass --overwrite."
                    )
