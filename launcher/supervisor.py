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
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from gpuplan.errors import INTERRUPTED, BadInput, GpuplanError, first_line
from gpuplan.launcher.doctor.bench import bench
from gpuplan.launcher.interactive.session import Session
from gpuplan.launcher.ipc import events
from gpuplan.launcher.ipc.channel import Channel, Closed
from gpuplan.launcher.ipc.commands import (
    AbortCall,
    BenchConfig,
    Call,
    CallResult,
    Command,
    FromClient,
    GenerateCall,
    RunConfig,
    ServeConfig,
    SessionConfig,
    TableCall,
)
from gpuplan.launcher.ipc.events import Event
from gpuplan.launcher.monitor.after import may_await_its_input, wait_for_run
from gpuplan.launcher.monitor.notify import send_ending
from gpuplan.launcher.monitor.publisher import Publisher
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.offline.preflight import read_input
from gpuplan.launcher.offline.runner import OfflineRunner
from gpuplan.launcher.pool.executor import Executor, LocalExecutor
from gpuplan.launcher.run_dir import LOG, RunDir
from gpuplan.launcher.signals import RunControl, Stopped
from gpuplan.log import configure_logging
from gpuplan.privacy import create

LOG_PROGRESS_SECONDS = 30
GC_THRESHOLD = 100_000  # importing transformers makes millions of objects and no garbage


