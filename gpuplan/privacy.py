"""Create the files and folders that hold users' text, so that nobody reads them who could not read the input."""

import contextlib
import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Readers:
    """Who may read a file, besides its owner."""

    everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Readers") -> "Readers":
        if self.everyone or other.everyone:
            return other if self.everyone else self
        return self if self == other else OWNER


OWNER = Readers()
EVERYONE = Readers(everyone=True)


def readers_of(inputs: Iterable[str | Path], destination: Path) -> Readers:
    """Who can read all of these files, of those who can reach `destination`. `-` is standard input."""
    readers = EVERYONE
    shared = set(Path(os.path.realpath(destination)).parents)  # these keep others from the destination as well
    for name in inputs:
        path = Path(os.path.realpath("/dev/stdin" if name == "-" else os.path.expanduser(name)))
        readers &= _permitted(path, stat.S_IRGRP, stat.S_IROTH)
        for folder in set(path.parents) - shared:
            readers &= _permitted(folder, stat.S_IXGRP, stat.S_IXOTH)
    return readers


def create(path: Path, readers: Readers = OWNER, like: Path | None = None) -> BinaryIO:
    """Open a new file for writing. Within `readers`, it has the mode of the file `like`, or else the umask's."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if readers.everyone else 0o600)
    with contextlib.suppress(OSError):  # the group is not ours to give, or the file system has no modes
        mode = stat.S_IMODE(like.stat().st_mode) if like and like.exists() else None
        if readers.everyone:
            if mode is not None:
                os.fchmod(descriptor, mode)
        elif readers.group is not None and not _has_acl(path):
            os.fchown(descriptor, -1, readers.group)
            os.fchmod(descriptor, (0o666 & ~_umask() if mode is None else mode) & ~stat.S_IRWXO)
    return open(descriptor, "wb")


def write_file(path: Path, content: bytes, readers: Readers = OWNER) -> None:
    """Replace a file atomically. A link stays a link, and a device or a pipe is written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gpuplan-{secrets.token_hex(6)}.tmp")
    try:
        with create(draft, readers, like=target) as file:
            file.write(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Make a folder for its owner alone, or close one that exists. Raises `PermissionError` if it is another's."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
        with tempfile.TemporaryFile(dir=path) as probe:  # a network file system may give our files another owner
            if {path.lstat().st_uid, path.stat().st_uid} - {os.geteuid(), os.fstat(probe.fileno()).st_uid}:
                raise PermissionError(errno.EACCES, "it is another user's")
    if path.stat().st_mode & 0o077:
        with contextlib.suppress(OSError):  # the file system has no modes
            path.chmod(0o700)


def _permitted(path: Path, group_bit: int, others_bit: int) -> Readers:
    try:
        status = path.stat()
    except OSError:  # as for a pipe
        return OWNER
    if status.st_mode & group_bit and status.st_mode & others_bit:
        return EVERYONE
    if status.st_mode & group_bit and not _has_acl(path):  # with a list, the bit is only its mask
        return Readers(group=status.st_gid)
    return OWNER


def _has_acl(path: Path) -> bool:
    try:
        return _ACL in os.listxattr(path)
    except OSError:
        return False


def _umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
