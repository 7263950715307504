"""Share a step's rows among front ends, and start more of them while the supervisor cannot keep up alone."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from queue import Empty, SimpleQueue

import psutil

from gpuplan.job.output.answers import Answer
from gpuplan.launcher.frontend.deployments import JobModel
from gpuplan.launcher.frontend.pieces import PiecewiseProcessor
from gpuplan.launcher.ipc.channel import Closed
from gpuplan.launcher.offline.feeding.front_end import Ask, Item, Reply
from gpuplan.launcher.offline.feeding.handles import Handle, OwnHandle, PackedModel, ProcessHandle
from gpuplan.launcher.offline.storage.work_items import WorkItem
from gpuplan.launcher.request import Request, Result
from gpuplan.planner.cost.feeding import max_front_ends
from gpuplan.planner.hardware.host import read_host, usable_cores

logger = logging.getLogger(__name__)

ASK_SECONDS = 0.02  # of work in one message: it repays the pipe, and holds the rows after it up little
MAX_ASK_ITEMS = 256
MAX_ASK_PIECED_ITEMS = 16  # each may be a whole recording
ASKS_AHEAD = 3  # for each process, so that it never waits for the supervisor
REVIEW_SECONDS = 0.5
BUSY_SHARE = 0.25  # of the supervisor's time: beyond it, the workers begin to wait for their rows
MIN_SAVED_SECONDS = 4.0  # about what a process takes to start
MEMORY_SHARE = 0.25  # of what is free, for the processes that are started at one time
CLOSE_SECONDS = 10.0
_REQUEST_IDS = 2**40  # that each front end has to itself


@dataclass
class OpenItem:
    """A work item that a front end has."""

    item: WorkItem
    owner: Handle
    results: list[Result] = field(default_factory=list)


@dataclass
class _Turn:
    """An `Ask`, whose requests wait for those of the earlier ones: rows come in the order that shares the most."""

    handle: Handle
    room: int
    requests: list[tuple[Request, OpenItem]] | None = None


class FrontEnds:
    """One of them is the supervisor's own, which takes what no other has room for. It does all of a short job.

    If a process dies, its items begin again elsewhere.
    """

    def __init__(
        self,
        model: JobModel,
        seed: int,
        items: Iterator[WorkItem],
        identity: Callable[[WorkItem], bytes],
        finish: Callable[[WorkItem, Answer, list[Result]], None],
    ) -> None:
        """`finish` is called with each item's answer, and the results that it was made from."""
        self.saw_thinking = False
        self._model = model
        self._seed = seed
        self._unsent = items
        self._identity = identity
        self._finish = finish
        self._returned: deque[WorkItem] = deque()  # these come before the unsent
        self._open: dict[int, OpenItem] = {}
        self._turns: deque[_Turn] = deque()
        self._inbox: SimpleQueue[tuple[Handle, Reply | Closed, float]] = SimpleQueue()
        self._own = OwnHandle(model.processors, seed, self._take_reply)
        self._others: list[Handle] = []
        self._first_request_ids = count(_REQUEST_IDS, _REQUEST_IDS)
        has_pieces = any(isinstance(processor, PiecewiseProcessor) for processor in model.processors.values())
        self._max_ask = MAX_ASK_PIECED_ITEMS if has_pieces else MAX_ASK_ITEMS
        self._ask_size = self._max_ask
        self._may_grow = True
        self._num_finished = 0
        self._reviewed = time.monotonic(), 0.0, 0  # when, and the own busy seconds and the finished items by then

    @property
    def num_open(self) -> int:
        return len(self._open)

    @property
    def awaits_replies(self) -> bool:
        return any(handle.awaited for handle in self._others)

    def requests(self, room: int) -> list[tuple[Request, OpenItem]]:
        """Ask for what would fill the pool's `room`, and return the requests that are ready."""
        self._receive()
        num_places = 1 + ASKS_AHEAD * sum(handle.is_ready for handle in self._others)
        wanted = room if num_places == 1 else 2 * room  # they are answered later, by when there is more room
        size = self._max_ask if num_places == 1 else min(self._ask_size, math.ceil(wanted / num_places))
        wanted -= sum(turn.room for turn in self._turns)
        for handle in self._takers(room):
            if wanted <= 0:
                break
            own_room = min(size, wanted)
            items = [] if handle.has_pieces else self._next_items(own_room)
            if items or handle.has_pieces:
                self._ask(handle, items, own_room)
                wanted -= own_room
        requests: list[tuple[Request, OpenItem]] = []
        while self._turns and self._turns[0].requests is not None:
            requests += self._turns.popleft().requests or ()
        return requests

    def add_result(self, result: Result, opened: OpenItem) -> None:
        opened.results.append(result)
        opened.owner.results.append(result)

    def exchange(self) -> None:
        """Send the results that have come, and take the replies."""
        for handle in (*self._others, self._own):
            if handle.results:
                results, handle.results = handle.results, []
                handle.send(results)
        self._receive()

    def grow_if_due(self, items_left: int, num_replicas: int) -> None:
        """Double the front ends, if the supervisor's own is busy and would stay so for long."""
        since, busy_before, finished_before = self._reviewed
        seconds = time.monotonic() - since
        if seconds < REVIEW_SECONDS:
            return
        self._reviewed = since + seconds, self._own.busy_seconds, self._num_finished
        busy_seconds = self._own.busy_seconds - busy_before
        if not self._may_grow or busy_seconds < BUSY_SHARE * seconds or not all(one.is_ready for one in self._others):
            return
        if items_left * busy_seconds / max(1, self._num_finished - finished_before) < MIN_SAVED_SECONDS:
            return
        num_running = 1 + len(self._others)
        affordable = int(MEMORY_SHARE * read_host().free_bytes / psutil.Process().memory_info().rss)
        allowed = max_front_ends(len(usable_cores()), num_replicas) - num_running
        if (number := min(num_running, affordable, allowed)) > 0:
            self.start_processes(number)

    def start_processes(self, number: int) -> None:
        """If that fails, the run goes on with those that it has."""
        logger.debug("starting %d more front ends", number)
        try:
            model = PackedModel.of(self._model)
            for _ in range(number):
                self._others.append(ProcessHandle(model, self._seed, next(self._first_request_ids), self._post))
        except Exception:  # a limit on processes, or a tokenizer with code of its own that cannot be pickled
            logger.debug("cannot start a front end", exc_info=True)
            self._may_grow = False

    def close(self) -> None:
        """Take the answers of all results so far, and end the processes."""
        try:
            self.exchange()
            deadline = time.monotonic() + CLOSE_SECONDS
            while self.awaits_replies and time.monotonic() < deadline:
                self._receive(0.05)
        finally:
            for handle in self._others:
                handle.close()
            self._others.clear()

    def _takers(self, room: int) -> list[Handle]:
        """A handle for each `Ask` that may be sent now. The supervisor's own takes one if the others are all behind."""
        ready = [handle for handle in self._others if handle.is_ready]
        if not ready:
            return [self._own] * math.ceil(room / self._max_ask)
        places = [handle for depth in range(ASKS_AHEAD) for handle in ready if handle.num_asks <= depth]
        return [self._own, *places] if self._own.has_pieces or not places else places

    def _next_items(self, number: int) -> list[WorkItem]:
        items = [self._returned.popleft() for _ in range(min(number, len(self._returned)))]
        return items + list(islice(self._unsent, number - len(items)))

    def _ask(self, handle: Handle, items: list[WorkItem], room: int) -> None:
        self._open.update((item.id, OpenItem(item, handle)) for item in items)
        self._turns.append(_Turn(handle, room))
        handle.send(Ask([Item(item.id, item.task, item.input, self._identity(item)) for item in items], room))

    def _post(self, handle: Handle, reply: Reply | Closed, seconds: float) -> None:
        self._inbox.put((handle, reply, seconds))

    def _receive(self, timeout_seconds: float = 0.0) -> None:
        while True:
            try:
                delivery = self._inbox.get(timeout_seconds > 0, timeout_seconds)
            except Empty:
                return
            self._take_reply(*delivery)
            timeout_seconds = 0.0

    def _take_reply(self, handle: Handle, reply: Reply | Closed, seconds: float) -> None:
        if isinstance(reply, Closed):
            self._bury(handle)
            return
        if not handle.is_ready:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads spin, on the cores that the processes need
            handle.is_ready = True
            return
        if isinstance(handle.awaited.popleft(), Ask):
            turn = next(turn for turn in self._turns if turn.handle is handle and turn.requests is None)
            turn.requests = [(request, self._open[id]) for request, id in reply.requests]
            if reply.requests:
                self._ask_size = min(self._max_ask, 1 + int(ASK_SECONDS * len(reply.requests) / seconds))
        handle.has_pieces = reply.has_pieces
        self.saw_thinking |= reply.saw_thinking
        self._returned.extendleft(self._open.pop(id).item for id in reversed(reply.unbegun))
        for id, answer in reply.answers:
            opened = self._open.pop(id)
            self._finish(opened.item, answer, opened.results)
        self._num_finished += len(reply.answers)

    def _bury(self, handle: Handle) -> None:
        """Take back the items of a process that has died. The results of its requests go to nobody."""
        logger.debug("a front end has ended")
        self._may_grow = False
        self._others.remove(handle)
        handle.close()
        self._turns = deque(turn for turn in self._turns if turn.handle is not handle)
        lost = [id for id, opened in self._open.items() if opened.owner is handle]
        self._returned.extend(self._open.pop(id).item for id in lost)
