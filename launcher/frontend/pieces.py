"""Tasks that make several requests of one row: for a document's chunks, a recording's windows, or each label."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuplan.errors import BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.request import FailedResult, Result


class PieceSizes(NamedTuple):
    """A row's pieces, as far as a plan must know them."""

    number: float
    longest_tokens: int


class PiecewiseProcessor(Processor):
    """Its `prompts` are each row's first piece, to measure and to show. Only a table's run takes all of them."""

    @abstractmethod
    def pieces(self, row: RowInput) -> Iterator[Prompt]:
        """At least one, each made only when it is wanted. Raises `BadPrompt`."""

    @abstractmethod
    def piece_sizes(self, row: RowInput, first: Prompt) -> PieceSizes: ...

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        firsts: list[Prompt | BadPrompt] = []
        for row in rows:
            try:
                firsts.append(next(self.pieces(row)))
            except BadPrompt as error:
                firsts.append(error)
        return firsts

    def answer_pieces(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        """A row fails with any of its pieces."""
        if failed := next((result for result in results if isinstance(result, FailedResult)), None):
            answer = Answer(finish_reason=failed.finish_reason, error=failed.error)
        else:
            answer = self.merged(results, prompts)
        cut = {"truncated": True} if any(prompt.truncated for prompt in prompts) else {}
        return replace(answer, prompt_tokens=sum(len(prompt.tokens) for prompt in prompts), extra=cut | answer.extra)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        return self.merged([result], [prompt])


def mean_by_length(values: Sequence[object] | np.ndarray, prompts: Sequence[Prompt]) -> np.ndarray:
    """The mean of the pieces' values, each weighed by its tokens."""
    return np.average(np.array(values, dtype=np.float64), axis=0, weights=[len(prompt.tokens) for prompt in prompts])
