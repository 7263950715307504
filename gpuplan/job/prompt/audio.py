"""Finding and decoding a row's recording, with PyAV. It is read a window at a time, and nothing is ever fetched."""

import contextlib
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpuplan.errors import BadPrompt, first_line
from gpuplan.job.prompt.images import Folders
from gpuplan.job.table.cells import cell_text, is_missing

MAX_SECONDS = 24 * 3600
# FFmpeg's others include playlists, which open further files and URLs.
FORMATS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,amr,asf,au,caf,nistsphere,avi"
QUIET_SHARE = 0.2  # of a window: its end, in which it is cut at the quietest moment
QUIET_SECONDS = 0.2


@dataclass(frozen=True)
class AudioSource:
    """A recording as a cell gives it: its file's bytes, or a path."""

    given: bytes | str
    folders: Folders = ()

    def identity(self) -> tuple[bytes, int]:
        """A digest of its content, and its bytes. One that cannot be read is known by its name."""
        try:
            with self._file() as file:
                digest = hashlib.blake2b(digest_size=16)
                while block := file.read(2**20):
                    digest.update(block)
                return digest.hexdigest().encode(), file.tell()
        except (BadPrompt, OSError):
            return ascii(self.given).encode(), 0

    def seconds(self) -> float:
        """Its length, as its header states it. Raises `BadPrompt`."""
        with self._container() as container:
            return (container.duration or 0) / 1e6

    def windows(self, rate: int, max_samples: int) -> Iterator[np.ndarray]:
        """Its samples in one channel, in pieces that end at pauses. Raises `BadPrompt`."""
        pending: list[np.ndarray] = []
        num_pending = total = 0
        for samples in self._samples(rate):
            pending.append(samples)
            num_pending += len(samples)
            total += len(samples)
            if total > MAX_SECONDS * rate:
                raise _too_long()
            while num_pending > max_samples:
                joined = np.concatenate(pending)
                end = _quietest(joined[:max_samples], int(QUIET_SECONDS * rate))
                yield joined[:end]
                pending, num_pending = [joined[end:]], num_pending - end
        if not total:
            raise BadPrompt("the recording holds no sound")
        yield np.concatenate(pending)

    def _samples(self, rate: int) -> Iterator[np.ndarray]:
        import av

        with self._container() as container:
            if (container.duration or 0) / 1e6 > MAX_SECONDS:
                raise _too_long()
            resampler = form = None
            for frame in container.decode(audio=0):
                if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):  # as in joined files
                    yield from _mono(resampler, None)
                    resampler = av.AudioResampler("fltp", rate=rate)
                yield from _mono(resampler, frame)
            yield from _mono(resampler, None)

    @contextlib.contextmanager
    def _container(self) -> Iterator[Any]:
        import av

        options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
        try:
            with self._file() as file, av.open(file, "r", options=options, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise BadPrompt("the file has no sound track")
                yield container
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror or first_line(error)
            raise BadPrompt(f"the recording is damaged, or in no usual format: {cause}") from None

    def _file(self) -> BinaryIO:
        if isinstance(self.given, bytes):
            return io.BytesIO(self.given)
        if re.match(r"\w+://", self.given):
            raise BadPrompt(f"the recording {self.given[:200]} is not fetched: download it, and give its path")
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            for path in filter(Path.is_file, (folder / Path(self.given).expanduser() for folder in self.folders)):
                return path.open("rb")
        raise BadPrompt(f"cannot read the recording {self.given[:200]}; paths start from the folder of the row's file")


def audio_source(cell: object, folders: Folders) -> AudioSource | None:
    """The recording in a cell, if there is one."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):  # an object, as CSV holds one
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, Mapping):  # as `datasets` stores one, or has decoded it
        cell = as_wav(cell) if cell.get("array") is not None else cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return AudioSource(cell)
    return AudioSource(text, folders) if not is_missing(cell) and (text := cell_text(cell).strip()) else None


def as_wav(decoded: Mapping[str, Any]) -> bytes:
    """An `array` and its `sampling_rate`, as a file. It is empty, and so fails its row, if they are no recording."""
    from scipy.io import wavfile

    file = io.BytesIO()
    try:
        samples = np.asarray(decoded["array"], dtype=np.float32)
        is_by_channel = samples.ndim == 2 and samples.shape[0] < samples.shape[1]
        wavfile.write(file, int(decoded["sampling_rate"]), samples.T if is_by_channel else samples)
    except (KeyError, TypeError, ValueError, IndexError):
        return b""
    return file.getvalue()


def _mono(resampler: Any, frame: Any) -> Iterator[np.ndarray]:
    """The mean of the channels. No frame empties the resampler."""
    for resampled in resampler.resample(frame) if resampler else ():
        yield resampled.to_ndarray().mean(axis=0)


def _quietest(samples: np.ndarray, span: int) -> int:
    """The middle of the quietest span near the end. Of equally quiet ones, the last."""
    num_spans = max(1, int(QUIET_SHARE * len(samples)) // span)
    energies = np.square(samples[-num_spans * span :]).reshape(num_spans, span).sum(axis=1)
    return len(samples) - int(energies[::-1].argmin()) * span - span // 2


def _too_long() -> BadPrompt:
    return BadPrompt(f"the recording is over {MAX_SECONDS // 3600} hours long: split it")
