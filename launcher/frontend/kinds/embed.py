"""`kind: embed`: a vector for each text, as sentence-transformers makes it, or for each image."""

import base64
from array import array
from collections.abc import Sequence

import numpy as np

from gpuplan.errors import BadInput
from gpuplan.job.output.answers import Answer, OutputColumn, value_name
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.image_inputs import ImageProcessor
from gpuplan.launcher.frontend.kinds.base import (
    CHAT_KEYS,
    KindSpec,
    image_input,
    image_output,
    is_asked_to_write,
    keys_of_other_inputs,
)
from gpuplan.launcher.frontend.pieces import mean_by_length
from gpuplan.launcher.frontend.pooling import PooledTexts, PoolingProcessor, vectors_of
from gpuplan.launcher.frontend.processor import ProcessorArgs
from gpuplan.launcher.request import EncodeResult, Pooler, Result
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.sentence_modules import read_sentence_modules, stated_kind
from gpuplan.planner.model.spec import Output


class EmbedProcessor(PoolingProcessor):
    pooler: Pooler = "embed"

    def __init__(self, args: ProcessorArgs) -> None:
        checkpoint, shape = args.model.checkpoint, args.model.shape
        modules = read_sentence_modules(checkpoint)
        super().__init__(texts := PooledTexts(args, modules))
        self.own_dimensions = modules.output_dimensions(shape.hidden_size)
        self.dimensions = self.task.dimensions or self.own_dimensions
        if self.dimensions > self.own_dimensions:
            raise BadInput(f"`dimensions` is {self.dimensions}, and {shape.name} gives {self.own_dimensions}.")
        self.num_unpooled = 0 if modules.pools_prompt else texts.num_prefix_tokens
        if "modules.json" not in checkpoint.sizes:
            how = "its last token's hidden state" if modules.modes == ("lasttoken",) else "the mean hidden state"
            self.notes.append(f"The model's files state no pooling, so a vector is {how}, not normalised.")
        if not texts.prefix and (named := [name for name, text in modules.prompts.items() if text]):
            self.notes.append(f"The model has prompts of its own, which `prompt_name` applies: {', '.join(named)}.")

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, EncodeResult)
        return Answer(extra={"vector": packed_vector(shortened(result.vector, self.task.dimensions))})

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        """The pieces' mean, scaled to their mean length: so unit vectors give a unit vector."""
        vectors = vectors_of(results)
        mean = mean_by_length(vectors, prompts)
        length = mean_by_length(np.linalg.norm(vectors, axis=1), prompts)
        vector = array("f", mean * length / max(float(np.linalg.norm(mean)), 1e-12))
        return self._answer(EncodeResult(0, vector), prompts[0])


class ImageEmbedProcessor(ImageProcessor):
    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, EncodeResult)
        return Answer(extra={"vector": packed_vector(shortened(result.vector, self.task.dimensions))})


def shortened(vector: "array[float]", dimensions: int | None) -> "array[float]":
    """A vector's first numbers, normalised again."""
    if dimensions is None:
        return vector
    first = np.array(vector[:dimensions], dtype=np.float64)
    return array("f", first / max(float(np.linalg.norm(first)), 1e-12))


def packed_vector(vector: "array[float]") -> str:
    return base64.b64encode(vector.tobytes()).decode()


def _vector(answer: Answer) -> "array[float]":
    return array("f", base64.b64decode(answer.extra["vector"]))


def _suits(task: Task, checkpoint: Checkpoint) -> bool:
    is_text_encoder = stated_kind(checkpoint) == "embed" and not is_asked_to_write(task, checkpoint)
    return is_text_encoder or image_output(checkpoint) is not None


def _output(checkpoint: Checkpoint) -> Output:
    output = image_output(checkpoint)
    return "image_states" if output == "image_labels" else output or "hidden_states"


KIND = KindSpec(
    keys=(*CHAT_KEYS, "prompt_name", "dimensions", "images"),
    output=_output,
    processor=lambda args: ImageEmbedProcessor(args) if args.model.shape.media else EmbedProcessor(args),
    columns=lambda task: [
        OutputColumn(name=value_name(task, "embedding"), type=array, getter=_vector, is_value=True, likeness="cosine")
    ],
    suits=_suits,
    is_pooling=True,
    unused_keys=keys_of_other_inputs,
    usual_input=image_input,
)
