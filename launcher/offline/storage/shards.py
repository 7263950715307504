"""Shards: what they agree on while they run, and gathering their answers into the whole run's journal.

Each has a folder, a lock and a journal of its own, so that no file has two writers.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import Job
from gpuplan.launcher.ipc.commands import SHARDS
from gpuplan.launcher.ipc.events import Emit, Notice, Waiting
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.run_dir import JOURNAL, LOCK, SAVED_TABLE
from gpuplan.launcher.run_lock import RunLock
from gpuplan.privacy import create, make_private_folder
from gpuplan.units import count

VERSION = 1
POLL_SECONDS = 1


class Agreements:
    """The values that all shards of one output use, a file for each. The first shard to propose one decides."""

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self.folder = run_folder / SHARDS / "agreed"

    def get(self, name: str) -> Any:
        try:
            stored = json.loads(self._path(name).read_text())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            raise GpuplanError(f"cannot read {self._path(name)}. Delete it, and run the same command.") from None
        if stored["version"] > VERSION:
            raise GpuplanError(f"{self.folder} is from a newer gpuplan. Upgrade gpuplan.")
        return stored["value"]

    def propose(self, name: str, value: Any) -> Any:
        """Return the value that holds. A hard link is made whole or not at all, on NFS too."""
        draft = self.folder / f".{secrets.token_hex(8)}"
        try:
            make_private_folder(self._run_folder)
            make_private_folder(self.folder)
            with create(draft) as file:
                file.write(json.dumps({"version": VERSION, "name": name, "value": value}).encode())
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft, self._path(name))
            draft.unlink()
        except OSError as error:
            raise GpuplanError(
                f"cannot write in {self.folder}: {error.strerror}. Shards need a file system with hard links."
            ) from None
        return self.get(name)

    def check_job(self, job: Job, proposes: bool = False) -> None:
        """Refuse a job whose answers the shards' are not. Its metrics and kept columns may differ."""
        keys = job.model_dump(mode="json", exclude_defaults=True, exclude={"metrics", "keep"})
        digest = hashlib.sha256(json.dumps(keys).encode()).hexdigest()
        if (self.propose("job", digest) if proposes else self.get("job")) not in (None, digest):
            raise BadInput(
                f"{self.folder.parent} holds shards of another job. Gather them, by running that job without --shard; "
                "or delete that folder; or choose another output with -o."
            )

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}.json"


def shard_folders(run_folder: Path) -> list[Path]:
    """Those whose answers have not been gathered."""
    return sorted(path.parent for path in (run_folder / SHARDS).glob(f"*-of-*/{JOURNAL}"))


def gather(run_folder: Path, journal: Journal, job: Job | None, emit: Emit) -> None:
    """Move every shard's answers into the journal, once it has ended. With no `job`, they may be any job's.

    A shard's journal is removed only after its answers are on disk here, so this can be stopped at any moment.
    """
    agreements, folders = Agreements(run_folder), shard_folders(run_folder)
    if folders and job:
        agreements.check_job(job)
    num_answers = 0
    for folder in folders:
        lock = _lock_of(folder, emit)
        try:
            shard = Journal(folder / JOURNAL)
            with contextlib.closing(shard.db):
                num_answers += journal.take_over(shard)
            shutil.rmtree(folder / SAVED_TABLE, ignore_errors=True)
            shard.path.unlink()
        finally:
            lock.release()
    shutil.rmtree(agreements.folder, ignore_errors=True)
    if folders:
        emit(Notice(f"Gathered {count(num_answers, 'answer')} from {count(len(folders), 'shard')}."))


def _lock_of(folder: Path, emit: Emit) -> RunLock:
    has_said = False
    while True:
        with contextlib.suppress(GpuplanError):
            return RunLock(folder / LOCK)
        if not has_said:
            emit(Waiting(f"Waiting until shard {folder.name} has ended."))
        has_said = True
        time.sleep(POLL_SECONDS)
