"""`too_long: chunk`: cut a row's longest cell into pieces that fit, at paragraphs or sentences."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuplan.errors import BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.job.spec.template import Template
from gpuplan.launcher.frontend.pieces import PieceSizes, PiecewiseProcessor
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.request import Request, Result

MAX_CHARS_A_TOKEN = 16  # a longer text is not tokenized to see whether it fits
FIRST_CHARS_A_TOKEN = 4
SHRINKING, GROWTH = 0.8, 1.1  # of the length to try, after a piece that is too long and after one that fits
MIN_FILL = 0.5  # of that length: a boundary before it is passed over for a lesser one
# The best first: paragraphs, sentences, lines, words.
_BOUNDARIES = tuple(
    map(re.compile, (r"\n\s*\n", r"[.!?\u2026][\"')\]\u201d\u2019]*\s|[\u3002\uff01\uff1f]", r"\n", r"\s"))
)


class ChunkingProcessor(PiecewiseProcessor):
    """Wraps a processor that refuses what is too long. The pieces, joined, are the cell."""

    def __init__(self, task: Task, base: Processor, context_tokens: int | None) -> None:
        super().__init__(task, base.tokenizer, base.notes, base.warnings)
        self._base = base
        self._context_tokens = context_tokens
        self.max_new_tokens = base.max_new_tokens
        self.unasked_limit = base.unasked_limit
        self.dimensions = base.dimensions
        self.answer_format = base.answer_format
        # A pair's second text is the document, if it names a column.
        self._cuttable = (task.pair and Template.parse(task.pair).columns) or task.columns

    def pieces(self, row: RowInput) -> Iterator[Prompt]:
        name = self._longest(row)
        text, context = row.cells[name], self._context_tokens or math.inf
        if len(text) <= MAX_CHARS_A_TOKEN * context and isinstance(whole := self._fitted(row), list):
            yield from whole
            return
        start, length = 0, min(len(text) - 1, FIRST_CHARS_A_TOKEN * context)
        while True:
            end = _end_of_piece(text, start, max(1, int(length)))
            prompts = self._fitted(row._replace(cells=row.cells | {name: text[start:end]}))
            if isinstance(prompts, BadPrompt):
                if end - start <= 1:
                    raise prompts
                length = SHRINKING * (end - start)
                continue
            if text[start:end].strip() or not text.strip():
                yield from (replace(prompt, start=start) for prompt in prompts)
            if end == len(text):
                return
            start, length = end, min(GROWTH * length, MAX_CHARS_A_TOKEN * context)

    def piece_sizes(self, row: RowInput, first: Prompt) -> PieceSizes:
        base = self._base
        own = base.piece_sizes(row, first) if isinstance(base, PiecewiseProcessor) else PieceSizes(1, len(first.tokens))
        text, context = row.cells[self._longest(row)], self._context_tokens
        if not context or (len(text) <= MAX_CHARS_A_TOKEN * context and isinstance(self._fitted(row), list)):
            return own
        num_chunks = max(2, len(text) / (FIRST_CHARS_A_TOKEN * len(first.tokens)))
        return PieceSizes(own.number * num_chunks, context - min(self.max_new_tokens, context // 2))

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> Request:
        return self._base.request(id, prompt, identity, run_seed)

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        return self._base.merged(results, prompts)

    def shows_thinking(self, result: Result, prompt: Prompt) -> bool:
        return self._base.shows_thinking(result, prompt)

    def prompt_text(self, row: RowInput) -> str:
        return self._base.prompt_text(row)

    def _longest(self, row: RowInput) -> str:
        return max(self._cuttable, key=lambda name: len(row.cells[name]))

    def _fitted(self, row: RowInput) -> list[Prompt] | BadPrompt:
        """The row's prompts, if they leave room for a whole answer or half of the context."""
        base = self._base
        try:
            prompts = list(base.pieces(row)) if isinstance(base, PiecewiseProcessor) else base.prompts([row])
        except BadPrompt as error:
            return error
        if isinstance(first := prompts[0], BadPrompt):
            return first
        room = min(self.max_new_tokens, (self._context_tokens or 2**31) // 2)
        if 0 < first.max_new_tokens < room:
            return BadPrompt("the prompt leaves too little room for its answer, even without its longest cell")
        return [prompt for prompt in prompts if isinstance(prompt, Prompt)]


def _end_of_piece(text: str, start: int, length: int) -> int:
    """The last boundary of the best kind within `length`."""
    if start + length >= len(text):
        return len(text)
    for boundary in _BOUNDARIES:
        if ends := [match.end() for match in boundary.finditer(text, start + int(MIN_FILL * length), start + length)]:
            return ends[-1]
    return start + length
