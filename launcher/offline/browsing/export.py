"""`gpuplan show -o`: write a run's table as it stands."""

import hashlib
import os
from functools import partial
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.job.table import check_output, write_table
from gpuplan.launcher.ipc.commands import folder_for
from gpuplan.launcher.offline.browsing.saved_table import SavedTable
from gpuplan.launcher.offline.output.output_file import OutputFile
from gpuplan.privacy import OWNER, make_private_folder, readers_of


def export(table: SavedTable, path: Path, overwrite: bool) -> list[str]:
    """Write every row, with what it has so far, and return notes. It replaces only what it has written before."""
    layout, outputs = table.layout, table.outputs
    check_output(path)
    real_path = os.path.realpath(path)
    if real_path in map(os.path.realpath, [table.output, *(layout.sources or ())]):
        raise BadInput(f"{path} is the run's own output or input. Give -o another name.")
    records = folder_for(table.output) / "shown" / hashlib.sha256(os.fsencode(real_path)).hexdigest()[:16]
    make_private_folder(records)
    output = OutputFile(path, records, overwrite)
    output.check_replaceable()
    origin = hashlib.sha256(ascii(layout.job).encode()).hexdigest()
    notes = write_table(
        path,
        table.columns,
        (row.cells for row in table.all_rows()),
        layout.style.restored(),
        outputs.generated,
        guarded=outputs.free_text if layout.formula_guard else (),
        move_into_place=partial(output.replace, num_rows=len(table), origins_of=lambda _: iter([origin])),
        readers=OWNER if layout.sources is None else readers_of(layout.sources, path),
    )
    return notes + output.notes
