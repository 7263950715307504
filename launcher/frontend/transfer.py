"""Bring weight files into the Hub's cache, a few at once, each going on from where it stopped.

The Hub client's own download starts an interrupted file again. So the bytes are put into the cache's
`blobs` folder here, and the client only links them into the snapshot.
"""

import contextlib
import fcntl
import hashlib
import re
import threading
from pathlib import Path
from queue import Empty, SimpleQueue
from urllib.parse import urlparse

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, Downloading, Emit
from gpuplan.planner.model.checkpoint import Checkpoint

AT_ONCE = 4


class Transfer:
    def __init__(self, checkpoint: Checkpoint, files: list[str]) -> None:
        self.checkpoint, self.files = checkpoint, files
        self.blobs = checkpoint.folder.parents[1] / "blobs"

    def done_bytes(self) -> int:
        total = 0
        for name in self.files:
            for path in (self.checkpoint.folder / name, self._draft(name)):
                with contextlib.suppress(OSError):
                    total += path.stat().st_size
                    break
        return total

    def run(self, emit: Emit) -> None:
        names = self.files[::-1]
        endings: SimpleQueue[Exception | None] = SimpleQueue()

        def work() -> None:
            try:
                while next_name := _popped(names):
                    self._fetch(next_name)
                endings.put(None)
            except Exception as error:
                endings.put(error)

        for _ in range(left := AT_ONCE):  # daemons, so that Ctrl-C does not wait for a file
            threading.Thread(target=work, daemon=True).start()
        total = sum(self.checkpoint.sizes.get(name, 0) for name in self.files)
        while left:
            with contextlib.suppress(Empty):
                if error := endings.get(timeout=PROGRESS_SECONDS):
                    names.clear()
                    raise error
                left -= 1
                continue
            emit(Downloading(min(self.done_bytes(), total - 1), total))
        emit(Downloading(total, total))

    def _draft(self, name: str) -> Path:
        key = hashlib.sha256(f"{self.checkpoint.commit}/{name}".encode()).hexdigest()[:32]
        return self.blobs / f"gpuplan-{key}.incomplete"

    def _fetch(self, name: str) -> None:
        import huggingface_hub as hub

        repository, commit = self.checkpoint.name, self.checkpoint.commit
        url = hub.hf_hub_url(repository, name, revision=commit)
        about = hub.get_hf_file_metadata(url)
        plain = about.size and about.size <= hub.constants.MAX_HTTP_DOWNLOAD_SIZE  # a larger one comes only by Xet
        if plain and re.fullmatch(r"[0-9a-f]+", about.etag or ""):
            headers = hub.utils.build_hf_headers()
            if urlparse(about.location).netloc != urlparse(url).netloc:  # the token is for the Hub alone
                headers.pop("authorization", None)
            self._fill(self.blobs / str(about.etag), name, about.location, headers, about.size or 0)
        hub.hf_hub_download(repository, name, revision=commit, cache_dir=self.blobs.parents[1])

    def _fill(self, blob: Path, name: str, url: str, headers: dict[str, str], n_bytes: int) -> None:
        from huggingface_hub.file_download import http_get

        draft = self._draft(name)
        self.blobs.mkdir(exist_ok=True)
        with draft.open("a+b") as file:
            with contextlib.suppress(OSError):  # a file system without locks; the checksum still holds
                fcntl.flock(file, fcntl.LOCK_EX)
            if blob.exists():  # another process has fetched it
                return draft.unlink(missing_ok=True)
            if (begun := file.seek(0, 2)) <= n_bytes:
                http_get(url, file, resume_size=begun, headers=headers, expected_size=n_bytes)
            file.seek(0)
            if begun > n_bytes or (
                len(blob.name) == 64 and hashlib.file_digest(file, "sha256").hexdigest() != blob.name
            ):
                draft.unlink()
                raise GpuplanError(f"{name} arrived damaged, and is discarded. Run the same command again.")
            draft.replace(blob)


def _popped(names: list[str]) -> str | None:
    with contextlib.suppress(IndexError):
        return names.pop()
    return None
