"""The part of a checkpoint's generation settings that holds for every job. Its sampling defaults do not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.job.spec.base_model import listed
from gpuplan.launcher.request import NO_BANS, Bans
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import ModelShape

_REFUSED = ("guidance_scale", "watermarking_config", "forced_decoder_ids", "force_words_ids", "token_healing")


@dataclass(frozen=True)
class GenerationSettings:
    forced_start: Tokens = ()  # of an encoder-decoder's answer, such as the token of its language
    bans: Bans = NO_BANS
    stops: tuple[str, ...] = ()
    biases: tuple[tuple[int, float], ...] = ()


def read_generation_settings(checkpoint: Checkpoint, shape: ModelShape, ends: Tokens) -> GenerationSettings:
    try:
        if name := _refused(checkpoint.generation_settings):
            raise BadInput(
                f"the generation settings of {checkpoint.name} have {name}, which gpuplan cannot apply. "
                "To run without it, take it out of generation_config.json in a copy of the model."
            )
        return _read(checkpoint.generation_settings, shape, ends)
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"the generation settings of {checkpoint.name} are not valid ({error}). Tokens must be given by number."
        ) from None


def _refused(settings: Mapping[str, Any]) -> str | None:
    if any(len(sequence) != 1 for sequence, _ in settings.get("sequence_bias") or ()):
        return "a `sequence_bias` of several tokens"
    is_neutral = {"guidance_scale": settings.get("guidance_scale") == 1}
    return next((f"`{name}`" for name in _REFUSED if settings.get(name) and not is_neutral.get(name)), None)


def _read(settings: Mapping[str, Any], shape: ModelShape, ends: Tokens) -> GenerationSettings:
    def tokens(values: Any) -> Tokens:
        return tuple(token for token in map(int, values or ()) if 0 <= token < shape.vocab_size)

    forced = settings.get("forced_bos_token_id")
    forced_start = tokens([forced]) if shape.encoder_decoder and forced is not None else ()
    bad_words = [word for given in settings.get("bad_words_ids") or () if len(word := tokens(given)) == len(given) > 0]
    bad_tokens = tuple(word[0] for word in bad_words if len(word) == 1 and word[0] not in ends)
    bans = Bans(
        always=tokens(settings.get("suppress_tokens")) + bad_tokens,
        at_start=tokens(settings.get("begin_suppress_tokens")),
        sequences=tuple(word for word in bad_words if len(word) > 1),
        start=len(forced_start) if settings.get("begin_suppress_tokens") else 0,
    )
    biases = tuple(
        (token, float(bias)) for sequence, bias in settings.get("sequence_bias") or () for token in tokens(sequence)
    )
    stops = tuple(filter(None, map(str, listed(settings.get("stop_strings") or ()))))
    return GenerationSettings(forced_start, bans, stops, biases)
