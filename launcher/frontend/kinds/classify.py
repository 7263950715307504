"""`kind: classify`: the likeliest label, with its probability as transformers' pipeline finds it."""

from dataclasses import replace

import numpy as np

from gpuplan.job.output.answers import Answer, OutputColumn, extra_column, value_name
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.kinds.base import CHAT_KEYS, KindSpec, classification_head, labels_of
from gpuplan.launcher.frontend.pooling import PooledTexts, PoolingProcessor, sigmoid
from gpuplan.launcher.frontend.processor import DECIMALS, ProcessorArgs
from gpuplan.launcher.request import EncodeResult, Result


class ClassifyProcessor(PoolingProcessor):
    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(PooledTexts(args))
        self._labels = labels_of(args.model.checkpoint)
        self._problem_type = problem_type = args.model.checkpoint.json("config.json").get("problem_type")
        self._keeps_all = keeps_all = "probabilities" in args.extras
        if problem_type == "regression":
            self.notes.append("The model is a regression, so what stands for a probability is its value.")
        if problem_type == "multi_label_classification" and not keeps_all:
            self.notes.append("Several of this model's labels may hold at once. `include: probabilities` gives each.")

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, EncodeResult)
        logits = np.array(result.vector, dtype=np.float64)
        if self._problem_type == "regression":
            scores = logits
        elif self._problem_type == "multi_label_classification":
            scores = sigmoid(logits)
        else:
            scores = np.exp(logits - np.logaddexp.reduce(logits))
        best = int(logits.argmax())
        values = (scores if self._problem_type == "regression" else scores.round(DECIMALS)).tolist()
        extra = {"probabilities": dict(zip(self._labels, values, strict=True))} if self._keeps_all else {}
        return Answer(self._labels[best], extra={"score": values[best]} | extra)


def _columns(task: Task) -> list[OutputColumn]:
    label = value_name(task, "label")
    return [
        OutputColumn(name=label, type=str, getter=lambda answer: answer.text, binning="values", is_value=True),
        replace(extra_column("score", float), name=f"{label}_prob"),
    ]


KIND = KindSpec(
    keys=(*CHAT_KEYS, "pair"),
    output=classification_head,
    processor=ClassifyProcessor,
    columns=_columns,
    included=lambda _: {"probabilities": [extra_column("probabilities", object)]},
    suits=lambda _, checkpoint: len(labels_of(checkpoint)) > 1,
    yields_to="regress",
    is_pooling=True,
)
