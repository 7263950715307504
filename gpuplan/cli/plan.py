"""Show how a job or a model would run, and why, without loading it."""

import json
from argparse import ArgumentParser, Namespace

from gpuplan.cli import try_
from gpuplan.cli.arguments import flags, job_flags
from gpuplan.errors import DoesNotFit
from gpuplan.tui.plain.render import printable

EXAMPLES = """gpuplan plan Qwen/Qwen3-32B
gpuplan plan job.yaml reviews.csv --hardware 8xa100-40gb"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB_OR_MODEL", help="a job file, a Hub id, or a folder with a config.json")
    parser.add_argument("data", metavar="DATA", nargs="*", help="a table, for its real token lengths")
    parser.add_argument(
        "--hardware", metavar="H", help="another machine: 8xa100-40gb, a server's name, or a profile file"
    )
    parser.add_argument("--input-tokens", metavar="N", type=int, help="prompt length, with no table (default: 512)")
    parser.add_argument("--rows", metavar="N", type=int, help="with no table (default: a long job)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--wait", "--grow", action="store_true", help="as if everyone else had left the cards")
    job_flags.add_job_keys(parser)
    flags.add_deadline(parser)
    flags.add_layout(parser)
    flags.add_reading(parser)


def main(arguments: Namespace) -> int:
    from gpuplan import api
    from gpuplan.launcher.ipc.commands import Data, source_of

    plan = api.plan(
        job_flags.job_of(arguments),
        Data(source_of(arguments.data)) if arguments.data else None,
        hardware=arguments.hardware,
        input_tokens=arguments.input_tokens,
        rows=arguments.rows,
        **flags.options_in(arguments),
    )
    if arguments.json:
        print(json.dumps(plan.to_json(), indent=2))
    elif plan.fits:
        print(plan)
        if advice := next(filter(None, (try_.advice(arguments, one) for one in (plan, *plan.later))), None):
            print(printable(advice))
    if not plan.fits:
        raise DoesNotFit(plan.refusal)
    return 0
