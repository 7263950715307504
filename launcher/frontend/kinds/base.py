"""The record that defines a kind of task, and what kinds ask of a model's files."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuplan.errors import BadInput
from gpuplan.job.output.answers import OutputColumn
from gpuplan.job.spec.task import GENERATION_KEYS, Kind, Task
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import Output

IMAGE_HEADS = ("ForImageClassification", "ForImageClassificationWithTeacher")
CHAT_KEYS = ("system", "messages")
# Every kind takes all other keys.
OPTIONAL_KEYS = (
    *GENERATION_KEYS,
    *CHAT_KEYS,
    "pair",
    "prompt_name",
    "dimensions",
    "labels",
    "hypothesis",
    "audio",
    "language",
)


@dataclass(frozen=True, kw_only=True)
class KindSpec:
    """All that the rest of gpuplan knows of a kind. Each file beside this one has one, as `KIND`."""

    keys: Collection[str]  # those of `OPTIONAL_KEYS` that it takes
    output: Callable[[Checkpoint], Output]  # with which its model is loaded
    processor: Callable[[ProcessorArgs], Processor]
    columns: Callable[[Task], Sequence[OutputColumn]]
    included: Callable[[Task], Mapping[str, Sequence[OutputColumn]]] = lambda _: {}  # by name under `include`
    suits: Callable[[Task, Checkpoint], bool] | None = None  # whether `kind: auto` takes it
    yields_to: Kind | None = None  # a kind that replaces it, even by name, for a model which that suits
    is_pooling: bool = False  # it reads a whole text: that is cut by default, and its model is not quantized unasked
    too_long: str | None = None  # its default, if that is not the usual one
    can_chunk: bool = True
    unused_keys: Callable[[Checkpoint], Collection[str]] = lambda _: ()  # those of `keys` that do not suit a model
    usual_input: Callable[[Checkpoint], Mapping[str, object]] = lambda _: {}  # the keys of a job that names no column
    scored_tokens: int = 0  # the most in a step whose logits it needs, beyond one for each sequence


def has_head(checkpoint: Checkpoint, *endings: str) -> bool:
    return any(str(name).endswith(endings) for name in checkpoint.json("config.json").get("architectures") or ())


def image_output(checkpoint: Checkpoint) -> Output | None:
    """What an image encoder gives. None for any other model."""
    config = checkpoint.json("config.json")
    if has_head(checkpoint, *IMAGE_HEADS):
        return "image_labels"
    if not has_head(checkpoint, "Model"):
        return None
    if config.keys() >= {"text_config", "vision_config"}:
        return "image_text" if re.search("clip|siglip", str(config.get("model_type"))) else None
    return "image_states" if "num_channels" in config and "vocab_size" not in config else None


def keys_of_other_inputs(checkpoint: Checkpoint) -> Collection[str]:
    """For a kind that takes both text encoders and image encoders: the keys of the sort that this is not."""
    return (*CHAT_KEYS, "pair", "prompt_name") if image_output(checkpoint) else ("images",)


def image_input(checkpoint: Checkpoint) -> Mapping[str, object]:
    return {"images": "image"} if image_output(checkpoint) else {}


def labels_of(checkpoint: Checkpoint, heads: Sequence[str] = ("ForSequenceClassification",)) -> list[str]:
    """The outputs of the model's classification head. Empty if it has none of these."""
    if not has_head(checkpoint, *heads):
        return []
    config = checkpoint.json("config.json")
    labels = config.get("id2label") or {index: f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    return [str(labels[key]) for key in sorted(labels, key=int)]


def classification_head(checkpoint: Checkpoint) -> Output:
    """Raises `BadInput` if the model has none."""
    if not labels_of(checkpoint):
        cure = "To have a language model choose a label, use `fields`, as in `fields: {label: [good, bad]}`."
        raise BadInput(f"{checkpoint.name} has no classification head, which this `kind` needs. {cure}")
    return "labels"


def can_write(checkpoint: Checkpoint) -> bool:
    return has_head(checkpoint, "ForCausalLM", "ForConditionalGeneration")


def is_asked_to_write(task: Task, checkpoint: Checkpoint) -> bool:
    return can_write(checkpoint) and not task.model_fields_set.isdisjoint(GENERATION_KEYS)
