"""Write a commented job file that names a table's columns."""

import json
import os
import shlex
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from gpuplan.cli.arguments import flags
from gpuplan.errors import BadInput
from gpuplan.tui.terminal import print_path

EXAMPLES = """gpuplan init Qwen/Qwen3-8B reviews.csv
gpuplan init reviews.csv -o rate.yaml"""
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_ROWS = 100
MAX_COLUMNS_NAMED = 100
# The keys that most jobs go on to use, each with a value to start from.
_OFFERED = {
    "system": "You are a careful assistant.",
    "max_new_tokens": "256",
    "temperature": "0.7",
    "fields": "{score: 1..5, verdict: [good, bad]}",
    "schema": "answer.schema.json",
    "too_long": "truncate",
    "keep": "none",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=f"a Hub id or a folder (default: {SMALL_MODEL})")
    parser.add_argument("data", metavar="DATA", nargs="*", help="the table")
    parser.add_argument("-o", "--output", metavar="JOB", type=Path, default=Path("job.yaml"), help="default: job.yaml")
    flags.add_reading(parser)


def main(arguments: Namespace) -> int:
    model, data = arguments.model, arguments.data
    if model and (os.path.isfile(model) or (os.path.isdir(model) and not data and not _is_model_folder(model))):
        model, data = None, [model, *data]
    columns, main_column = _columns(data, arguments) if data else ([], "text")
    try:
        with arguments.output.open("x", encoding="utf-8") as file:
            file.write(_job_text(model or SMALL_MODEL, columns, main_column))
    except FileExistsError:
        raise BadInput(f"{arguments.output} exists. Choose another name with -o.") from None
    except OSError as error:
        raise BadInput(f"cannot write {arguments.output}: {error.strerror}. Choose another name with -o.") from None
    print_path(str(arguments.output))
    command = shlex.join(["gpuplan", "run", str(arguments.output), *(data or ["DATA"]), "--preview", "3"])
    print(f"Add your instruction to its prompt, and try it: {command}", file=sys.stderr)
    return 0


def _is_model_folder(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in ("config.json", "adapter_config.json"))


def _columns(data: Sequence[str], arguments: Namespace) -> tuple[list[str], str]:
    """The columns that a prompt can name, and the one with the most text."""
    from gpuplan.api.options import Options
    from gpuplan.job.spec.template import Template
    from gpuplan.job.table import TableFiles, cell_text, open_files
    from gpuplan.job.table.cells import is_media

    with open_files(TableFiles.find(data), Options.of(flags.options_in(arguments)).reading, ()) as table:
        names = [" ".join(name.split()) for name in table.columns]
        rows = list(islice(table.rows, SAMPLE_ROWS))
    lengths = {
        name: sum(len(cell_text(row[index])) for row in rows if not is_media(row[index]))
        for index, name in enumerate(names)
        if name.isprintable() and Template.parse(f"{{{name}}}") == Template.cell(name)
    }
    if not lengths:
        raise BadInput("the table has no column that a prompt could name. If its header was misread, see --header-row.")
    return list(lengths), max(lengths, key=lambda name: lengths[name])


def _job_text(model: str, columns: Sequence[str], main_column: str) -> str:
    from gpuplan.job.spec.job import Job

    def about(key: str) -> str:
        return f"# {Job.model_fields[key].description}"

    named = ", ".join(f"{{{name}}}" for name in columns[:MAX_COLUMNS_NAMED])
    listing = f"The table's columns: {named}" if named else ""
    lines = [
        "# A gpuplan job. `gpuplan schema --help` shows how an editor can offer every key.",
        "",
        about("model"),
        f"model: {json.dumps(model, ensure_ascii=not model.isprintable())}",
        "",
        f"{about('prompt')} Write your instruction beside it.",
        *textwrap.wrap(listing, 100, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False),
        "prompt: |-",
        f"  {{{main_column}}}",
    ]
    for key, value in _OFFERED.items():
        lines += ["", about(key), f"# {key}: {value}"]
    return "\n".join(lines) + "\n"
