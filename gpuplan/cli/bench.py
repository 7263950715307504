"""Measure load time, latency, tokens a second and memory at each batch size."""

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from gpuplan.cli.arguments import flags

if TYPE_CHECKING:
    from gpuplan.launcher.ipc.commands import BenchConfig

EXAMPLES = "gpuplan bench Qwen/Qwen3-8B --input-tokens 1000"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB_OR_MODEL", help="a job file, a Hub id or a folder")
    parser.add_argument("--input-tokens", metavar="N", type=flags.positive, default=128, help="default: 128")
    parser.add_argument("--max-new-tokens", metavar="N", type=flags.positive, default=100, help="default: 100")
    parser.add_argument("--cycles", metavar="N", type=flags.positive, default=3, help="batches of a size (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to stderr")
    flags.add_layout(parser)


def main(arguments: Namespace) -> int:
    from gpuplan.api.runner import EventPrinter, follow
    from gpuplan.cli.attach import extra_rank
    from gpuplan.launcher.client import SupervisorClient
    from gpuplan.launcher.ipc.events import Benched
    from gpuplan.tui.plain.bench import bench_text

    if extra_rank():
        return 0
    report = follow(SupervisorClient(config_of(arguments)), EventPrinter(quiet=False), Benched).report
    print(bench_text(report), file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 0


def config_of(arguments: Namespace) -> "BenchConfig":
    from gpuplan.api.options import Options
    from gpuplan.job.spec.job import read_model_job
    from gpuplan.launcher.ipc.commands import BenchConfig

    job = read_model_job(arguments.job).model_copy(update={"max_new_tokens": arguments.max_new_tokens})
    return BenchConfig(
        job, Options.of(flags.options_in(arguments)).constraints, arguments.input_tokens, arguments.cycles
    )
