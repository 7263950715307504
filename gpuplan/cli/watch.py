"""Attach the dashboard to one of your runs, running or finished."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuplan.launcher.monitor.run_state import RunState

POLL_SECONDS = 0.25
EXAMPLES = """gpuplan watch --list
gpuplan watch reviews.out.csv"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="its output, id or pid; default: the one that is running")
    parser.add_argument("--list", action="store_true", help="list your runs")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    parser.add_argument("--no-tui", action="store_true", help="plain progress lines, as in a pipe")


def main(arguments: Namespace) -> int:
    from gpuplan.launcher.monitor.registry import find_runs, list_runs
    from gpuplan.tui.plain.runs import NO_RUNS, runs_text
    from gpuplan.tui.terminal import has_terminal

    runs = find_runs(list_runs(), arguments.run) if arguments.run else list_runs()
    if arguments.json:
        print(json.dumps([run.to_json() for run in runs], indent=2))
        return 0
    if not runs:
        print(NO_RUNS, file=sys.stderr)
        return 0
    dashboard = has_terminal() and not arguments.no_tui
    candidates = [run for run in runs if not run.ended] or runs
    if len(candidates) == 1 and not arguments.list:
        return _watch(candidates[0], dashboard)
    if dashboard and not arguments.list:
        from gpuplan.tui.opening import show_runs

        return show_runs(runs)
    print(runs_text(runs))
    if not arguments.list:
        print("Name one: `gpuplan watch ID`.", file=sys.stderr)
    return 0


def _watch(run: "RunState", dashboard: bool) -> int:
    """Follow one run. Returns the run's exit status if it has ended by the time the user leaves."""
    from gpuplan.launcher.monitor.subscriber import FoundRun
    from gpuplan.tui.plain.progress import PlainView
    from gpuplan.tui.plain.runs import ending_text, show_changes
    from gpuplan.tui.terminal import print_path

    feed = FoundRun(run)
    view = PlainView(sys.stderr, redraw=False)
    if dashboard:
        from gpuplan.tui.opening import show_run

        status = show_run(feed)
        if not feed.state.ended:
            view.line(f"The run goes on. `gpuplan watch {run.id}` comes back to it.")
            return status
    else:
        shown = feed.state
        show_changes(view, None, shown)
        while not shown.ended:
            time.sleep(POLL_SECONDS)
            latest = feed.state
            if latest is not shown:
                show_changes(view, shown, latest)
                shown = latest
    view.line(ending_text(feed.state))
    if feed.state.report and feed.state.output:
        print_path(feed.state.output)
    return feed.state.exit_status
