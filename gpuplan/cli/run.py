"""Plan, launch and write the table. The same command resumes."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.cli import flags
from gpuplan.errors import first_line

if TYPE_CHECKING:
    from gpuplan.launcher.client import Client
    from gpuplan.launcher.orders import RunOrder
    from gpuplan.tui.plain import PlainView


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the job file")
    parser.add_argument("data", metavar="DATA", help="the table; - for standard input")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help="default: NAME.out.csv, here, for NAME.csv")
    parser.add_argument("--report", metavar="FILE", type=Path, help="write the plan and the run's figures as JSON")
    parser.add_argument(
        "--preview", metavar="N", type=int, help="show N rows' exact prompts and answers; write nothing"
    )
    parser.add_argument("--no-tui", action="store_true", help="plain progress lines, as in a pipe")
    parser.add_argument("--fresh", action="store_true", help="forget the answers of earlier runs")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that gpuplan did not write")
    parser.add_argument("--wait", action="store_true", help="queue until the job fits at its full precision")
    parser.add_argument("--grow", action="store_true", help="add replicas on cards that free up")
    parser.add_argument("--detach", action="store_true", help="go on in the background, past the end of an SSH session")
    parser.add_argument(
        "--hang-seconds",
        metavar="S",
        type=float,
        help="replace a worker that is silent this long (default: 180)",
    )
    flags.add_layout(parser)
    flags.add_reading(parser)


def main(arguments: Namespace) -> int:
    from gpuplan.launcher.client import Client, error_of
    from gpuplan.launcher.events import Detached, Failed, Finished
    from gpuplan.launcher.outer import outer_launch
    from gpuplan.launcher.watching.state import INTERRUPTED, exit_status_of
    from gpuplan.tui.plain import PlainView
    from gpuplan.tui.terminal import has_terminal

    if arguments.preview is not None:
        from gpuplan.cli.preview import preview

        return preview(arguments)
    view = PlainView(sys.stderr, redraw=sys.stderr.isatty() and not arguments.no_tui)
    if launch := outer_launch():
        view.line(str(launch))
        if launch.rank:
            return 0
    client = Client(order := _order(arguments))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: client.stop())
    dashboard = has_terminal() and not (arguments.no_tui or arguments.detach or launch)
    events = _by_dashboard(client, order, view) if dashboard else iter(client.next_event, None)
    while not isinstance(event := next(events), Finished | Failed | Detached):
        view.show(event)
    view.clear()
    view.show(event)
    if isinstance(event, Detached):
        if dashboard:
            view.line(f"`gpuplan watch {event.pid}` attaches to it.")
        return 0
    client.close()
    if isinstance(event, Failed):
        if event.exit_status != INTERRUPTED:
            raise error_of(event)
        view.line("Stopped. Run the same command to resume.")
        return INTERRUPTED
    print(event.report["output"])
    return exit_status_of(event.report)


def _by_dashboard(client: "Client", order: "RunOrder", view: "PlainView") -> Iterator[object]:
    """The events that belong in the scrollback. The dashboard opens once there is a plan, or a wait for one."""
    from gpuplan.launcher.watching.feeds import OwnedRun
    from gpuplan.launcher.watching.state import INTERRUPTED

    def hang_up(*_: object) -> None:
        client.stop()
        if not os.isatty(2):  # Textual would wait for ever to write to a terminal that has gone
            os._exit(INTERRUPTED)

    feed = OwnedRun(client, order)
    while feed.state.phase == "planning":
        feed.note(event := client.next_event())
        yield event
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, hang_up)
    feed.start()
    try:
        from gpuplan.tui.dashboard.opening import show_run

        show_run(feed)
    except Exception as error:
        view.line(f"{type(error).__name__}: {first_line(error)}")
    feed.close()
    if not feed.released:
        view.line("The dashboard failed. The run goes on without it.")
    yield from feed.unshown
    yield from iter(client.next_event, None)


def _order(arguments: Namespace) -> "RunOrder":
    from gpuplan.api.options import Options
    from gpuplan.job.spec import read_job
    from gpuplan.job.table import default_output
    from gpuplan.launcher.orders import Data, RunOrder, folder_for

    options = Options.of(flags.options_in(arguments))
    output = arguments.output or default_output(arguments.data)
    return RunOrder(
        read_job(arguments.job),
        Data(arguments.data, options.reading, options.limit),
        options.limits,
        folder_for(output),
        output,
        options.conduct,
        arguments.report,
        arguments.fresh,
        arguments.overwrite,
        arguments.detach,
    )
