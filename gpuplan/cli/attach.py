"""Stay with a supervisor until it ends or detaches: in the dashboard, or in plain lines."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence

from gpuplan.errors import INTERRUPTED, first_line
from gpuplan.launcher.client import SupervisorClient, error_of
from gpuplan.launcher.ipc.commands import RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Detached, Failed, Finished
from gpuplan.launcher.monitor.subscriber import OwnedRun
from gpuplan.launcher.torchrun import detect_external_launcher
from gpuplan.tui.plain.progress import Advice, PlainView, no_advice
from gpuplan.tui.terminal import has_terminal


def extra_rank(work: Sequence[object] | None = None) -> bool:
    """Whether torchrun or the like has started this copy beside one that does the same `work`."""
    launch = detect_external_launcher()
    if launch is None:
        return False
    is_extra = launch.is_extra(work)
    own_job = f"Rank {launch.rank} of {launch.launcher} has a job of its own, and runs it."
    print(launch if is_extra or launch.rank == 0 else own_job, file=sys.stderr)
    return is_extra


def follow_to_the_end(
    client: SupervisorClient, config: RunConfig | ServeConfig, plain: bool, advice: Advice = no_advice
) -> Finished | Detached | None:
    """None if it was stopped with nothing to report."""
    view = PlainView(sys.stderr, redraw=sys.stderr.isatty() and not plain, advice=advice)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: client.stop())
    dashboard = has_terminal() and not (plain or config.detach or detect_external_launcher())
    events = _by_dashboard(client, config, view) if dashboard else iter(client.next_event, None)
    while not isinstance(event := next(events), Finished | Failed | Detached):
        view.show(event)
    view.clear()
    view.show(event)
    if isinstance(event, Detached):
        if dashboard:
            view.line(f"`gpuplan watch {event.pid}` attaches to it.")
        return event
    client.close()
    if isinstance(event, Finished):
        return event
    if event.exit_status != INTERRUPTED:
        raise error_of(event)
    return None


def _by_dashboard(client: SupervisorClient, config: RunConfig | ServeConfig, view: PlainView) -> Iterator[object]:
    """The events that belong in the scrollback. The dashboard opens once there is a plan, or a wait for one."""

    def hang_up(*_: object) -> None:
        client.stop()
        if not os.isatty(2):  # Textual would wait for ever to write to a terminal that has gone
            os._exit(INTERRUPTED)

    feed = OwnedRun(client, config)
    while feed.state.phase == "planning":
        feed.note(event := client.next_event())
        yield event
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, hang_up)
    feed.start()
    try:
        from gpuplan.tui.opening import show_run

        show_run(feed)
    except Exception as error:
        view.line(f"{type(error).__name__}: {first_line(error)}")
    feed.close()
    if not feed.released:
        view.line("The dashboard failed. The run goes on without it.")
    yield from feed.unshown
    yield from iter(client.next_event, None)
