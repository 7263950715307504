"""The `gpuplan` command. Each subcommand imports what it needs only when it runs."""

import os
import sys
import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import Any

from gpuplan.cli import (
    ask,
    bench,
    completion,
    doctor,
    download,
    init,
    inspect,
    plan,
    run,
    schema,
    serve,
    show,
    stop,
    submit,
    try_,
    watch,
)
from gpuplan.cli.arguments import flags
from gpuplan.errors import INTERRUPTED, BadInput, GpuplanError, nearest
from gpuplan.log import configure_logging
from gpuplan.tui.plain.render import printable
from gpuplan.tui.terminal import has_terminal, print_in_any_locale

COMMANDS = {
    command.__name__.rpartition(".")[2].removesuffix("_"): command
    for command in (
        run,
        init,
        plan,
        try_,
        inspect,
        watch,
        show,
        stop,
        ask,
        serve,
        bench,
        download,
        submit,
        doctor,
        schema,
        completion,
    )
}
EXAMPLES = """gpuplan run Qwen/Qwen3-8B reviews.csv --prompt "Summarise: {text}"
gpuplan init Qwen/Qwen3-8B reviews.csv   # writes job.yaml
gpuplan run job.yaml reviews.csv
gpuplan                                  # the cards, and who is on them"""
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


def build_parser() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """The command's parser, and each subcommand's."""

    def with_examples(examples: str) -> dict[str, Any]:
        return {
            "epilog": f"examples:\n{textwrap.indent(examples, '  ')}",
            "formatter_class": RawDescriptionHelpFormatter,
        }

    description = "Run a Hugging Face model over a table, planned from free GPU memory."
    parser = flags.Parser(prog="gpuplan", description=description, **with_examples(EXAMPLES))
    parser.add_argument("--version", action="store_true", help="show the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            allow_abbrev=False,
            **with_examples(command.EXAMPLES),
        )
        command.configure(subparser)
        flags.add_verbose(subparser)
    return parser, dict(subparsers.choices)


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        from gpuplan.planner.hardware.packages import package_version

        print(f"gpuplan {package_version('gpuplan')}")
        return 0
    if not arguments and has_terminal():
        arguments = ["inspect", "--watch"]
    program: list[str] = []
    if arguments[:1] == ["ask"] and "--" in arguments:  # the rest is another program's
        arguments, program = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    while (at := next((n for n, word in enumerate(arguments[:-1]) if word in _VERBATIM), None)) is not None:
        arguments[at : at + 2] = ["=".join(arguments[at : at + 2])]
    parser, subparsers = build_parser()
    options, unknown = parser.parse_known_args(arguments, Namespace(program=program))
    if options.command is None:
        parser.print_help()
        return 2 if arguments else 0
    if getattr(options, "data", None) == [] and unknown and not any(word.startswith("-") for word in unknown):
        options.data, unknown = unknown, []  # argparse gives up an optional positional at the first flag
    if unknown:
        known = subparsers[options.command]._option_string_actions
        hint = f" {nearest(unknown[0].partition('=')[0], known)}" if unknown[0].startswith("-") else ""
        if options.command == "ask" and not hint:
            hint = " Put `--` before the command to run."
        raise BadInput(f"`gpuplan {options.command}` does not take `{unknown[0]}`.{hint}")
    configure_logging(options.verbose)
    return int(COMMANDS[options.command].main(options))
