"""Stop one of your runs or servers. Its rows are kept, and the same command resumes."""

import sys
import time
from argparse import ArgumentParser, Namespace

from gpuplan.errors import GpuplanError
from gpuplan.tui.terminal import print_path

POLL_SECONDS = 0.1
CONNECT_SECONDS = 10
EXAMPLES = "gpuplan stop reviews.out.csv"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="its output, id or pid, as `gpuplan watch --list` shows")


def main(arguments: Namespace) -> int:
    from gpuplan.launcher.monitor.registry import find_run, is_local
    from gpuplan.launcher.monitor.subscriber import FoundRun
    from gpuplan.tui.plain.runs import ending_text

    run = find_run(arguments.run)
    if run.ended:
        print(f"Run {run.id} has ended already.", file=sys.stderr)
        return 0
    if not is_local(run):
        raise GpuplanError(f"run {run.id} is on {run.host}. Stop it there, or through its scheduler.")
    feed = FoundRun(run)
    deadline = time.monotonic() + CONNECT_SECONDS
    while not feed.connected and not feed.state.ended:
        if time.monotonic() > deadline:
            raise GpuplanError(f"run {run.id} does not answer. It may be suspended; its pid is {run.pid}.")
        time.sleep(POLL_SECONDS)
    feed.send("stop")
    while not feed.state.ended:
        time.sleep(POLL_SECONDS)
    print(ending_text(feed.state), file=sys.stderr)
    if feed.state.report and feed.state.output:
        print_path(feed.state.output)
    return 0
