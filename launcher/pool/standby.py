"""A worker that is started before there is a plan, so that it imports torch while the supervisor does."""

import multiprocessing
import os
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess

from gpuplan.launcher.ipc.channel import WorkerPipes
from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.launcher.run_dir import keep_working_folder
from gpuplan.launcher.worker import main


class Standby:
    """Holds at most one such process. It ends with the supervisor."""

    def __init__(self) -> None:
        self._waiting: tuple[SpawnProcess, Connection] | None = None

    def start(self) -> None:
        if self._waiting:
            return
        keep_working_folder()
        context = multiprocessing.get_context("spawn")  # torch.multiprocessing's own, without the wait for torch
        ours, theirs = context.Pipe()
        process = context.Process(
            target=main.main, args=(0, WorkerPipes(theirs, {}, {}), os.getpid(), True), daemon=True
        )
        process.start()
        theirs.close()
        self._waiting = process, ours

    def take(self, assignment: Assignment) -> tuple[SpawnProcess, Connection] | None:
        """The process and its pipe, if it can be this replica. One that cannot is ended."""
        if self._waiting is None:
            return None
        process, connection = self._waiting
        self._waiting = None
        # These need pipes or an environment from their start.
        is_special = (
            assignment.ranks > 1 or assignment.backend.spawns_workers or assignment.checkpoint.trust_remote_code
        )
        if process.is_alive() and not is_special:
            return process, connection
        process.kill()
        process.join(5)
        connection.close()
        return None
