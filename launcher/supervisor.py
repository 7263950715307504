"""The supervisor's process: `python -m gpuplan.launcher.supervisor FD`.

It is a program of its own, so that spawning workers never imports the user's script again, and so that
a run can outlive its terminal. Workers import this module too, so its own imports stay light.
"""

import contextlib
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from gpuplan.errors import GpuplanError, first_line
from gpuplan.launcher import events
from gpuplan.launcher.channel import Channel, Closed
from gpuplan.launcher.orders import RunOrder, SessionOrder
from gpuplan.launcher.placer import live_hardware
from gpuplan.launcher.runfolder import RunFolder
from gpuplan.launcher.session import Session
from gpuplan.launcher.spool import Spool
from gpuplan.launcher.stopping import Stopped, Stopping
from gpuplan.launcher.tablerun import TableRun, check_paths

INTERRUPTED = 130
LOG_PROGRESS_SECONDS = 30


class Supervisor:
    def __init__(self, connection: Connection) -> None:
        self.stopping = Stopping()
        self.inbox: SimpleQueue[object] = SimpleQueue()
        self.wake: Callable[[], None] = lambda: None
        self.detached = False
        self.log: Path | None = None
        self._logged_at = 0.0
        self.order = connection.recv()
        self.client = Channel(connection, self._from_client)

    def main(self) -> None:
        try:
            self.stopping.listen()
            self._run(self.order) if isinstance(self.order, RunOrder) else self._serve(self.order)
        except Stopped:
            self.emit(events.Failed("stopped before any row was begun.", INTERRUPTED))
        except GpuplanError as error:
            self.emit(events.Failed(str(error), error.exit_status))
        except Exception as error:
            traceback.print_exc()
            where = f" The traceback is in {self.log}." if self.log else ""
            self.emit(events.Failed(f"gpuplan failed: {type(error).__name__}: {first_line(error)}.{where}", 1))
        with self.stopping.deferred():
            self.client.flush(60)

    def emit(self, event: object) -> None:
        self.detached |= isinstance(event, events.Detached)
        self.client.send(event)
        if isinstance(event, events.Progress):
            if time.monotonic() < self._logged_at + LOG_PROGRESS_SECONDS:
                return
            self._logged_at = time.monotonic()
        if line := events.log_line(event):
            with contextlib.suppress(OSError):  # a full disk must not stop the run
                os.write(2, f"{time.strftime('%F %T')} {line}\n".encode(errors="replace"))

    def _run(self, order: RunOrder) -> None:
        check_paths(order)
        spool = Spool(order.job, order.data)
        folder = RunFolder(order.folder)
        with contextlib.suppress(OSError), folder.log.open("a") as log:
            os.dup2(log.fileno(), 1)  # workers inherit these, so libraries' noise never reaches the screen
            os.dup2(log.fileno(), 2)
            self.log = folder.log
        look = partial(live_hardware, order.limits)
        look()
        self.emit(TableRun(order, spool, folder, look, self.stopping, self.emit).run())

    def _serve(self, order: SessionOrder) -> None:
        session = Session(order, partial(live_hardware, order.limits), self.emit)
        self.wake = session.pool.wake
        session.serve(self.inbox, self.stopping)

    def _from_client(self, message: object) -> None:
        if not isinstance(message, Closed):
            self.inbox.put(message)
            self.wake()
        elif not self.detached:
            os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # importing transformers makes millions of objects and no garbage
    os.set_inheritable(int(sys.argv[1]), False)
    Supervisor(Connection(int(sys.argv[1]))).main()
    os._exit(0)  # workers are gone and the journal is synced; unloading torch would take a second more
