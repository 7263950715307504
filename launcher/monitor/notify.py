"""`--notify`: one message when a run has ended, through apprise. It holds no row's text, and no error's."""

import contextlib
import logging
import os
import threading
from typing import Any

from gpuplan.errors import BadInput, require
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.units import count, duration

SEND_SECONDS = 15


def checked_address(url: str | None) -> str:
    """Raise unless apprise can send to this address. No message repeats it, as it holds a token."""
    if not url:
        raise BadInput(
            "--notify needs an address, such as ntfy://TOPIC. "
            "Set GPUPLAN_NOTIFY_URL, or `notify_url` in ~/.config/gpuplan/config.yaml."
        )
    require("apprise", "--notify")
    if not _client(url):
        raise BadInput("apprise does not understand the address for --notify. Its docs give each service's form.")
    return url


def send_ending(url: str, run: RunState) -> bool:
    """Say how the run has ended. False if that failed, or took too long."""
    delivered = threading.Event()

    def send() -> None:
        with contextlib.suppress(Exception):  # its text may quote the address
            if _client(url).notify(title=f"gpuplan: {_name(run)} {run.phase}", body=_body(run)):
                delivered.set()

    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    thread.join(SEND_SECONDS)
    return delivered.is_set()


def _client(url: str) -> Any:
    import apprise

    for name in ("apprise", "urllib3"):  # they log addresses
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    return apprise.Apprise(url)


def _name(run: RunState) -> str:
    return os.path.basename(run.output) if run.output else "the server" if run.serves else "a run"


def _body(run: RunState) -> str:
    text = f"Run {run.id} on {run.host} ended after {duration(run.updated_at - run.started_at)}"
    text += f", with exit status {run.exit_status}."
    if run.counts:
        text += f" {run.counts.done:,} of {count(run.counts.total, 'row')} are done, and {run.counts.failed:,} failed."
    return text
