"""Whisper and CTC models, against transformers' pipeline."""

import numpy as np
import pytest
import transformers

from gpuplan.errors import BadInput
from tests.support.inline import run_inline
from tests.support.sounds import RATE, needs_speech, sound_file, speech, tone

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
SENTENCES = ["Good morning, the weather is cold today.", "Please call the office at seven."]
MODELS = [WHISPER, pytest.param(WAV2VEC2, marks=pytest.mark.exhaustive)]


@needs_speech
@pytest.mark.parametrize("model", MODELS)
def test_a_transcript_equals_the_pipelines_and_a_broken_file_fails_alone(model):
    recognise = transformers.pipeline("automatic-speech-recognition", model)
    greedy = {"generate_kwargs": {"num_beams": 1}} if model == WHISPER else {}
    expected = [recognise(speech(text), **greedy)["text"].strip() for text in SENTENCES]
    cells = [
        sound_file(speech(SENTENCES[0])),
        {"array": speech(SENTENCES[1]), "sampling_rate": RATE},
        b"\xff\0no",
        None,
    ]
    ran = run_inline({"model": model, "audio": "audio"}, [{"audio": cell} for cell in cells])
    assert ran["transcript"] == [*expected, None, None]
    assert "morning" in expected[0].lower()
    assert "damaged" in ran["error"][2]
    assert (ran.report["rows_failed"], ran.report["rows_empty"]) == (1, 1)


@needs_speech
@pytest.mark.parametrize("model", MODELS)
def test_a_long_recording_has_its_times_from_its_own_start(model):
    first, second = map(speech, SENTENCES)
    whole = np.concatenate([first, np.zeros(31 * RATE - len(first), dtype=np.float32), second])
    keys = {"model": model, "audio": "audio", "include": "segments"} | ({"language": "EN"} if model == WHISPER else {})
    (row,) = run_inline(keys, [{"audio": sound_file(whole)}]).rows
    assert " ".join(segment["text"] for segment in row["segments"]) == row["transcript"]
    early, late = (next(s for s in row["segments"] if word in s["text"].lower()) for word in ("morning", "call"))
    assert early["start"] < 2 < 29 < late["start"] < late["end"] <= len(whole) / RATE + 0.01


def test_silence_has_no_words():
    ran = run_inline({"model": WHISPER, "audio": "audio", "language": "en"}, [sound_file(tone(3) / 10_000)])
    assert (ran["transcript"], ran["error"]) == ([""], [None])


@pytest.mark.exhaustive
def test_a_few_samples_are_a_recording_too():
    assert run_inline({"model": WAV2VEC2, "audio": "audio"}, [sound_file(tone(0.001))])["error"] == [None]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"language": "english"}, "Did you mean `en`"),
        ({"prompt": "{audio}"}, "give no `prompt`"),
        ({"n": 2}, "no meaning"),
    ],
)
def test_a_wrong_key_is_refused(keys, words):
    with pytest.raises(BadInput, match=words):
        run_inline({"model": WHISPER, "audio": "audio"} | keys, ["a.wav"])
