"""Turn rows into requests and results into answers. All that a row costs the host to tokenize or decode is here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from gpuplan.errors import BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.pieces import PiecewiseProcessor
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.request import Request, Result


class Item(NamedTuple):
    """What a front end needs of a work item."""

    id: int
    task: int
    input: RowInput
    identity: bytes  # what its samples depend on


class Ask(NamedTuple):
    """Asks for at most `room` requests, from the item that is under way and then from these."""

    items: list[Item]
    room: int


@dataclass
class Reply:
    """To an `Ask`, or to results."""

    requests: list[tuple[Request, int]] = field(default_factory=list)  # each with its item's id
    answers: list[tuple[int, Answer]] = field(default_factory=list)  # by their item's id
    unbegun: list[int] = field(default_factory=list)  # the items for which there was no room
    has_pieces: bool = False  # of an item that is under way
    saw_thinking: bool = False  # that the model's files did not announce


@dataclass
class _Pieced:
    """An item of several requests. They are made as there is room, so a long row is never in memory whole."""

    item: Item
    processor: PiecewiseProcessor
    unsent: Iterator[Prompt] | None  # None once all are sent
    prompts: list[Prompt] = field(default_factory=list)
    results: dict[int, Result] = field(default_factory=dict)  # by their index in `prompts`
    error: str | None = None

    def answer(self) -> Answer | None:
        """None while it is not done."""
        if self.unsent or len(self.results) < len(self.prompts):
            return None
        if self.error:
            return Answer(error=self.error)
        return self.processor.answer_pieces([self.results[index] for index in range(len(self.prompts))], self.prompts)


class FrontEnd:
    """Keeps an item from its first request to its answer, so it must get the results of all the requests it makes."""

    def __init__(self, processors: Mapping[int, Processor], seed: int, first_request_id: int) -> None:
        self._processors = processors
        self._seed = seed
        self._request_ids = count(first_request_id)
        # Both are by request id.
        self._wholes: dict[int, tuple[int, Processor, Prompt]] = {}  # with the item's id
        self._pieces: dict[int, tuple[_Pieced, int]] = {}  # with the piece's index
        self._under_way: _Pieced | None = None

    def handle(self, message: Ask | list[Result]) -> Reply:
        reply = Reply()
        if isinstance(message, Ask):
            self._make_requests(message, reply)
        else:
            for result in message:
                self._take_result(result, reply)
        reply.has_pieces = self._under_way is not None
        return reply

    def _make_requests(self, ask: Ask, reply: Reply) -> None:
        wholes: list[Item] = []
        self._add_pieces(ask.room, reply)
        for item in ask.items:
            processor = self._processors[item.task]
            if len(reply.requests) + len(wholes) >= ask.room:
                reply.unbegun.append(item.id)
            elif isinstance(processor, PiecewiseProcessor):
                self._under_way = _Pieced(item, processor, processor.pieces(item.input))
                self._add_pieces(ask.room - len(wholes), reply)
            else:
                wholes.append(item)
        self._add_wholes(wholes, reply)

    def _add_wholes(self, items: Sequence[Item], reply: Reply) -> None:
        prompts_by_task = {  # each task's are tokenized in one call
            task: iter(self._processors[task].prompts([item.input for item in items if item.task == task]))
            for task in {item.task for item in items}
        }
        for item in items:
            processor, prompt = self._processors[item.task], next(prompts_by_task[item.task])
            if isinstance(prompt, BadPrompt):
                reply.answers.append((item.id, Answer(error=str(prompt))))
                continue
            request = processor.request(next(self._request_ids), prompt, item.identity, self._seed)
            self._wholes[request.id] = item.id, processor, prompt
            reply.requests.append((request, item.id))

    def _add_pieces(self, room: int, reply: Reply) -> None:
        """Go on with the item that is under way, until the reply has `room` requests."""
        while (pieced := self._under_way) and len(reply.requests) < room:
            assert pieced.unsent is not None
            try:
                prompt = next(pieced.unsent, None)
            except BadPrompt as error:
                pieced.error, prompt = str(error), None
            if prompt is None:
                self._under_way = pieced.unsent = None
                self._finish_if_done(pieced, reply)
                return
            index = len(pieced.prompts)
            identity = b"%s:%d" % (pieced.item.identity, index)
            request = pieced.processor.request(next(self._request_ids), prompt, identity, self._seed)
            pieced.prompts.append(replace(prompt, media=b""))
            self._pieces[request.id] = pieced, index
            reply.requests.append((request, pieced.item.id))

    def _take_result(self, result: Result, reply: Reply) -> None:
        """One that shows thinking gives no answer: the step must start again."""
        if result.id in self._wholes:
            item_id, processor, prompt = self._wholes.pop(result.id)
            if processor.shows_thinking(result, prompt):
                reply.saw_thinking = True
            else:
                reply.answers.append((item_id, processor.answer(result, prompt)))
            return
        pieced, index = self._pieces.pop(result.id)
        if pieced.processor.shows_thinking(result, pieced.prompts[index]):
            reply.saw_thinking = True
        else:
            pieced.results[index] = result
            self._finish_if_done(pieced, reply)

    @staticmethod
    def _finish_if_done(pieced: _Pieced, reply: Reply) -> None:
        if answer := pieced.answer():
            reply.answers.append((pieced.item.id, answer))
