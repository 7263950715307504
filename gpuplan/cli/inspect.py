"""Show each card's free memory, who holds the rest, and the links."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--save-profile", metavar="FILE", type=Path, help="write a profile for `plan --hardware`")


def main(arguments: Namespace) -> int:
    from gpuplan.planner.snapshot import snapshot
    from gpuplan.tui.text import hardware_text

    hardware = snapshot()
    print(json.dumps(hardware.to_json(), indent=2) if arguments.json else hardware_text(hardware))
    if arguments.save_profile:
        from gpuplan.planner.profile import save_profile

        save_profile(hardware, arguments.save_profile)
        print(f"Saved {arguments.save_profile}", file=sys.stderr)
    return 0
