"""Test this machine: driver, links, each fast path, each layout, recovery, and memory predictions."""

import json
import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from gpuplan.cli.arguments import flags

EXAMPLES = "gpuplan doctor --devices 0,1"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--devices", help="as for `run`; default: every visible GPU, or the CPU as two devices")
    flags.add_without(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: Namespace) -> int:
    from gpuplan.api.options import Options
    from gpuplan.launcher.doctor.checks import run_checks
    from gpuplan.planner.hardware.detect import snapshot
    from gpuplan.planner.search.options import offered_devices

    offered_devices(snapshot(arguments.devices), arguments.devices)  # a wrong flag is no fault of the machine
    without = Options.of({"without": arguments.without}).without
    checks = []
    for check in run_checks(arguments.devices, without):
        checks.append(check)
        if not arguments.json:
            print(_lines(check.name, check.status, check.detail), flush=True)
    if arguments.json:
        print(json.dumps({"checks": [asdict(check) for check in checks]}, indent=2))
    return int(any(check.status == "FAILED" for check in checks))


def _lines(name: str, status: str, detail: str) -> str:
    """Wrap the detail beside its name. Its later lines stay whole, since they hold commands to copy."""
    first, *rest = detail.splitlines() or [""]
    indent = " " * 36
    wrapped = textwrap.fill(first, 120, initial_indent=f"{name:<25} {status:<10}", subsequent_indent=indent)
    return "\n".join([wrapped, *(indent + line.strip() for line in rest)])
