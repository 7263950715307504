"""Speech to tokens, a window at a time: by a CTC model's likeliest token in each frame, or by Whisper, greedily."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from gpuplan.launcher.engine.backends.media import MediaEngine
from gpuplan.launcher.request import FailedResult, MediaRequest, Result, Spoken, TranscriptResult

MIN_SECONDS = 0.1  # less would not fill a convolution's kernel
OPENING_TOKENS = 4  # Whisper's own, for the language and the task


class SpeechEngine(MediaEngine):
    def _sample(self) -> bytes:
        return np.zeros(self.preprocessor.sampling_rate, dtype=np.float32).tobytes()

    def _features(self, requests: Sequence[MediaRequest], **options: object) -> dict[str, Tensor]:
        rate = self.preprocessor.sampling_rate
        windows = [np.frombuffer(request.data, dtype=np.float32) for request in requests]
        windows = [np.pad(window, (0, max(0, int(MIN_SECONDS * rate) - len(window)))) for window in windows]
        return self._on_device(self.preprocessor(windows, sampling_rate=rate, return_tensors="pt", **options))


class CtcEngine(SpeechEngine):
    def _run(self, requests: Sequence[MediaRequest]) -> list[Result]:
        (request,) = requests
        (logits,) = self.model(**self._features(requests)).logits
        if logits.isnan().any():
            return [_not_finite(request)]
        return [TranscriptResult(request.id, (Spoken(tuple(logits.argmax(-1).tolist())),))]


class WhisperEngine(SpeechEngine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.model.generation_config = transformers.GenerationConfig.from_dict(self.checkpoint.generation_settings)
        self._max_new_tokens = self.model.config.max_target_positions - OPENING_TOKENS

    def _run(self, requests: Sequence[MediaRequest]) -> list[Result]:
        first = requests[0]
        options: dict[str, object] = {
            "num_beams": 1,
            "do_sample": False,
            "max_new_tokens": 1 if first.id < 0 else self._max_new_tokens,
        }
        if getattr(self.model.generation_config, "is_multilingual", False):
            options |= {"task": "transcribe", "language": first.language}
        overflows: list[Tensor] = []
        hook = self.model.proj_out.register_forward_hook(lambda _, __, logits: overflows.append(logits.isnan().any()))
        try:
            features = self._features(requests, return_attention_mask=True)
            output = self.model.generate(
                **features, **options, return_timestamps=first.wants_times, return_segments=True
            )
        finally:
            hook.remove()
        if torch.stack(overflows).any():  # which window it was shows only alone
            return [_not_finite(first)] if len(requests) == 1 else [self._run([one])[0] for one in requests]
        return list(map(self._result, requests, output["segments"]))

    def _result(self, request: MediaRequest, segments: Sequence[dict[str, Any]]) -> TranscriptResult:
        spoken = tuple(
            Spoken(tuple(one["tokens"].tolist()), float(one["start"]), float(one["end"])) for one in segments
        )
        return TranscriptResult(request.id, spoken, sum(len(one.tokens) for one in spoken) >= self._max_new_tokens)


def _not_finite(request: MediaRequest) -> FailedResult:
    return FailedResult(request.id, "the model's output was NaN or infinite", "not_finite")
