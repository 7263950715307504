"""A server from start to stop. HTTP has a thread of its own from the first moment; the main thread runs the pool."""

import threading
import time
from collections.abc import Callable, Collection

import uvicorn

from gpuplan.errors import GpuplanError
from gpuplan.launcher.engine.backends.vllm_limits import max_model_len
from gpuplan.launcher.frontend.assumed_prompts import served_prompts
from gpuplan.launcher.frontend.deployments import only_model
from gpuplan.launcher.ipc import events
from gpuplan.launcher.ipc.commands import ServeConfig
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, Answered, Emit, Event, Notice, Progress
from gpuplan.launcher.ipc.messages import Work
from gpuplan.launcher.pool.driver import PoolDriver, RequestSource
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.pool.throughput import ThroughputMeter
from gpuplan.launcher.request import EncodeRequest, FailedResult, Partial, Request, Result
from gpuplan.launcher.run_dir import LOG
from gpuplan.launcher.server.app import application
from gpuplan.launcher.server.async_client import AsyncPoolClient, State
from gpuplan.launcher.server.metrics import Metrics
from gpuplan.launcher.server.preprocess import Prepared, Preprocessor
from gpuplan.launcher.server.transport.connections import KEEP_ALIVE_SECONDS, HttpServer, Listener
from gpuplan.launcher.signals import RunControl

SHUTDOWN_SECONDS = 2


