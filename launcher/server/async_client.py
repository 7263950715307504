"""Where the HTTP thread and the pool's thread meet. Counts are changed on the HTTP thread alone."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from queue import SimpleQueue

from starlette.requests import Request as Http

from gpuplan.launcher.ipc.commands import ServerLimits
from gpuplan.launcher.ipc.messages import Cancel, Work
from gpuplan.launcher.request import Partial, Result
from gpuplan.launcher.server.errors import CLIENT_LEFT, ApiError
from gpuplan.launcher.server.preprocess import PreparedRequest, Preprocessor
from gpuplan.units import size

RETRY_SECONDS = 5
SHOWN_ROWS = 4
Output = Partial | Result | ApiError


class RequestStream:
    """One HTTP request's questions."""

    def __init__(self, questions: Sequence[PreparedRequest]) -> None:
        self.questions = questions
        self.places = {question.request.id: at for at, question in enumerate(questions)}
        self.letters: asyncio.Queue[Output] = asyncio.Queue()

    async def follow(self) -> AsyncIterator[tuple[int, Partial | Result]]:
        left = len(self.questions)
        while left:
            if isinstance(letter := await self.letters.get(), ApiError):
                raise letter
            if isinstance(letter, Result) and letter.error:
                raise ApiError(500, f"there is no answer: {letter.error}.")
            left -= isinstance(letter, Result)
            yield self.places[letter.id], letter

    async def results(self) -> list[Result]:
        found = {at: letter async for at, letter in self.follow() if isinstance(letter, Result)}
        return [found[at] for at in range(len(found))]


class AsyncPoolClient:
    preprocessor: Preprocessor  # from the time that `state` is first "ready"

    def __init__(self, server_limits: ServerLimits) -> None:
        self.server_limits = server_limits
        self.loop = asyncio.new_event_loop()
        self.orders: SimpleQueue[Work | Cancel] = SimpleQueue()
        self.wake: Callable[[], None] = lambda: None
        # Set by the pool's thread.
        self.state = "planning"
        self.progress_bytes = (0, 0)
        self.max_num_seqs = 0
        # Read by it.
        self.answered = self.failed = self.prompt_tokens = self.new_tokens = 0
        self.latest: deque[tuple[int, PreparedRequest, Result]] = deque(maxlen=SHOWN_ROWS)
        self.open: dict[int, RequestStream] = {}
        self._watchers: set[asyncio.Task[None]] = set()

    def require_ready(self) -> None:
        if (state := self.state) != "ready":
            done, total = self.progress_bytes if state in ("downloading", "loading") else (0, 0)
            how_far = f", {size(done)} of {size(total)}" if total else ""
            progress = {"done_bytes": done, "total_bytes": total}
            message = f"the model is not ready ({state}{how_far}). Try again shortly."
            raise ApiError(503, message, RETRY_SECONDS, state=state, progress=progress)

    def require_room(self, prompts: int) -> None:
        if prompts > (most := self.max_num_seqs + self.server_limits.queue):
            raise ApiError(400, f"the request asks for {prompts:,} answers, and this server holds {most:,}. Divide it.")
        if len(self.open) + prompts > most:
            raise ApiError(429, f"the queue is full ({len(self.open):,} prompts). Try again shortly.", 1)

    def submit(self, questions: Sequence[PreparedRequest], http: Http) -> RequestStream:
        self.require_ready()
        self.require_room(len(questions))
        ticket = RequestStream(questions)
        self.open |= dict.fromkeys(ticket.places, ticket)
        self._order(Work(tuple(question.request for question in questions)))
        self._watchers.add(watcher := asyncio.create_task(self._watch(ticket, http)))
        watcher.add_done_callback(self._watchers.discard)
        return ticket

    def deliver(self, letters: Sequence[Partial | Result]) -> None:
        """From the pool's thread."""
        if letters:
            self.loop.call_soon_threadsafe(self._hand_out, letters)

    def close(self) -> None:
        """From the pool's thread."""
        self.state = "stopping"
        self.loop.call_soon_threadsafe(self._turn_away)

    async def _watch(self, ticket: RequestStream, http: Http) -> None:
        """The server says `disconnect` when the client has left, and also once any reply is complete."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        if unanswered := frozenset(id for id in ticket.places if self.open.pop(id, None)):
            self._order(Cancel(unanswered))
        ticket.letters.put_nowait(ApiError(CLIENT_LEFT, "the client has left."))

    def _order(self, order: Work | Cancel) -> None:
        self.orders.put(order)
        self.wake()

    def _hand_out(self, letters: Sequence[Partial | Result]) -> None:
        for letter in letters:
            if (ticket := self.open.get(letter.id)) is None:
                continue
            ticket.letters.put_nowait(letter)
            if isinstance(letter, Result):
                del self.open[letter.id]
                question = ticket.questions[ticket.places[letter.id]]
                self.answered += 1
                self.failed += letter.error is not None
                self.prompt_tokens += len(question.request.prompt)
                self.new_tokens += len(letter.thinking) + len(letter.tokens)
                self.latest.append((self.answered, question, letter))

    def _turn_away(self) -> None:
        for ticket in set(self.open.values()):
            ticket.letters.put_nowait(ApiError(503, "the server is stopping.", RETRY_SECONDS))
