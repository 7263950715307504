"""`gpuplan run --preview N`: what the model reads, and what it says, for the first rows."""

import tempfile
from argparse import Namespace
from pathlib import Path

from gpuplan.api.options import Options
from gpuplan.api.runner import EventPrinter, follow
from gpuplan.cli.arguments import flags, job_flags
from gpuplan.errors import ROWS_FAILED
from gpuplan.launcher.client import SupervisorClient
from gpuplan.launcher.ipc.commands import Data, RunConfig, source_of
from gpuplan.launcher.ipc.events import Finished
from gpuplan.tui.plain.render import printable


def preview(arguments: Namespace) -> int:
    options = Options.of(flags.options_in(arguments) | {"limit": arguments.preview}, runs_here=not arguments.ray)
    job = job_flags.table_job_of(arguments)
    job = job.model_copy(update={"keep": (), "include": ("prompt", *job.include)})
    data = Data(source_of(arguments.data), options.reading, options.limit)
    with tempfile.TemporaryDirectory() as folder:
        config = RunConfig(
            job,
            data,
            options.constraints,
            Path(folder),
            None,
            pool_config=options.pool_config,
            return_rows=True,
            ray=arguments.ray,
        )
        finished = follow(SupervisorClient(config), EventPrinter(quiet=False), Finished)
    for number, row in enumerate(finished.rows, 1):
        cells = [(name, cell) for name, cell in zip(finished.columns, row, strict=True) if cell is not None]
        print(f"===== row {number}")
        for name, cell in sorted(cells, key=lambda entry: not entry[0].endswith("prompt")):
            print(printable(f"----- {name}\n{cell}" if isinstance(cell, str) else f"----- {name}: {cell}"))
    return ROWS_FAILED if finished.report["rows_failed"] else 0
