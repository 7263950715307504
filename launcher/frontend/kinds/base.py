"""The record that defines a kind of task, and what kinds ask of a model's files."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuplan.errors import BadInput
from gpuplan.job.output.answers import OutputColumn
from gpuplan.job.spec.task import GENERATION_KEYS, Kind, Task
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import Output

CHAT_KEYS = ("system", "messages")
OPTIONAL_KEYS = (*GENERATION_KEYS, *CHAT_KEYS, "pair", "prompt_name", "dimensions")  # every kind takes all others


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
    scored_tokens: int = 0  # the most in a step whose logits it needs, beyond one for each sequence


def has_head(checkpoint: Checkpoint, *endings: str) -> bool:
    return any(str(name).endswith(endings) for name in checkpoint.json("config.json").get("architectures") or ())


def labels_of(checkpoint: Checkpoint) -> list[str]:
    """The outputs of the model's classification head. Empty if it has none."""
    if not has_head(checkpoint, "ForSequenceClassification"):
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
