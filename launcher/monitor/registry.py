"""Where a user's runs are found: a record and a socket for each, in a folder that only that user can enter.

A record holds no prompts and no answers. Those stay in the run's own folder, and go when it is deleted.
"""

import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.monitor import serialization
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.planner.hardware.host import user_cache
from gpuplan.privacy import make_private_folder, write_file

logger = logging.getLogger(__name__)

MAX_ENDED_RUNS = 20
SILENT_SECONDS = 300  # after which a run on another host counts as lost
DETAILS_FILE = "watch.json"


def registry_folder() -> Path:
    return user_cache() / "gpuplan" / "runs"


def private_folder() -> Path:
    """The registry's folder, created if need be, and checked to be this user's alone."""
    folder = registry_folder()
    if folder.is_symlink():
        raise PermissionError(errno.EACCES, "it is a link")
    make_private_folder(folder)
    return folder


@contextlib.contextmanager
def socket_address(run_id: str) -> Iterator[str]:
    """The path of a run's socket. It goes through /proc, since an address holds 107 bytes and a cache can be deeper."""
    folder = os.open(private_folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{run_id}.sock"
    finally:
        os.close(folder)


def save_record(state: RunState) -> None:
    """Save what a list of runs needs: no plan, prompts or answers."""
    latest = () if state.progress else state.happenings[-1:]  # says what it is waiting for
    brief = replace(state, plan=None, rates=(), answers=(), failures=(), happenings=latest)
    _write(private_folder() / f"{state.id}.json", brief)


def save_details(state: RunState) -> None:
    """Save the whole state, in the run's own folder."""
    _write(Path(state.folder, DETAILS_FILE), state)


def remove(run_id: str) -> None:
    for suffix in (".json", ".sock"):
        (private_folder() / f"{run_id}{suffix}").unlink(missing_ok=True)


def prune() -> None:
    """Remove the records of all but the newest runs that have ended."""
    ended = [run for run in list_runs() if run.ended]
    for run in ended[MAX_ENDED_RUNS:]:
        remove(run.id)


def list_runs() -> list[RunState]:
    """The user's runs: those that are running, then the rest; the newest first."""
    try:
        paths = list(private_folder().glob("*.json")) if os.path.lexists(registry_folder()) else []
    except OSError as error:
        raise GpuplanError(
            f"cannot use {registry_folder()}: {error.strerror}. Remove it, or point XDG_CACHE_HOME elsewhere."
        ) from None
    runs = []
    for path in paths:
        run = _read(path)
        if run and run.id == path.stem:
            runs.append(_marked_if_lost(run))
    return sorted(runs, key=lambda run: (run.ended, -run.started_at))


def reload(run: RunState) -> RunState:
    """Merge a state with the run's two files: the details of the fullest, and the figures of the newest."""
    found = (_read(registry_folder() / f"{run.id}.json"), _read(Path(run.folder, DETAILS_FILE)))
    known = [state for state in (run, *found) if state and state.started_at == run.started_at]
    newest = max(known, key=lambda state: (state.ended and not state.lost, state.updated_at))
    fullest = max(known, key=lambda state: (state.plan is not None, state.updated_at, len(state.happenings)))
    figures = {name: getattr(newest, name) for name in ("updated_at", "progress", "waiting", "report", "failure")}
    return _marked_if_lost(replace(fullest, **figures))


def find_runs(runs: Sequence[RunState], name: str) -> list[RunState]:
    """The runs with this id, pid or output path; failing those, with this output file name."""
    path = os.path.abspath(name)
    exact = [run for run in runs if name in (run.id, str(run.pid)) or path in (run.output, run.folder)]
    found = exact or [run for run in runs if run.output and os.path.basename(run.output) == name]
    if found:
        return found
    raise BadInput(f"you have no run called `{name}`. `gpuplan watch --list` shows each one's id and output.")


def find_run(name: str) -> RunState:
    """The one run of this name. Among several, one that is still going."""
    runs = find_runs(list_runs(), name)
    found = [run for run in runs if not run.ended] or runs[:1]
    if len(found) > 1:
        raise BadInput(f"`{name}` could mean several runs. Give one's id: {', '.join(run.id for run in found)}.")
    return found[0]


def is_local(run: RunState) -> bool:
    return run.host == socket.gethostname()


def _marked_if_lost(run: RunState) -> RunState:
    return run if run.ended or _is_alive(run) else replace(run, lost=True)


def _is_alive(run: RunState) -> bool:
    if not is_local(run):
        return time.time() < run.updated_at + SILENT_SECONDS
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(run.pid)
        reused = process.create_time() > run.updated_at + 5  # a start time is known only to a second or so
        return process.status() != psutil.STATUS_ZOMBIE and not reused
    return False


def _write(path: Path, state: RunState) -> None:
    write_file(path, serialization.dumps(state).encode())


def _read(path: Path) -> RunState | None:
    try:
        return serialization.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        logger.debug("skipping %s: %s", path, type(error).__name__)  # its message may quote a prompt
        return None