class Supervisor:
    """Carries out one command from its client, and sends events to that client, to viewers and to the log.

    The main thread does the work, and alone touches the journal and the pool. It never touches CUDA.
    """

    def __init__(self, connection: Connection) -> None:
        self.control = RunControl()
        self.command: Command = connection.recv()
        self._connection = connection
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._wake: Callable[[], None] = lambda: None
        self._detached = False
        self._client_left = False
        self._log: Path | None = None
        self._log_progress_at = 0.0
        self._publisher: Publisher | None = None
        self._client: Channel[Event | CallResult, FromClient] = Channel(connection, self._handle_client)

    def main(self) -> None:
        try:
            self.control.listen()
            match self.command:
                case RunConfig():
                    self._run(self.command)
                case ServeConfig():
                    self._serve(self.command)
                case BenchConfig():
                    self.emit(bench(self.command, LocalExecutor.live(self.command.constraints), self.emit))
                case SessionConfig():
                    self._keep_loaded(self.command)
        except Stopped:
            self.emit(events.Failed("stopped before any row was begun.", INTERRUPTED))
        except GpuplanError as error:
            self.emit(events.Failed(str(error), error.exit_status))
        except Exception as error:
            traceback.print_exc()
            where = f" The traceback is in {self._log}." if self._log else ""
            self.emit(events.Failed(f"gpuplan failed: {type(error).__name__}: {first_line(error)}.{where}", 1))
        with self.control.deferred():
            if self._publisher:
                self._publisher.close()
            self._client.flush(60)

    def emit(self, event: Event | CallResult) -> None:
        if isinstance(event, events.Finished | events.Failed):
            self._notify(event)
        if self._client_takes(event):
            self._client.send(event)
        if isinstance(event, CallResult):
            return
        if self._publisher:
            self._publisher.publish(event)
        self._write_to_log(event)
        if isinstance(event, events.Waiting):  # a wait for memory may be long
            self._detach_if_asked()

    def _run(self, config: RunConfig) -> None:
        row_store = None if may_await_its_input(config) else read_input(config)
        run_dir = self._open_run_dir(config)
        with contextlib.closing(run_dir), contextlib.ExitStack() as stack:
            wait_for_run(config.hooks.after, self.emit)
            if row_store is None:
                row_store = read_input(config)
            executor: Executor
            if config.ray:
                from gpuplan.launcher.cluster.connect import joined

                executor = stack.enter_context(joined(config.ray, config.constraints, self.control))
            else:
                executor = LocalExecutor.live(
                    config.constraints, config.pool_config, needs_worker=bool(config.job.named_tasks)
                )
            runner = OfflineRunner(config, row_store, run_dir, executor, self.control, self.emit, self._detach_if_asked)
            finished = runner.run()
        self.emit(finished)

    def _serve(self, config: ServeConfig) -> None:
        from gpuplan.launcher.server.launch import Server

        os.set_inheritable(config.listener, False)
        with contextlib.closing(self._open_run_dir(config)):
            Server(config, self.control, self.emit, self._detach_if_asked).run(
                partial(wait_for_run, config.hooks.after)
            )
        self.emit(events.Failed("the server was stopped.", INTERRUPTED))

    def _keep_loaded(self, config: SessionConfig) -> None:
        executor = LocalExecutor.live(config.constraints, config.pool_config)
        session = Session(config, executor, self._calls, self.control, self.emit)
        self._wake = session.pool.wake
        session.serve()

    def _open_run_dir(self, config: RunConfig | ServeConfig) -> RunDir:
        """Lock the run's folder, log to it, and let viewers attach."""
        state = RunState.of(config, os.getpid())
        if config.hooks.after == state.id:
            raise BadInput("--after names this run itself. Leave the flag out, and the same command resumes.")
        run_dir = RunDir(config.folder)
        self._log_to(run_dir.log)

        def on_remade() -> None:
            self._log_to(run_dir.log)
            self.emit(events.Notice(f"{run_dir.path} was removed, and is made again with the answers.", warning=True))

        run_dir.on_remade = on_remade
        self._publisher = Publisher(state, self._handle_action, self.emit)
        self._publisher.start()
        return run_dir

    def _notify(self, ending: events.Finished | events.Failed) -> None:
        config = self.command
        if isinstance(config, RunConfig | ServeConfig) and config.hooks.notify_url:
            state = self._publisher.state if self._publisher else RunState.of(config, os.getpid())
            with self.control.deferred():
                if not send_ending(config.hooks.notify_url, state.after(ending, time.time())):
                    self.emit(events.Notice("The message of --notify could not be sent.", warning=True))

    def _log_to(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # an earlier run has made it
            create(path).close()
        with contextlib.suppress(OSError), path.open("a") as log:
            os.dup2(log.fileno(), 1)  # workers inherit these, so libraries' noise never reaches the screen
            os.dup2(log.fileno(), 2)
            self._log = path

    def _write_to_log(self, event: Event) -> None:
        if isinstance(event, events.Progress):
            if time.monotonic() < self._log_progress_at:
                return
            self._log_progress_at = time.monotonic() + LOG_PROGRESS_SECONDS
        line = events.log_line(event)
        if line and self._log:
            with contextlib.suppress(OSError):  # a full disk must not stop the run
                os.write(2, f"{time.strftime('%F %T')} {line}\n".encode(errors="replace"))

    def _client_takes(self, event: Event | CallResult) -> bool:
        """False for a client that has left. A suspended one misses progress, which would pile up."""
        if self._client_left:
            return False
        if not isinstance(event, events.Progress | events.Downloading):
            return True
        writable = select.poll()
        writable.register(self._connection, select.POLLOUT)
        return bool(writable.poll(0))

    def _detach_if_asked(self) -> None:
        if isinstance(self.command, RunConfig | ServeConfig) and self.command.detach and not self._detached:
            self._detach()

    def _detach(self) -> None:
        """Let the client go. From now on its leaving does not stop the run."""
        assert isinstance(self.command, RunConfig | ServeConfig)
        self._detached = True
        self.emit(events.Detached(os.getpid(), str(self.command.folder / LOG)))

    def _handle_action(self, action: str) -> None:
        """Act on a viewer's key, on the thread that received it."""
        if action == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        elif action == "detach":
            self._detach()
        elif action == "pause" and not self.control.paused:
            self.control.paused = True
            self.emit(events.Notice("Paused: rows under way will finish, and the model stays loaded."))
        elif action == "continue" and self.control.paused:
            self.control.paused = False
            self.emit(events.Notice("Continuing."))

    def _handle_client(self, message: FromClient | Closed) -> None:
        """Take a message from the client, on the channel's thread."""
        match message:
            case str():
                self._handle_action(message)
            case GenerateCall() | TableCall() | AbortCall():
                self._calls.put(message)
                self._wake()
            case Closed():
                self._client_left = True
                if not self._detached:
                    self._handle_action("stop")


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    configure_logging()
    os.set_inheritable(int(sys.argv[1]), False)
    Supervisor(Connection(int(sys.argv[1]))).main()
    os._exit(0)  # workers are gone and the journal is synced; unloading torch would take a second more
