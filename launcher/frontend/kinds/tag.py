"""`kind: tag`: a token classifier's entities, in whole words, as by the pipeline's aggregation strategy `first`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.metrics.lexical import words
from gpuplan.job.output.answers import Answer, OutputColumn, extra_column, value_name
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.kinds.base import KindSpec, labels_of
from gpuplan.launcher.frontend.pooling import PooledTexts, PoolingProcessor, softmax, vectors_of
from gpuplan.launcher.frontend.processor import DECIMALS, ProcessorArgs
from gpuplan.launcher.request import Pooler, Result
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import Output

HEADS = ("ForTokenClassification",)
NO_ENTITY = "O"


@dataclass(frozen=True, kw_only=True)
class _TextPrompt(Prompt):
    text: str


class _Word(NamedTuple):
    start: int  # in the row's cell
    end: int
    label: str  # that of its first token, such as B-PER
    probability: float


class TagProcessor(PoolingProcessor):
    pooler: Pooler = "token_logits"

    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(PooledTexts(args))
        (template,) = self.task.templates
        if "".join(template.texts).strip() or template.texts[0] or len(template.columns) != 1 or self.task.chat:
            raise BadInput("an entity's offsets are in one cell, so the `prompt` must be that alone, as in '{text}'.")
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise BadInput(f"the tokenizer of {args.model.shape.name} gives no offsets. Save it with a tokenizer.json.")
        self._column = template.columns[0]
        self._labels = labels_of(args.model.checkpoint, HEADS)
        self._subword_prefix = getattr(self.tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return [
            prompt if isinstance(prompt, BadPrompt) else _TextPrompt(**vars(prompt), text=row.cells[self._column])
            for prompt, row in zip(super().prompts(rows), rows, strict=True)
        ]

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        """An entity that runs over the end of a piece is joined up again."""
        pieces = [prompt for prompt in prompts if isinstance(prompt, _TextPrompt)]
        text = ""
        for piece in pieces:  # between two, only white space can be missing
            text = text.ljust(piece.start) + piece.text
        groups: list[list[_Word]] = []
        for word in (
            word for result, piece in zip(results, pieces, strict=True) for word in self._words(result, piece)
        ):
            if groups and not word.label.startswith("B-") and _entity_type(word) == _entity_type(groups[-1][-1]):
                groups[-1].append(word)
            else:
                groups.append([word])
        return Answer(extra={"entities": [_entity(group, text) for group in groups if group[0].label != NO_ENTITY]})

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        return self.merged([result], [prompt])

    def _words(self, result: Result, prompt: _TextPrompt) -> Iterator[_Word]:
        probabilities = softmax(vectors_of([result]).reshape(len(prompt.tokens), -1))
        encoded = self.tokenizer(
            prompt.text,
            add_special_tokens=not self.task.raw,
            truncation=True,
            max_length=len(prompt.tokens),
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
        )
        word = None
        for index in np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0)).tolist():
            start, end = encoded["offset_mapping"][index]
            if word and self._continues_a_word(prompt, index, start):
                word = word._replace(end=prompt.start + end)
                continue
            if word:
                yield word
            best = int(probabilities[index].argmax())
            word = _Word(prompt.start + start, prompt.start + end, self._labels[best], probabilities[index, best])
        if word:
            yield word

    def _continues_a_word(self, prompt: _TextPrompt, index: int, start: int) -> bool:
        token = prompt.tokens[index]
        if token == self.tokenizer.unk_token_id:
            return False
        if self._subword_prefix:
            return str(self.tokenizer.convert_ids_to_tokens(token)).startswith(self._subword_prefix)
        around = prompt.text[max(0, start - 1) : start + 1]
        return words(around) == [around]


def _entity_type(word: _Word) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label


def _entity(group: Sequence[_Word], text: str) -> dict[str, Any]:
    start, end = group[0].start, group[-1].end
    probability = round(fmean(word.probability for word in group), DECIMALS)
    return {"text": text[start:end], "label": _entity_type(group[0]), "start": start, "end": end, "prob": probability}


def _output(checkpoint: Checkpoint) -> Output:
    if not labels_of(checkpoint, HEADS):
        raise BadInput(f"{checkpoint.name} is no token classifier. For a language model, ask with a `schema`.")
    return "token_labels"


def _columns(task: Task) -> list[OutputColumn]:
    name = value_name(task, "entities")
    return [replace(extra_column("entities", object), name=name, is_value=True, likeness="entities")]


KIND = KindSpec(
    keys=(),
    output=_output,
    processor=TagProcessor,
    columns=_columns,
    suits=lambda _, checkpoint: bool(labels_of(checkpoint, HEADS)),
    is_pooling=True,
    too_long="chunk",  # to cut a text short would lose its entities
    usual_input=lambda _: {"prompt": "{text}"},
)
