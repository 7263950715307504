"""Synthetic speech, and sound files in any format."""

import functools
import io
import shutil
import subprocess

import av
import numpy as np
import pytest

from gpuplan.job.prompt.audio import AudioSource

RATE = 16000
needs_speech = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


@functools.cache
def speech(text):
    return samples_of(subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text]))


def samples_of(given, folders=()):
    return np.concatenate(list(AudioSource(given, folders).windows(RATE, 30 * RATE)))


def tone(seconds, rate=RATE, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def sound_file(samples, rate=RATE, format="wav", codec="pcm_f32le"):
    """`samples` may have a line for each channel."""
    channels = np.atleast_2d(samples)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
