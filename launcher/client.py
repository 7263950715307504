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
from gpuplan.launcher.ipc.commands import Command, RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Failed
from gpuplan.launcher.run_dir import LOG
from gpuplan.launcher.torchrun import own_environment


class SupervisorClient:
    def __init__(self, order: Command) -> None:
        ours, theirs = Pipe()
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._noise = tempfile.TemporaryFile()  # noqa: SIM115
        self._log = order.folder / LOG if isinstance(order, RunConfig) else None
        self._stopped = False
        reads_stdin = isinstance(order, RunConfig) and order.data.source == "-"
        self.process = subprocess.Popen(
            # -P: a random.py in the user's folder must not shadow the standard library's.
            [sys.executable, "-P", "-m", "gpuplan.launcher.supervisor", str(theirs.fileno())],
            pass_fds=[theirs.fileno(), *([order.listener] if isinstance(order, ServeConfig) else [])],
            stdin=None if reads_stdin else subprocess.DEVNULL,
            stdout=self._noise,
            stderr=self._noise,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C and a hang-up reach the client, which decides what they mean
        )
        theirs.close()
        self._channel = Channel(ours, self._inbox.put)
        self._channel.send(order)

    def send(self, message: object) -> None:
        self._channel.send(message)

    def next_event(self, timeout_seconds: float | None = None) -> object | None:
        """None if there is none yet. The supervisor's end is a `Failed`, unless its last event came first."""
        try:
            event = self._inbox.get(timeout=timeout_seconds)
        except Empty:
            return None
        if not isinstance(event, Closed):
            return event
        self._inbox.put(event)
        if self._stopped:
            return Failed("stopped.", errors.INTERRUPTED)
        self._noise.seek(0)
        last_words = "".join(self._noise.read().decode(errors="replace").strip().splitlines()[-1:])
        advice = f"Finished rows are kept, and the same command resumes. See {self._log}." if self._log else ""
        return Failed(
            f"the supervisor ended unexpectedly (status {self.process.wait()}). {advice} {last_words}".strip(), 1
        )

    def stop(self) -> None:
        """It keeps what is done, and still sends its last event."""
        self._stopped = True
        self.process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        self.process.wait()
        self._noise.close()


def error_of(failed: Failed) -> errors.GpuplanError:
    kinds = {kind.exit_status: kind for kind in (errors.BadInput, errors.DoesNotFit)}
    return kinds.get(failed.exit_status, errors.GpuplanError)(failed.message)


def child_environment() -> dict[str, str]:
    """A notebook may have found gpuplan through a change to sys.path."""
    environment = own_environment()
    home = Path(errors.__file__).parents[1]
    if home.name not in ("site-packages", "dist-packages"):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(home)]))
    return environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
