"""Flags that several commands share. Their values are checked where the Python API's are."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import Any, NoReturn

from gpuplan.errors import BadInput


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def positive(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise ArgumentTypeError(f"`{text}` is not a whole number from 1 up")
    return int(text)


def add_verbose(parser: ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="log each decision; a run's go to its log.txt")


def _add_switch(parser: ArgumentParser, flag: str, help: str) -> None:
    """A flag with a `--no-` form, which overrules a config file."""
    parser.add_argument(flag, action=BooleanOptionalAction, help=help)


def add_pool_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--no-tui", action="store_true", help="plain progress lines, as in a pipe")
    _add_switch(parser, "--wait", "queue until the job fits at its full precision")
    _add_switch(parser, "--grow", "add replicas on cards that free up")
    _add_switch(parser, "--give-way", "when asked, or when someone starts on its card, give up even the last replica")
    parser.add_argument("--after", metavar="RUN", help="start when that run of yours has ended: its output, id or pid")
    _add_switch(parser, "--notify", "send a message at the end, to GPUPLAN_NOTIFY_URL or the config's notify_url")
    parser.add_argument("--detach", action="store_true", help="go on in the background, past the end of an SSH session")
    parser.add_argument(
        "--hang-seconds",
        metavar="S",
        type=float,
        help="replace a worker that is silent this long (default: 180)",
    )


def add_layout(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("layout (what is not given is planned)")
    group.add_argument("--devices", help="3,4,5 as nvidia-smi numbers them, or UUIDs; cpu; cpu:2x1GiB")
    group.add_argument("--replicas", metavar="N", type=int, help="copies of the model")
    group.add_argument("--pipeline", metavar="N", type=int, help="stages that a copy's layers are divided into")
    group.add_argument("--tensor", metavar="N", type=int, help="devices that each layer is divided over")
    group.add_argument("--quantize", choices=["auto", "never", "int8", "nf4"], help="auto: only if nothing else fits")
    group.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="auto: what the device does natively",
    )
    group.add_argument("--kv-dtype", choices=["auto", "fp8"], help="fp8 halves the KV cache, and changes answers")
    group.add_argument("--max-gpus", metavar="N", type=int, help="use no more devices than this")
    group.add_argument("--batch", metavar="N", type=int, help="most sequences at once, a replica")
    group.add_argument(
        "--engine", choices=["auto", "tuned", "generate", "vllm"], help="generate: transformers' own loop"
    )
    group.add_argument("--max-memory", metavar="SIZE", help="take no more than this on a device, such as 20GiB")
    group.add_argument("--reserve", metavar="SIZE", help="leave this much free on each device")
    group.add_argument("--idle-only", action=BooleanOptionalAction, help="never use a card that someone else is on")
    group.add_argument(
        "--offload",
        action=BooleanOptionalAction,
        help="weights in host memory, if needed or twice as quick (default: on GPUs)",
    )
    add_without(parser)


def add_without(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--without",
        metavar="NAME,...",
        action="append",
        help="do without these fast paths: graphs, triton, or any that `gpuplan doctor` lists",
    )


def add_deadline(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--finish-within", metavar="TIME", help="the best precision that is predicted to finish in time, such as 2h"
    )


def add_reading(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading the table (what is not given is detected)")
    group.add_argument("--limit", metavar="N", type=int, help="only the first N rows")
    group.add_argument(
        "--sample", metavar="N", type=int, help="only N rows at random; the whole run keeps their answers"
    )
    group.add_argument("--delimiter", help="such as ';' or tab")
    group.add_argument("--encoding", help="such as cp1252")
    group.add_argument("--header-row", metavar="N", type=int, help="the line that holds the column names")
    group.add_argument("--quoting", choices=["minimal", "none"], help="none: quotes are plain text")
    group.add_argument("--sheet", help="of a workbook")


def words_for(parser: ArgumentParser, arguments: Namespace) -> list[str]:
    """The flags of one command that another's parser takes too, as they would be typed."""
    words = []
    for action in parser._actions:
        value = getattr(arguments, action.dest, action.default)
        if not action.option_strings or value == action.default:
            continue
        if isinstance(value, bool):
            words.append(action.option_strings[0 if value else -1])
        else:
            words += (f"{action.option_strings[-1]}={one}" for one in (value if isinstance(value, list) else [value]))
    return words


def options_in(arguments: Namespace) -> dict[str, Any]:
    from gpuplan.api.options import Options

    return {name: value for name, value in vars(arguments).items() if name in Options.model_fields}
