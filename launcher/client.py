"""The caller's end of a supervisor."""

import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path
from queue import Empty, SimpleQueue

import gpuplan.errors as errors
from gpuplan.launcher.ipc.channel import Channel, Closed
from gpuplan.launcher.ipc.commands import CallResult, Command, FromClient, RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Event, Failed
from gpuplan.launcher.run_dir import LOG
from gpuplan.launcher.torchrun import own_environment
from gpuplan.log import is_verbose


class SupervisorClient:
    """Starts a supervisor with a command, and receives its events."""

    def __init__(self, command: Command) -> None:
        ours, theirs = Pipe()
        self._inbox: SimpleQueue[Event | CallResult | Closed] = SimpleQueue()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  # what libraries print before there is a log
        self._log = command.folder / LOG if isinstance(command, RunConfig) else None
        self._stopped = False
        reads_stdin = isinstance(command, RunConfig) and command.data.source == "-"
        self.process = subprocess.Popen(
            # -P: a random.py in the user's folder must not shadow the standard library's.
            [sys.executable, "-P", "-m", "gpuplan.launcher.supervisor", str(theirs.fileno())],
            pass_fds=[theirs.fileno(), *([command.listener] if isinstance(command, ServeConfig) else [])],
            stdin=None if reads_stdin else subprocess.DEVNULL,
            stdout=self._output,
            stderr=None if is_verbose() else self._output,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C and a hang-up reach the client, which decides what they mean
        )
        theirs.close()
        self._channel: Channel[FromClient, Event | CallResult] = Channel(ours, self._inbox.put)
        self._channel.send(command)

    def send(self, message: FromClient) -> None:
        self._channel.send(message)

    def next_event(self, timeout_seconds: float | None = None) -> Event | CallResult | None:
        """The next event, or None at the timeout. A supervisor that has gone without a last event gives `Failed`."""
        try:
            event = self._inbox.get(timeout=timeout_seconds)
        except Empty:
            return None
        if not isinstance(event, Closed):
            return event
        self._inbox.put(event)
        if self._stopped:
            return Failed("stopped.", errors.INTERRUPTED)
        self._output.seek(0)
        last_words = "".join(self._output.read().decode(errors="replace").strip().splitlines()[-1:])
        advice = f"Finished rows are kept, and the same command resumes. See {self._log}." if self._log else ""
        return Failed(
            f"the supervisor ended unexpectedly (status {self.process.wait()}). {advice} {last_words}".strip(), 1
        )

    def stop(self) -> None:
        """Tell the supervisor to stop. It keeps what is done, and still sends its last event."""
        self._stopped = True
        self.process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        self.process.wait()
        self._output.close()


def error_of(failed: Failed) -> errors.GpuplanError:
    kinds = {kind.exit_status: kind for kind in (errors.BadInput, errors.DoesNotFit)}
    return kinds.get(failed.exit_status, errors.GpuplanError)(failed.message)


def child_environment() -> dict[str, str]:
    """The supervisor's environment. It must find this gpuplan, which a notebook may have put on `sys.path`."""
    environment = own_environment()
    home = Path(errors.__file__).parents[1]
    if home.name not in ("site-packages", "dist-packages"):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(home)]))
    return environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
