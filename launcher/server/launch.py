"""A server from start to stop. HTTP has a thread of its own from the first moment; this one plans and runs the pool."""

import socket
import threading
import time
from collections.abc import Callable

import uvicorn

from gpuplan.errors import GpuplanError
from gpuplan.launcher.engine.backends.vllm_limits import max_model_len
from gpuplan.launcher.frontend.processor import ModelInfo
from gpuplan.launcher.frontend.workload import job_constraints, served_workload
from gpuplan.launcher.ipc.commands import ServeConfig
from gpuplan.launcher.ipc.events import (
    PROGRESS_SECONDS,
    Answered,
    Downloading,
    Emit,
    Event,
    Notice,
    Progress,
    Recovery,
    Waiting,
)
from gpuplan.launcher.ipc.messages import Work
from gpuplan.launcher.pool.executor import DeploymentSpec, LocalExecutor
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.pool.throughput import ThroughputMeter
from gpuplan.launcher.request import Partial, Result
from gpuplan.launcher.run_dir import LOG
from gpuplan.launcher.server.app import application
from gpuplan.launcher.server.async_client import AsyncPoolClient
from gpuplan.launcher.server.metrics import Metrics
from gpuplan.launcher.server.preprocess import PreparedRequest, Preprocessor
from gpuplan.launcher.signals import RunControl

FAREWELL_SECONDS = 2
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that it is they who close it


class Serving:
    def __init__(self, order: ServeConfig, control: RunControl, emit: Emit, launched: Callable[[], None]) -> None:
        self.order, self.control, self._emit, self.launched = order, control, emit, launched
        self.pool_client = AsyncPoolClient(order.server_limits)
        self.metrics = Metrics(self.pool_client)
        self._rate = ThroughputMeter()

    def run(self) -> None:
        app = application(self.pool_client, self.metrics, self.order.job.model)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FAREWELL_SECONDS,
        )
        config.load()  # its imports must not race with ours
        server = uvicorn.Server(config)
        serving = server.serve([socket.socket(fileno=self.order.listener)])
        thread = threading.Thread(target=self.pool_client.loop.run_until_complete, args=(serving,), daemon=True)
        thread.start()
        self.emit(Notice(f"Listening at {self.order.url}. Until the model is ready, requests get status 503."))
        if self.order.tunnel:
            self.emit(Notice(f"To reach it from your own machine: {self.order.tunnel}"))
        try:
            pool = self._start()
            with self.control.deferred():
                try:
                    self._work(pool, thread)
                finally:
                    self.pool_client.close()
                    pool.close()
        finally:
            server.should_exit = True
            thread.join(FAREWELL_SECONDS + 1)

    def emit(self, event: Event) -> None:
        if isinstance(event, Recovery):
            self.metrics.recoveries.labels(event.kind).inc()
        elif isinstance(event, Downloading):
            self.pool_client.state, self.pool_client.progress_bytes = (
                "downloading",
                (event.done_bytes, event.total_bytes),
            )
        self._emit(event)
        if isinstance(event, Waiting):
            self.pool_client.state = "waiting"

    def _start(self) -> Pool:
        order, job = self.order, self.order.job
        here, model = LocalExecutor.live(order.constraints), ModelInfo.of(job)
        self.pool_client.preprocessor = Preprocessor(model, job, order.constraints.engine)
        if job.turns or job.tasks or job.fields or job.metrics:
            self.emit(Notice("Clients send the prompts. Of the job file, only the model and the sampling keys apply."))
        workload = served_workload(model.shape, order.server_limits.input_tokens, job.max_new_tokens)
        need = DeploymentSpec(model.checkpoint, model.shape, workload, job_constraints(job, order.constraints))
        pool = here.prepare(need, order.pool_config.wait, self.emit).start(order.pool_config, self.emit)
        self.launched()
        return pool

    def _work(self, pool: Pool, http: threading.Thread) -> None:
        pool_client, show_at = self.pool_client, 0.0
        partials: list[Partial | Result] = []
        pool_client.wake, pool.on_partial = pool.wake, partials.append
        while not self.control.asked:
            if not http.is_alive():
                raise GpuplanError(f"the HTTP server has stopped. See {self.order.folder / LOG}.")
            while not pool_client.orders.empty():
                order = pool_client.orders.get()
                pool.submit(order.requests) if isinstance(order, Work) else pool.cancel(order.ids)
            results = pool.poll(0.2)
            pool_client.deliver([*partials, *results])
            partials.clear()
            self._note_state(pool)
            if time.monotonic() >= show_at:
                show_at = time.monotonic() + PROGRESS_SECONDS
                self._emit(self._progress(pool))

    def _note_state(self, pool: Pool) -> None:
        pool_client = self.pool_client
        if batches := [replica.assignment.replica.batch for replica in pool.replicas]:
            pool_client.max_num_seqs = sum(batch.sequences for batch in batches)
            pool_client.preprocessor.kv_tokens = _max_request_tokens(pool)
        state = "paused" if self.control.paused else "ready" if pool.ready else "loading" if batches else "waiting"
        if state == "ready" != pool_client.state:
            self._emit(Notice(f"Ready at {self.order.url}"))
        pool_client.state = state

    def _progress(self, pool: Pool) -> Progress:
        pool_client = self.pool_client
        self.metrics.workers = workers = pool.statuses()
        pool_client.progress_bytes = sum(w.loaded_bytes for w in workers), sum(w.load_bytes for w in workers)
        latest = tuple(_shown(*pool_client.latest.popleft()) for _ in range(len(pool_client.latest)))
        counts = pool_client.answered, pool_client.answered + len(pool_client.open), pool_client.failed
        return Progress(
            *counts, self._rate.given(pool.new_tokens), None, workers, latest, self.control.paused, serving=True
        )


def _max_request_tokens(pool: Pool) -> int:
    """The most tokens, of prompt and answer together, that the pool is sure to take."""
    assignments = [replica.assignment for replica in pool.replicas]
    if pool.plan.path == "vllm":  # a request may go to any replica
        return min(map(max_model_len, assignments))
    return max(assignment.replica.batch.kv_tokens for assignment in assignments)


def _shown(number: int, question: PreparedRequest, result: Result) -> Answered:
    prompt = question.processor.prompter.tokenizer.decode(list(question.request.prompt))
    return Answered(number, prompt, None if result.error else question.text(result.tokens), result.error)
