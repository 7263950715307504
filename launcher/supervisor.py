"""The supervisor's process: `python -m gpuplan.launcher.supervisor FD`.

It is a program of its own, so that spawning workers never imports the user's script again, and so that
a run can outlive its terminal. Workers import this module too, so its own imports stay light.
"""

import contextlib
import gc
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from gpuplan.errors import INTERRUPTED, GpuplanError, first_line
from gpuplan.launcher.doctor.bench import bench
from gpuplan.launcher.interactive import Session
from gpuplan.launcher.ipc import events
from gpuplan.launcher.ipc.channel import Channel, Closed
from gpuplan.launcher.ipc.commands import BenchConfig, RunConfig, ServeConfig, SessionConfig
from gpuplan.launcher.monitor.publisher import Publisher
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.offline.preflight import check_paths
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.runner import OfflineRunner
from gpuplan.launcher.pool.executor import Executor, LocalExecutor
from gpuplan.launcher.run_dir import LOG, RunDir
from gpuplan.launcher.signals import RunControl, Stopped

LOG_PROGRESS_SECONDS = 30
GC_THRESHOLD = 100_000  # importing transformers makes millions of objects and no garbage


class Supervisor:
    def __init__(self, connection: Connection) -> None:
        self.control = RunControl()
        self.inbox: SimpleQueue[object] = SimpleQueue()
        self.wake: Callable[[], None] = lambda: None
        self.detached = False
        self.log: Path | None = None
        self.broadcast: Publisher | None = None
        self._logged_at = 0.0
        self._client_left = False
        self._connection = connection
        self.order = connection.recv()
        self.client = Channel(connection, self._from_client)

    def main(self) -> None:
        try:
            self.control.listen()
            match self.order:
                case RunConfig():
                    self._run(self.order)
                case ServeConfig():
                    self._serve(self.order)
                case BenchConfig():
                    self.emit(bench(self.order, LocalExecutor.live(self.order.constraints), self.emit))
                case _:
                    self._keep_loaded(self.order)
        except Stopped:
            self.emit(events.Failed("stopped before any row was begun.", INTERRUPTED))
        except GpuplanError as error:
            self.emit(events.Failed(str(error), error.exit_status))
        except Exception as error:
            traceback.print_exc()
            where = f" The traceback is in {self.log}." if self.log else ""
            self.emit(events.Failed(f"gpuplan failed: {type(error).__name__}: {first_line(error)}.{where}", 1))
        with self.control.deferred():
            if self.broadcast:
                self.broadcast.close()
            self.client.flush(60)

    def emit(self, event: object) -> None:
        self.detached |= isinstance(event, events.Detached)
        if self._client_takes(event):
            self.client.send(event)
        if self.broadcast:
            self.broadcast.publish(event)
        if isinstance(event, events.Progress):
            if time.monotonic() < self._logged_at + LOG_PROGRESS_SECONDS:
                return
            self._logged_at = time.monotonic()
        if line := events.log_line(event):
            with contextlib.suppress(OSError):  # a full disk must not stop the run
                os.write(2, f"{time.strftime('%F %T')} {line}\n".encode(errors="replace"))

    def _tell(self, event: events.Event) -> None:
        """Emit the event. With `--detach`, detach as soon as the run starts waiting for memory."""
        self.emit(event)
        if isinstance(event, events.Waiting):
            self._launched()

    def _launched(self) -> None:
        if self.order.detach and not self.detached:
            self._detach()

    def _detach(self) -> None:
        self.emit(events.Detached(os.getpid(), str(self.order.folder / LOG)))

    def _client_takes(self, event: object) -> bool:
        """Events must not pile up for a client that has left or is suspended."""
        if self._client_left or not isinstance(event, events.Progress | events.Downloading):
            return not self._client_left
        room = select.poll()
        room.register(self._connection, select.POLLOUT)
        return bool(room.poll(0))

    def _obey(self, action: str) -> None:
        """A viewer's key. This runs on the thread that heard it."""
        if action == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        elif action == "detach":
            self._detach()
        elif action in ("pause", "continue") and self.control.paused != (action == "pause"):
            self.control.paused = action == "pause"
            paused = "Paused: rows under way will finish, and the model stays loaded."
            self.emit(events.Notice(paused if self.control.paused else "Continuing."))

    def _run(self, order: RunConfig) -> None:
        check_paths(order)
        row_store = RowStore(order.job, order.data)
        folder = self._settle_in(order)
        with contextlib.ExitStack() as stack:
            site: Executor
            if order.ray:
                from gpuplan.launcher.cluster.connect import joined

                site = stack.enter_context(joined(order.ray, order.constraints, self.control))
            else:
                site = LocalExecutor.live(order.constraints)
            finished = OfflineRunner(order, row_store, folder, site, self.control, self._tell, self._launched).run()
        self.emit(finished)

    def _serve(self, order: ServeConfig) -> None:
        from gpuplan.launcher.server.launch import Serving

        os.set_inheritable(order.listener, False)
        with contextlib.closing(self._settle_in(order)):
            Serving(order, self.control, self._tell, self._launched).run()
        self.emit(events.Failed("the server was stopped.", INTERRUPTED))

    def _keep_loaded(self, order: SessionConfig) -> None:
        session = Session(order, LocalExecutor.live(order.constraints), self.emit)
        self.wake = session.pool.wake
        session.serve(self.inbox, self.control)

    def _settle_in(self, order: RunConfig | ServeConfig) -> RunDir:
        """Take the folder, log to it, and let viewers attach."""
        folder = RunDir(order.folder)
        with contextlib.suppress(OSError), folder.log.open("a") as log:
            os.dup2(log.fileno(), 1)  # workers inherit these, so libraries' noise never reaches the screen
            os.dup2(log.fileno(), 2)
            self.log = folder.log
        self.broadcast = Publisher(RunState.of(order, os.getpid()), self._obey, self.emit)
        self.broadcast.start()
        return folder

    def _from_client(self, message: object) -> None:
        if isinstance(message, str):
            self._obey(message)
        elif not isinstance(message, Closed):
            self.inbox.put(message)
            self.wake()
        else:
            self._client_left = True
            if not self.detached:
                self._obey("stop")


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    os.set_inheritable(int(sys.argv[1]), False)
    Supervisor(Connection(int(sys.argv[1]))).main()
    os._exit(0)  # workers are gone and the journal is synced; unloading torch would take a second more
