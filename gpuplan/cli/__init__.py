"""The `gpuplan` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpuplan.cli import doctor, inspect, plan, run, watch
from gpuplan.errors import BadInput, GpuplanError, nearest
from gpuplan.tui.terminal import has_terminal
from gpuplan.tui.text import printable

COMMANDS = {"inspect": inspect, "plan": plan, "run": run, "watch": watch, "doctor": doctor}
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except GpuplanError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(f"gpuplan {version('gpuplan')}")
        return 0
    if not arguments and has_terminal():
        arguments = ["inspect", "--watch"]
    parser = _Parser(prog="gpuplan", description="Run a Hugging Face model over a table, planned from free GPU memory.")
    parser.add_argument("--version", action="store_true", help="show the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.configure(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    options, unknown = parser.parse_known_args(arguments)
    if options.command is None:
        parser.print_help()
        return 2 if arguments else 0
    if unknown:
        flags = subparsers.choices[options.command]._option_string_actions
        hint = f" {nearest(unknown[0].partition('=')[0], flags)}" if unknown[0].startswith("-") else ""
        raise BadInput(f"`gpuplan {options.command}` does not take `{unknown[0]}`.{hint}")
    return int(COMMANDS[options.command].main(options))
