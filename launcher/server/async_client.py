"""The HTTP thread's client of the pool, which runs on the supervisor's main thread."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal, TypeVar

from starlette.requests import Request as Http

from gpuplan.launcher.frontend.api_errors import ApiError
from gpuplan.launcher.ipc.commands import ServerLimits
from gpuplan.launcher.ipc.events import SHOWN_ROWS
from gpuplan.launcher.ipc.messages import Cancel, Work
from gpuplan.launcher.request import FailedResult, GenerateResult, Partial, Result
from gpuplan.launcher.server.preprocess import Prepared, PreparedRequest, Preprocessor
from gpuplan.launcher.server.transport.bodies import CLIENT_LEFT
from gpuplan.units import size

RETRY_SECONDS = 5
State = Literal["planning", "waiting", "downloading", "loading", "ready", "idle", "waking", "paused", "stopping"]
Kind = TypeVar("Kind", bound=Result)


class RequestStream:
    """The outputs of one HTTP request's prompts, as they come."""

    def __init__(self, prepared: Sequence[Prepared]) -> None:
        self.prepared = prepared
        self.indices = {one.request.id: index for index, one in enumerate(prepared)}
        self.outputs: asyncio.Queue[Partial | Result | ApiError] = asyncio.Queue()

    async def follow(self, kind: type[Kind]) -> AsyncIterator[tuple[int, Partial | Kind]]:
        """Yield each output with its prompt's index. Raises `ApiError` as soon as one prompt fails."""
        unanswered = len(self.prepared)
        while unanswered:
            output = await self.outputs.get()
            if isinstance(output, ApiError):
                raise output
            if isinstance(output, FailedResult):
                raise ApiError(500, f"there is no answer: {output.error}.")
            if isinstance(output, GenerateResult):
                prepared = self.prepared[self.indices[output.id]]
                assert isinstance(prepared, PreparedRequest)
                prepared.check(output)
            if not isinstance(output, Partial):
                assert isinstance(output, kind)
                unanswered -= 1
            yield self.indices[output.id], output

    async def results(self, kind: type[Kind]) -> list[Kind]:
        """Wait for all, and return them in the order of the prompts."""
        found = {index: output async for index, output in self.follow(kind) if isinstance(output, kind)}
        return [found[index] for index in range(len(found))]


@dataclass
class PoolStatus:
    """Written by the pool's thread alone."""

    state: State = "planning"
    progress_bytes: tuple[int, int] = (0, 0)  # done and in all, of a download or a load
    max_num_seqs: int = 0  # over all replicas
    preprocessor: Preprocessor | None = None  # set before the state is first "ready"

    @property
    def takes_requests(self) -> bool:
        """True once it is ready. After `--idle` has unloaded the model, requests wait while it is loaded again."""
        return self.state in ("ready", "idle", "waking")


@dataclass
class Totals:
    """Written by the HTTP thread alone."""

    answered: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0


class AsyncPoolClient:
    """Carries requests from the event loop to the pool, and outputs back.

    Requests cross in `commands`, and outputs through `deliver`. Only that and `close` are for the pool's thread.
    """

    def __init__(self, server_limits: ServerLimits) -> None:
        self.server_limits = server_limits
        self.loop = asyncio.new_event_loop()
        self.commands: SimpleQueue[Work | Cancel] = SimpleQueue()
        self.wake_pool: Callable[[], None] = lambda: None
        self.status = PoolStatus()
        self.totals = Totals()
        self.latest: deque[tuple[int, Prepared, Result]] = deque(maxlen=SHOWN_ROWS)  # for the dashboard
        self.in_flight: dict[int, RequestStream] = {}  # by request id
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def preprocessor(self) -> Preprocessor:
        """For use once `require_ready` has passed."""
        assert self.status.preprocessor is not None
        return self.status.preprocessor

    def require_ready(self) -> None:
        """Raise a 503 that says how far the model has got, unless it takes requests."""
        state = self.status.state
        if self.status.takes_requests:
            return
        done, total = self.status.progress_bytes if state in ("downloading", "loading") else (0, 0)
        how_far = f", {size(done)} of {size(total)}" if total else ""
        message = f"the model is not ready ({state}{how_far}). Try again shortly."
        raise ApiError(503, message, RETRY_SECONDS, state=state, progress={"done_bytes": done, "total_bytes": total})

    @property
    def capacity(self) -> int:
        """The prompts that may be under way or waiting."""
        return self.status.max_num_seqs + self.server_limits.queue

    def require_room(self, prompts: int) -> None:
        """Raise a 429 if the queue has no room for so many now, and a 400 if it never will."""
        capacity = self.capacity
        if prompts > capacity:
            message = f"the request asks for {prompts:,} answers, and this server holds {capacity:,}. Divide it."
            raise ApiError(400, message)
        if len(self.in_flight) + prompts > capacity:
            raise ApiError(429, f"the queue is full ({len(self.in_flight):,} prompts). Try again shortly.", 1)

    def submit(self, prepared: Sequence[Prepared], http: Http) -> RequestStream:
        """Send the requests to the pool. They are aborted if the client leaves."""
        self.require_ready()
        self.require_room(len(prepared))
        stream = RequestStream(prepared)
        self.in_flight |= dict.fromkeys(stream.indices, stream)
        self._send(Work(tuple(one.request for one in prepared)))
        watcher = asyncio.create_task(self._abort_on_disconnect(stream, http))
        self._watchers.add(watcher)  # the loop keeps only a weak reference
        watcher.add_done_callback(self._watchers.discard)
        return stream

    def deliver(self, outputs: Sequence[Partial | Result]) -> None:
        """Pass outputs to the requests that wait for them."""
        if outputs:
            self.loop.call_soon_threadsafe(self._dispatch, outputs)

    def close(self) -> None:
        """Fail the requests in flight, and refuse new ones."""
        self.status.state = "stopping"
        self.loop.call_soon_threadsafe(self._fail_all)

    async def _abort_on_disconnect(self, stream: RequestStream, http: Http) -> None:
        # uvicorn says this when the client has left, and also once any reply is complete.
        while (await http.receive())["type"] != "http.disconnect":
            pass
        unanswered = frozenset(id for id in stream.indices if self.in_flight.pop(id, None))
        if unanswered:
            self._send(Cancel(unanswered))
        stream.outputs.put_nowait(ApiError(CLIENT_LEFT, "the client has left."))

    def _send(self, command: Work | Cancel) -> None:
        self.commands.put(command)
        self.wake_pool()

    def _dispatch(self, outputs: Sequence[Partial | Result]) -> None:
        for output in outputs:
            stream = self.in_flight.get(output.id)
            if stream is None:
                continue
            stream.outputs.put_nowait(output)
            if not isinstance(output, Partial):
                del self.in_flight[output.id]
                self._count(stream.prepared[stream.indices[output.id]], output)

    def _count(self, prepared: Prepared, result: Result) -> None:
        totals = self.totals
        totals.answered += 1
        totals.prompt_tokens += prepared.request.num_prompt_tokens
        if isinstance(result, FailedResult):
            totals.failed += 1
        elif isinstance(result, GenerateResult):
            totals.new_tokens += result.num_new_tokens
        else:
            totals.new_tokens += prepared.request.max_new_tokens  # a scored continuation
        self.latest.append((totals.answered, prepared, result))

    def _fail_all(self) -> None:
        for stream in set(self.in_flight.values()):
            stream.outputs.put_nowait(ApiError(503, "the server is stopping.", RETRY_SECONDS))
