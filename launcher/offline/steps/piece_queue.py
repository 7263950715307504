"""Rows that take several requests. Their pieces are made as a pool has room, so a long row is never in memory whole."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpuplan.errors import BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.pieces import PiecewiseProcessor
from gpuplan.launcher.offline.storage.work_items import WorkItem
from gpuplan.launcher.request import Result


@dataclass
class PiecedItem:
    """A work item that is under way."""

    item: WorkItem
    processor: PiecewiseProcessor
    prompts: list[Prompt] = field(default_factory=list)  # that have been sent
    results: dict[int, Result] = field(default_factory=dict)  # by their index in those
    is_all_sent: bool = False
    error: str | None = None

    @property
    def is_done(self) -> bool:
        return self.is_all_sent and len(self.results) == len(self.prompts)

    @property
    def results_in_order(self) -> list[Result]:
        return [self.results[index] for index in range(len(self.prompts))]

    def answer(self) -> Answer:
        return (
            Answer(error=self.error)
            if self.error
            else self.processor.answer_pieces(self.results_in_order, self.prompts)
        )


class PieceQueue:
    def __init__(self) -> None:
        self._unsent: deque[tuple[PiecedItem, Iterator[Prompt]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._unsent)

    def add(self, item: WorkItem, processor: PiecewiseProcessor) -> None:
        self._unsent.append((PiecedItem(item, processor), processor.pieces(item.input)))

    def take(self) -> tuple[PiecedItem, Prompt | None]:
        """The next piece and its item. None once that item has no more, or has failed."""
        pieced, pieces = self._unsent[0]
        try:
            prompt = next(pieces, None)
        except BadPrompt as error:
            pieced.error, prompt = str(error), None
        if prompt is None:
            pieced.is_all_sent = True
            self._unsent.popleft()
        else:
            pieced.prompts.append(replace(prompt, media=b""))
        return pieced, prompt
