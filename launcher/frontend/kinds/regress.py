"""`kind: regress`: a reward or a regression, which is the head's one number as it is."""

from collections.abc import Sequence

from gpuplan.errors import BadInput
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.kinds.base import (
    CHAT_KEYS,
    KindSpec,
    classification_head,
    labels_of,
)
from gpuplan.launcher.frontend.pieces import mean_by_length
from gpuplan.launcher.frontend.pooling import PooledTexts, PoolingProcessor, score_columns, vectors_of
from gpuplan.launcher.frontend.processor import ProcessorArgs
from gpuplan.launcher.request import EncodeResult, Result


class RegressProcessor(PoolingProcessor):
    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(PooledTexts(args, prefers_chat=bool(args.task.pair)))
        checkpoint = args.model.checkpoint
        if (num_outputs := len(labels_of(checkpoint))) != 1:
            raise BadInput(f"{checkpoint.name} has {num_outputs} outputs, and not one. Use `kind: classify`.")

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, EncodeResult)
        return Answer(extra={"score": result.vector[0]})

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        return Answer(extra={"score": float(mean_by_length(vectors_of(results), prompts)[0])})


KIND = KindSpec(
    keys=(*CHAT_KEYS, "pair"),
    output=classification_head,
    processor=RegressProcessor,
    columns=score_columns,
    suits=lambda _, checkpoint: len(labels_of(checkpoint)) == 1,
    is_pooling=True,
)
