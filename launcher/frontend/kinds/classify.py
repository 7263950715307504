"""`kind: classify`: the likeliest label, with its probability as transformers' pipelines find it.

The labels are the head's own; or the job's `labels`, for an entailment model or a CLIP-like one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.output.answers import Answer, OutputColumn, extra_column, value_name
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.image_inputs import ImageProcessor
from gpuplan.launcher.frontend.kinds.base import (
    CHAT_KEYS,
    IMAGE_HEADS,
    KindSpec,
    classification_head,
    image_input,
    image_output,
    keys_of_other_inputs,
    labels_of,
)
from gpuplan.launcher.frontend.pieces import PieceSizes, PiecewiseProcessor, mean_by_length
from gpuplan.launcher.frontend.pooling import PooledTexts, PoolingProcessor, sigmoid, softmax, vectors_of
from gpuplan.launcher.frontend.processor import DECIMALS, Processor, ProcessorArgs
from gpuplan.launcher.request import EncodeRequest, Result
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import Output

# As in the pipelines.
TEXT_HYPOTHESIS = "This example is {label}."
IMAGE_HYPOTHESIS = "This is a photo of {label}."
_HYPOTHESIS_CELL = "\0hypothesis"  # no column has this name


class Labeller:
    """Turns a model's logits into an answer."""

    def __init__(self, args: ProcessorArgs, labels: Sequence[str], problem_type: str | None = None) -> None:
        self._labels = labels
        self._problem_type = problem_type
        self._keeps_all = "probabilities" in args.extras
        self.notes = []
        if problem_type == "regression":
            self.notes.append("The model is a regression, so what stands for a probability is its value.")
        if problem_type == "multi_label_classification" and not self._keeps_all:
            self.notes.append("Several of this model's labels may hold at once. `include: probabilities` gives each.")

    def answer(self, logits: np.ndarray, prompts: Sequence[Prompt]) -> Answer:
        """`logits` have a line for each of a row's pieces."""
        if self._problem_type == "regression":
            scores = logits
        else:
            scores = sigmoid(logits) if self._problem_type == "multi_label_classification" else softmax(logits)
        mean = mean_by_length(scores, prompts)
        best = int((logits[0] if len(logits) == 1 else mean).argmax())  # a sigmoid rounds large logits alike
        values = (mean if self._problem_type == "regression" else mean.round(DECIMALS)).tolist()
        extra = {"probabilities": dict(zip(self._labels, values, strict=True))} if self._keeps_all else {}
        return Answer(self._labels[best], extra={"score": values[best]} | extra)


class ClassifyProcessor(PoolingProcessor):
    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(PooledTexts(args))
        checkpoint = args.model.checkpoint
        self._labeller = Labeller(args, labels_of(checkpoint), checkpoint.json("config.json").get("problem_type"))
        self.notes += self._labeller.notes

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        return self._labeller.answer(vectors_of(results), prompts)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        return self.merged([result], [prompt])


class EntailmentProcessor(PiecewiseProcessor):
    """Asks, for each label, whether the text entails its hypothesis."""

    def __init__(self, args: ProcessorArgs) -> None:
        task, checkpoint = args.task, args.model.checkpoint
        super().__init__(task, args.model.tokenizer)
        entailing = [index for index, label in enumerate(labels_of(checkpoint)) if label.lower().startswith("entail")]
        if not entailing or task.pair:
            raise BadInput(
                f"`labels` needs an entailment model and no `pair`, and {checkpoint.name} has the labels "
                f"{', '.join(labels_of(checkpoint)[:5])}. Use one such as facebook/bart-large-mnli."
            )
        self._entailment = entailing[0]
        self._hypotheses = task.hypotheses(TEXT_HYPOTHESIS)
        self._texts = PooledTexts(replace(args, task=task.model_copy(update={"pair": f"{{{_HYPOTHESIS_CELL}}}"})))
        self._labeller = Labeller(args, task.labels)

    def pieces(self, row: RowInput) -> Iterator[Prompt]:
        rows = [row._replace(cells=row.cells | {_HYPOTHESIS_CELL: sentence}) for sentence in self._hypotheses]
        for prompt in self._texts.prompts(rows):
            if isinstance(prompt, BadPrompt):
                raise prompt
            yield prompt

    def piece_sizes(self, row: RowInput, first: Prompt) -> PieceSizes:
        longest_hypothesis = len(self.tokenizer.encode(max(self._hypotheses, key=len)))
        return PieceSizes(len(self._hypotheses), min(self._texts.max_tokens, len(first.tokens) + longest_hypothesis))

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> EncodeRequest:
        return EncodeRequest(id, (prompt.tokens,), "logits", prompt.token_types)

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        num_labels = len(self._hypotheses)
        logits = vectors_of(results)[:, self._entailment].reshape(-1, num_labels)
        return self._labeller.answer(logits, prompts[::num_labels])


class ImageClassifyProcessor(ImageProcessor):
    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(args)
        task, checkpoint = args.task, args.model.checkpoint
        config = checkpoint.json("config.json")
        labels = labels_of(checkpoint, IMAGE_HEADS)
        if bool(labels) == bool(task.labels):
            cure = "has labels of its own. Leave `labels` out" if labels else "needs `labels` to choose among"
            raise BadInput(f"{checkpoint.name} {cure}.")
        self.texts = tuple(task.hypotheses(IMAGE_HYPOTHESIS))
        is_each_apart = len(labels) == 1 or (task.labels and "siglip" in config["model_type"])
        problem_type = "multi_label_classification" if is_each_apart else config.get("problem_type")
        self._labeller = Labeller(args, labels or task.labels, problem_type)
        self.notes += self._labeller.notes

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        return self._labeller.answer(vectors_of([result]), [prompt])


def _processor(args: ProcessorArgs) -> Processor:
    if args.task.hypothesis and not args.task.labels:
        raise BadInput("`hypothesis` is the sentence for each of `labels`, and the job has none.")
    if args.model.shape.media:
        return ImageClassifyProcessor(args)
    return EntailmentProcessor(args) if args.task.labels else ClassifyProcessor(args)


def _output(checkpoint: Checkpoint) -> Output:
    output = image_output(checkpoint)
    return output if output and output != "image_states" else classification_head(checkpoint)


def _suits(task: Task, checkpoint: Checkpoint) -> bool:
    output = image_output(checkpoint)
    return len(labels_of(checkpoint)) > 1 or output == "image_labels" or (output == "image_text" and bool(task.labels))


def _columns(task: Task) -> list[OutputColumn]:
    label = value_name(task, "label")
    return [
        OutputColumn(
            name=label,
            type=str,
            getter=lambda answer: answer.text,
            binning="values",
            is_value=True,
            options=task.labels,
        ),
        replace(extra_column("score", float), name=f"{label}_prob"),
    ]


KIND = KindSpec(
    keys=(*CHAT_KEYS, "pair", "images", "labels", "hypothesis"),
    output=_output,
    processor=_processor,
    columns=_columns,
    included=lambda _: {"probabilities": [extra_column("probabilities", object)]},
    suits=_suits,
    yields_to="regress",
    is_pooling=True,
    unused_keys=keys_of_other_inputs,
    usual_input=image_input,
)
