"""Browse a run's table, finished or not; or write what is done so far."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpuplan.tui.plain.render import printable
from gpuplan.tui.terminal import has_terminal, print_path

PRINTED_ROWS = 20
PRINTED_CHARS = 60  # of a cell
EXAMPLES = """gpuplan show reviews.out.csv
gpuplan show reviews.out.csv -o so-far.parquet"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("table", metavar="OUT", type=Path, help="the run's output, which need not be written yet")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="write the table as it stands")
    parser.add_argument("--overwrite", action="store_true", help="replace a FILE that this command did not write")


def main(arguments: Namespace) -> int:
    from gpuplan.job.table import cell_text
    from gpuplan.launcher.offline.browsing.saved_table import SavedTable

    table = SavedTable(arguments.table)
    if arguments.output:
        from gpuplan.launcher.offline.browsing.export import export

        for note in export(table, arguments.output, arguments.overwrite):
            print(printable(f"warning: {note}"), file=sys.stderr)
        print_path(arguments.output)
        return 0
    if has_terminal():
        from gpuplan.tui.table_app import show_table

        return show_table(table)
    rows = table.rows(range(min(PRINTED_ROWS, len(table))))
    for cells in (("row", *table.columns), *((row.number, *row.cells) for row in rows)):
        print(*(printable(" ".join(cell_text(cell).split())[:PRINTED_CHARS]) for cell in cells), sep="\t")
    print(f"The first {len(rows):,} of {len(table):,} rows, shortened. -o writes all of them.", file=sys.stderr)
    return 0