class Server:
    """Owns the HTTP thread and the pool, in the supervisor."""

    def __init__(self, config: ServeConfig, control: RunControl, emit: Emit, on_launch: Callable[[], None]) -> None:
        self.config = config
        self.control = control
        self._emit = emit
        self.on_launch = on_launch
        self.client = AsyncPoolClient(config.server_limits)
        self.metrics = Metrics(self.client)

    def run(self, wait_for_turn: Callable[[Emit], None]) -> None:
        """Serve until stopped. `wait_for_turn` is called once HTTP is up, and before the model is planned."""
        http = self._http_server()
        serving = http.serve([http.listener])
        thread = threading.Thread(target=self.client.loop.run_until_complete, args=(serving,), daemon=True)
        thread.start()
        self.emit(Notice(f"Listening at {self.config.url}. Until the model is ready, requests get status 503."))
        if self.config.tunnel:
            self.emit(Notice(f"To reach it from your own machine: {self.config.tunnel}"))
        try:
            wait_for_turn(self.emit)
            pool = self._start_pool()
            self.client.wake_pool = pool.wake
            with self.control.deferred():
                try:
                    PoolDriver(pool, _HttpRequests(self, pool, thread)).run()
                finally:
                    self.client.close()
                    pool.close()
        finally:
            http.should_exit = True
            thread.join(SHUTDOWN_SECONDS + 1)

    def emit(self, event: Event) -> None:
        """Pass an event on, and keep `/health` and `/metrics` up with it."""
        status = self.client.status
        match event:
            case events.Recovery(kind):
                self.metrics.recoveries.labels(kind).inc()
            case events.Downloading(done_bytes, total_bytes):
                status.progress_bytes = done_bytes, total_bytes
                status.state = "downloading"
            case events.Waiting():
                status.state = "waiting"
        self._emit(event)

    def _http_server(self) -> HttpServer:
        listener = Listener(self.config.listener)
        config = uvicorn.Config(
            application(self.client, self.metrics, self.config.job.model, listener),
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,  # or a header could name another connection as the client
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        config.load()  # its imports must not race with ours
        return HttpServer(config, listener)

    def _start_pool(self) -> Pool:
        config, job = self.config, self.config.job
        executor = LocalExecutor.live(config.constraints, config.pool_config)
        model = only_model(job, config.constraints)
        deployment = model.deployment(served_prompts(model, config.server_limits))
        preprocessor = Preprocessor(model.info, job, deployment.shape.reads_images)
        if job.turns or job.tasks or job.fields or job.metrics:
            self.emit(Notice("Clients send the prompts. Of the job file, only the model and the sampling keys apply."))
        for note in preprocessor.notes():
            self.emit(Notice(note))
        self.client.status.preprocessor = preprocessor
        pool = executor.prepare(deployment, config.pool_config.wait, self.emit).start(config.pool_config, self.emit)
        self.on_launch()
        return pool


class _HttpRequests(RequestSource[None]):
    """Feeds the pool with what clients send. The HTTP thread knows each request by its id, so there are no tags."""

    def __init__(self, server: Server, pool: Pool, http_thread: threading.Thread) -> None:
        self.server = server
        self.client = server.client
        self.pool = pool
        self.http_thread = http_thread
        self._aborted: set[int] = set()
        self._outputs: list[Partial | Result] = []
        self._throughput = ThroughputMeter()
        self._progress_at = 0.0
        self._has_slept = False

    @property
    def finished(self) -> bool:
        return self.server.control.stop_requested

    def next_requests(self, room: int) -> list[tuple[Request, None]]:
        """All that has come. The client has refused what the queue has no room for."""
        if not self.http_thread.is_alive():
            raise GpuplanError(f"the HTTP server has stopped. See {self.server.config.folder / LOG}.")
        requests: list[Request] = []
        while not self.client.commands.empty():
            command = self.client.commands.get()
            if isinstance(command, Work):
                requests += command.requests
            else:
                self._aborted |= command.ids
        return [(request, None) for request in requests]

    def next_aborts(self) -> Collection[int]:
        aborted = self._aborted
        self._aborted = set()
        return aborted

    def handle_partial(self, partial: Partial) -> None:
        self._outputs.append(partial)

    def handle_result(self, result: Result, tag: None) -> None:
        self._outputs.append(result)

    def after_poll(self, pool: WorkerPool) -> None:
        self.client.deliver(self._outputs)
        self._outputs = []
        self._update_status()
        if time.monotonic() >= self._progress_at:
            self._progress_at = time.monotonic() + PROGRESS_SECONDS
            self.server.emit(self._progress())

    def _update_status(self) -> None:
        status = self.client.status
        if self.pool.replicas:
            status.max_num_seqs = sum(replica.assignment.replica.batch.max_sequences for replica in self.pool.replicas)
            self.client.preprocessor.set_pool(self.pool.plan.backend, _max_request_tokens(self.pool))
        state = self._state()
        if state == "ready" and status.state != "ready":
            self.server.emit(Notice(f"Ready at {self.server.config.url}"))
        status.state = state

    def _state(self) -> State:
        if self.server.control.paused:
            return "paused"
        if self.pool.ready:
            return "ready"
        self._has_slept |= self.pool.asleep
        if self._has_slept:
            return "idle" if self.pool.asleep else "waking"
        return "loading" if self.pool.replicas else "waiting"

    def _progress(self) -> Progress:
        client, totals = self.client, self.client.totals
        workers = self.pool.statuses()
        self.server.metrics.workers = workers
        client.status.progress_bytes = sum(w.loaded_bytes for w in workers), sum(w.load_bytes for w in workers)
        return Progress(
            rows_done=totals.answered,
            rows=totals.answered + len(client.in_flight),
            rows_failed=totals.failed,
            tokens_per_second=self._throughput.update(self.pool.new_tokens),
            seconds_left=None,
            workers=workers,
            latest=tuple(_shown(*client.latest.popleft()) for _ in range(len(client.latest))),
            paused=self.server.control.paused,
            serving=True,
            asleep=self.pool.asleep,
        )


def _max_request_tokens(pool: Pool) -> int:
    """The most tokens, of prompt and answer together, that the pool is sure to take."""
    assignments = [replica.assignment for replica in pool.replicas]
    if pool.plan.backend.manages_memory:  # a request may go to any replica, which then refuses it
        return min(map(max_model_len, assignments))
    return max(assignment.replica.batch.kv_tokens for assignment in assignments)


def _shown(number: int, prepared: Prepared, result: Result) -> Answered:
    request = prepared.request
    prompt = prepared.processor.tokenizer.decode(
        list(request.texts[0] if isinstance(request, EncodeRequest) else request.prompt)
    )
    if isinstance(result, FailedResult):
        return Answered(number, prompt, None, result.error)
    return Answered(number, prompt, prepared.text(result), None)
