"""`kind: transcribe`: speech to text, by Whisper or a CTC model. A recording is heard in windows of 30 seconds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpuplan.errors import BadInput, nearest, require
from gpuplan.job.metrics.lexical import words
from gpuplan.job.output.answers import Answer, OutputColumn, extra_column, value_name
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.kinds.base import KindSpec, has_head
from gpuplan.launcher.frontend.pieces import PieceSizes, PiecewiseProcessor
from gpuplan.launcher.frontend.processor import ProcessorArgs
from gpuplan.launcher.request import MediaRequest, Result, TranscriptResult
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import Output

SILENCE = 2**-12  # of full scale: -72 dB. Whisper makes up words for a window that never passes it
Segment = dict[str, Any]  # text, start and end


@dataclass(frozen=True, kw_only=True)
class _Window(Prompt):
    seconds: float
    is_silent: bool


class TranscribeProcessor(PiecewiseProcessor):
    def __init__(self, args: ProcessorArgs) -> None:
        from gpuplan.planner.model.media import WINDOW_SECONDS, load_preprocessor

        super().__init__(args.task, args.model.tokenizer)
        checkpoint, shape = args.model.checkpoint, args.model.shape
        require("av", "Reading sound")
        if not args.task.audio or args.task.prompt:
            raise BadInput(f"{shape.name} reads sound and no text. Name its column with `audio`, and give no `prompt`.")
        assert shape.media is not None
        self._is_whisper = shape.output == "whisper"
        self._rate = load_preprocessor(checkpoint, shape.output).sampling_rate
        self._window_samples = WINDOW_SECONDS * self._rate
        self._window_tokens = shape.media.tokens
        self._tokens = (0,) * shape.media.tokens
        self._wants_times = "segments" in args.extras
        self._language = _checked_language(args.task.language, checkpoint)

    def pieces(self, row: RowInput) -> Iterator[Prompt]:
        assert row.audio is not None
        start = 0
        for samples in row.audio.windows(self._rate, self._window_samples):
            share = 1 if self._is_whisper else len(samples) / self._window_samples  # Whisper pads each window
            tokens = self._tokens[: math.ceil(share * self._window_tokens)]
            seconds, is_silent = len(samples) / self._rate, bool(abs(samples).max(initial=0) < SILENCE)
            yield _Window(tokens, 0, start=start, media=samples.tobytes(), seconds=seconds, is_silent=is_silent)
            start += len(samples)

    def piece_sizes(self, row: RowInput, first: Prompt) -> PieceSizes:
        assert row.audio is not None
        return PieceSizes(
            max(1, math.ceil(row.audio.seconds() * self._rate / self._window_samples)), self._window_tokens
        )

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> MediaRequest:
        return MediaRequest(
            id, len(prompt.tokens), prompt.media, language=self._language, wants_times=self._wants_times
        )

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        heard = [
            (result, window)
            for result, window in zip(results, prompts, strict=True)
            if isinstance(result, TranscriptResult) and isinstance(window, _Window) and not window.is_silent
        ]
        text = ""
        for part in filter(None, (self._text(result) for result, _ in heard)):
            text += " " * (len(words(text[-1:] + part[0])) == 1 and bool(text)) + part  # some scripts have no spaces
        extra = {}
        if self._wants_times:
            extra["segments"] = [one for pair in heard for one in self._segments(*pair)]
        return Answer(text, "length" if any(result.is_cut for result, _ in heard) else "stop", extra=extra)

    def prompt_text(self, row: RowInput) -> str:
        return row.audio.given[:200] if row.audio and isinstance(row.audio.given, str) else "(a recording)"

    def shown(self, row: RowInput) -> str:
        return self.prompt_text(row)

    def _text(self, result: TranscriptResult) -> str:
        # To a CTC tokenizer, the padding that parts two equal letters is a special token too.
        tokens = [token for segment in result.segments for token in segment.tokens]
        return str(self.tokenizer.decode(tokens, skip_special_tokens=self._is_whisper)).strip()

    def _segments(self, result: TranscriptResult, window: _Window) -> Iterator[Segment]:
        """Whisper's phrases, or a CTC model's words, in seconds from the recording's start."""
        if self._is_whisper:
            found = [
                (self.tokenizer.decode(one.tokens, skip_special_tokens=True), one.start, one.end)
                for one in result.segments
            ]
        else:
            frames = list(result.segments[0].tokens)
            frame_seconds = round(window.seconds / len(frames), 2)
            spans = self.tokenizer.decode(frames, output_word_offsets=True).word_offsets
            found = [
                (one["word"], one["start_offset"] * frame_seconds, one["end_offset"] * frame_seconds) for one in spans
            ]
        for text, *times in found:
            start, end = (round(window.start / self._rate + min(float(time), window.seconds), 2) for time in times)
            if text.strip():
                yield {"text": text.strip(), "start": start, "end": end}


def _checked_language(language: str | None, checkpoint: Checkpoint) -> str | None:
    known = [token.strip("<|>") for token in checkpoint.generation_settings.get("lang_to_id") or ()]
    if language and not known:
        raise BadInput(f"{checkpoint.name} has no choice of languages. Leave `language` out.")
    if language and language.lower() not in known:
        raise BadInput(f"{checkpoint.name} has no language `{language}`. {nearest(language[:2], known)}")
    return language and language.lower()


def _speech_output(checkpoint: Checkpoint) -> Output | None:
    if has_head(checkpoint, "ForCTC"):
        return "ctc"
    return "whisper" if has_head(checkpoint, "WhisperForConditionalGeneration") else None


def _output(checkpoint: Checkpoint) -> Output:
    if output := _speech_output(checkpoint):
        return output
    raise BadInput(f"{checkpoint.name} is neither Whisper nor a CTC model, so it cannot transcribe.")


def _columns(task: Task) -> list[OutputColumn]:
    name = value_name(task, "transcript")
    return [OutputColumn(name=name, type=str, getter=lambda answer: answer.text, is_value=True, likeness="word F1")]


KIND = KindSpec(
    keys=("audio", "language"),
    output=_output,
    processor=TranscribeProcessor,
    columns=_columns,
    included=lambda _: {"segments": [extra_column("segments", object)]},
    suits=lambda _, checkpoint: _speech_output(checkpoint) is not None,
    is_pooling=True,
    usual_input=lambda _: {"audio": "audio"},
)
