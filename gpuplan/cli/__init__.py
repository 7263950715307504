"""The `gpuplan` command. Each subcommand imports what it needs only when it runs."""

import os
import sys
from collections.abc import Sequence

from gpuplan.cli import bench, doctor, download, flags, inspect, plan, run, serve, submit, watch
from gpuplan.errors import INTERRUPTED, BadInput, GpuplanError, nearest
from gpuplan.log import configure_logging
from gpuplan.tui.plain.render import printable
from gpuplan.tui.terminal import has_terminal, print_in_any_locale

COMMANDS = {
    command.__name__.rpartition(".")[2]: command
    for command in (inspect, plan, run, watch, serve, bench, download, submit, doctor)
}
# Their values are another program's flags, which argparse would take for ours.
_VERBATIM = ("--directive", "--submit-flags")


def main(arguments: Sequence[str] | None = None) -> int:
    print_in_any_locale()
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
        from gpuplan.launcher.pool.software import package_version

        print(f"gpuplan {package_version('gpuplan')}")
        return 0
    if not arguments and has_terminal():
        arguments = ["inspect", "--watch"]
    while (at := next((n for n, word in enumerate(arguments[:-1]) if word in _VERBATIM), None)) is not None:
        arguments[at : at + 2] = ["=".join(arguments[at : at + 2])]
    parser = flags.Parser(
        prog="gpuplan", description="Run a Hugging Face model over a table, planned from free GPU memory."
    )
    parser.add_argument("--version", action="store_true", help="show the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.configure(subparser)
        flags.add_verbose(subparser)
    options, unknown = parser.parse_known_args(arguments)
    if options.command is None:
        parser.print_help()
        return 2 if arguments else 0
    if unknown:
        known = subparsers.choices[options.command]._option_string_actions
        hint = f" {nearest(unknown[0].partition('=')[0], known)}" if unknown[0].startswith("-") else ""
        raise BadInput(f"`gpuplan {options.command}` does not take `{unknown[0]}`.{hint}")
    configure_logging(options.verbose)
    return int(COMMANDS[options.command].main(options))
