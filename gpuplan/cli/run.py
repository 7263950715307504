"""Plan, launch and write the table. The same command resumes."""

import signal
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.cli import try_
from gpuplan.cli.arguments import flags, job_flags
from gpuplan.errors import INTERRUPTED
from gpuplan.tui.terminal import print_path

if TYPE_CHECKING:
    from gpuplan.launcher.ipc.commands import RunConfig

EXAMPLES = """gpuplan run Qwen/Qwen3-8B reviews.csv --prompt "Summarise: {text}"
gpuplan run Qwen/Qwen3-8B reviews.csv --prompt "Rate: {text}" --set fields.stars=1..5
gpuplan run sentence-transformers/all-MiniLM-L6-v2 notes/ --prompt "{text}" -o vectors.parquet
gpuplan run job.yaml shards/*.jsonl.zst --preview 3"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB_OR_MODEL", help="a job file or a report; or a Hub id or a folder, with --prompt"
    )
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, a glob or a folder; - for standard input")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help="default: NAME.out.csv, here, for NAME.csv")
    parser.add_argument("--report", metavar="FILE", type=Path, help="write the plan and the run's figures as JSON")
    parser.add_argument(
        "--preview", metavar="N", type=flags.positive, help="show N rows' exact prompts and answers; write nothing"
    )
    parser.add_argument("--shard", metavar="I/N", help="every Nth row from the Ith (from 0); run without it to gather")
    parser.add_argument("--fresh", action="store_true", help="forget the answers of earlier runs")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that gpuplan did not write")
    parser.add_argument(
        "--no-formula-guard",
        dest="formula_guard",
        action="store_false",
        default=None,
        help="no apostrophes before CSV answers",
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster: HOST:PORT, auto or local")
    job_flags.add_job_keys(parser)
    flags.add_pool_flags(parser)
    flags.add_deadline(parser)
    flags.add_layout(parser)
    flags.add_reading(parser)


def main(arguments: Namespace) -> int:
    from gpuplan.cli.attach import extra_rank, follow_to_the_end
    from gpuplan.launcher.batch_job import requeue
    from gpuplan.launcher.client import SupervisorClient
    from gpuplan.launcher.ipc.events import Detached
    from gpuplan.launcher.monitor.run_state import exit_status_of

    if extra_rank(
        work=[arguments.job, arguments.data, arguments.output, arguments.shard, job_flags.keys_in(arguments)]
    ):
        return 0
    if arguments.preview is not None:
        from gpuplan.cli.preview import preview

        return preview(arguments)
    config = _config(arguments)
    warned_of_time_limit = []
    client = SupervisorClient(config)

    def stop_before_time_limit(*_: object) -> None:
        warned_of_time_limit.append(True)
        client.stop()

    signal.signal(signal.SIGUSR1, stop_before_time_limit)  # as `submit` asks the scheduler to send
    ending = follow_to_the_end(client, config, arguments.no_tui, partial(try_.advice, arguments))
    if isinstance(ending, Detached):
        return 0
    if ending is None:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        return INTERRUPTED
    if config.data.shard:
        print(f"When the shards have ended, the same command without --shard writes {config.output}.", file=sys.stderr)
    else:
        print_path(str(config.output))
    # A job that has got nothing done in its time would go round for ever.
    if warned_of_time_limit and ending.report["rows_not_reached"] and ending.report["prompt_tokens"]:
        print("The job's time is nearly over, so it goes back into the queue.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        return requeue() or INTERRUPTED
    return exit_status_of(ending.report)


def _config(arguments: Namespace) -> "RunConfig":
    from gpuplan.api.options import Options
    from gpuplan.job.table import default_output
    from gpuplan.launcher.ipc.commands import RunConfig, file_of, folder_for, source_of

    options = Options.of(flags.options_in(arguments), runs_here=not arguments.ray)
    job = job_flags.table_job_of(arguments)
    output = arguments.output or default_output(arguments.data)
    return RunConfig(
        job=job,
        data=options.data(source_of(arguments.data)),
        constraints=options.constraints,
        folder=folder_for(output, options.shard),
        output=output,
        pool_config=options.pool_config,
        hooks=options.hooks(),
        report=arguments.report,
        job_file=file_of(arguments.job),
        fresh=arguments.fresh,
        overwrite=arguments.overwrite,
        formula_guard=options.formula_guard,
        detach=arguments.detach,
        ray=arguments.ray,
    )
