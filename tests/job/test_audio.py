"""Decoding recordings."""

import tracemalloc

import numpy as np
import pytest

from gpuplan.errors import BadPrompt
from gpuplan.job.prompt import audio
from gpuplan.job.prompt.audio import AudioSource, audio_source
from tests.support.pictures import picture
from tests.support.sounds import RATE, samples_of, sound_file, tone


@pytest.mark.parametrize(
    ("rate", "channels", "format", "codec"),
    [
        (8000, 1, "wav", "pcm_mulaw"),
        (44100, 2, "wav", "pcm_s24le"),
        (48000, 6, "flac", "flac"),
        (44100, 2, "mp3", "libmp3lame"),
        (48000, 1, "ogg", "libopus"),
        (48000, 2, "webm", "libopus"),
        (22050, 1, "ipod", "aac"),
    ],
)
def test_any_rate_channels_and_format_give_the_same_sound(rate, channels, format, codec):
    samples = samples_of(sound_file(np.tile(tone(2, rate), (channels, 1)), rate, format, codec))
    assert len(samples) == pytest.approx(2 * RATE, rel=0.05)
    assert np.abs(np.fft.rfft(samples[:RATE])).argmax() == 440
    assert samples[4000:-4000].std() == pytest.approx(tone(1).std(), rel=0.1)


def test_a_cell_may_hold_a_path_bytes_or_what_datasets_stores_or_decodes(tmp_path):
    (tmp_path / "a b.wav").write_bytes(data := sound_file(tone(1)))
    decoded = {"array": np.stack([tone(1)] * 2), "sampling_rate": RATE, "path": "gone.wav"}
    for cell in (" a b.wav", data, {"bytes": data, "path": "gone.wav"}, '{"bytes": null, "path": "a b.wav"}', decoded):
        source = audio_source(cell, (tmp_path,))
        np.testing.assert_array_equal(samples_of(source.given, source.folders), tone(1))
    assert AudioSource("a b.wav", (tmp_path,)).identity() == AudioSource(data).identity()
    assert audio_source(" ", ()) is audio_source(None, ()) is None


def test_a_long_recording_is_cut_at_its_pauses_loses_no_sample_and_is_never_whole_in_memory(tmp_path):
    whole = np.tile(np.concatenate([tone(6.5), np.zeros(RATE // 2, dtype=np.float32)]), 60)
    (tmp_path / "long.wav").write_bytes(sound_file(whole))
    start = 0
    tracemalloc.start()
    for window in AudioSource("long.wav", (tmp_path,)).windows(RATE, 30 * RATE):
        assert np.array_equal(window, whole[start : start + len(window)])
        assert (len(window) <= 30 * RATE, window[-100:].any()) == (True, False)
        start += len(window)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (start, peak_bytes < whole.nbytes / 2) == (len(whole), True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b"", "damaged"),
        (b"RIFF" + bytes(40), "damaged"),
        (picture("red"), "no usual format"),
        (b"ffconcat version 1.0\nfile a.wav\n", "no usual format"),
        (sound_file(tone(1))[:80], "damaged|no sound"),
        (sound_file(tone(3)), "hours long"),
        ("missing.wav", "cannot read"),
        (".", "cannot read"),
        ("http://127.0.0.1:9/a.wav", "not fetched"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_recording_says_why(given, words, tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(sound_file(tone(1)))
    with pytest.raises(BadPrompt, match=words):
        samples_of(given, (tmp_path,))
