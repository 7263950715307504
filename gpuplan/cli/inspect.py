"""Show each card's free memory, who holds the rest, and the links."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.errors import BadInput
from gpuplan.tui.terminal import has_terminal

if TYPE_CHECKING:
    from gpuplan.planner.hardware.types import Hardware

REPEAT_SECONDS = 10
EXAMPLES = """gpuplan inspect
gpuplan inspect --save-profile server.yaml"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--watch", action="store_true", help="keep a live view open, as plain `gpuplan` does")
    parser.add_argument("--no-tui", action="store_true", help="with --watch: print it again and again, as in a pipe")
    parser.add_argument("--save-profile", metavar="FILE", type=Path, help="write a profile for `plan --hardware`")


def main(arguments: Namespace) -> int:
    from gpuplan.planner.hardware.detect import snapshot

    if arguments.watch:
        return _watch(arguments)
    hardware = snapshot()
    print(_shown(hardware, arguments.json, indent=2))
    if arguments.save_profile:
        from gpuplan.planner.hardware.profiles import save_profile

        save_profile(hardware, arguments.save_profile)
        print(f"Saved {arguments.save_profile}", file=sys.stderr)
    return 0


def _watch(arguments: Namespace) -> int:
    from gpuplan.planner.hardware.detect import snapshot

    if arguments.save_profile:
        raise BadInput("--save-profile records one moment, so it cannot go with --watch.")
    if has_terminal() and not arguments.no_tui and not arguments.json:
        from gpuplan.tui.opening import show_machine

        return show_machine()
    while True:
        text = _shown(snapshot(), arguments.json, indent=None)
        print(text if arguments.json else f"{time.strftime('%F %T')}\n{text}\n", flush=True)
        time.sleep(REPEAT_SECONDS)


def _shown(hardware: "Hardware", as_json: bool, indent: int | None) -> str:
    from gpuplan.launcher.sharing.overview import read_sharing
    from gpuplan.tui.plain.render import hardware_text

    sharing = read_sharing(hardware)
    if as_json:
        return json.dumps(sharing.added_to(hardware.to_json()), indent=indent)
    return hardware_text(hardware, sharing)
