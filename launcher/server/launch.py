"""A server from start to stop. HTTP has a thread of its own from the first moment; this one plans and runs the pool."""

import socket
import threading
import time
from collections.abc import Callable

import uvicorn

from gpuplan.errors import GpuplanError
from gpuplan.launcher.engine.backends.vllm_limits import max_model_len
from gpuplan.launcher.frontend.processor import Model
from gpuplan.launcher.frontend.workload import job_limits, served_workload
from gpuplan.launcher.ipc.commands import ServeOrder
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, Answered, Downloading, Emit, Event, Notice, Progress, Recovery
from gpuplan.launcher.ipc.messages import Work
from gpuplan.launcher.pool.executor import Here, Need
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.pool.throughput import Rate
from gpuplan.launcher.request import Partial, Result
from gpuplan.launcher.run_dir import LOG
from gpuplan.launcher.server.app import application
from gpuplan.launcher.server.async_client import Desk
from gpuplan.launcher.server.metrics import Metrics
from gpuplan.launcher.server.preprocess import Question, Wording
from gpuplan.launcher.signals import Stopping

FAREWELL_SECONDS = 2
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that it is they who close it


class Serving:
    def __init__(self, order: ServeOrder, stopping: Stopping, emit: Emit, launched: Callable[[], None]) -> None:
        self.order, self.stopping, self._emit, self.launched = order, stopping, emit, launched
        self.desk = Desk(order.door)
        self.metrics = Metrics(self.desk)
        self._rate = Rate()

    def run(self) -> None:
        app = application(self.desk, self.metrics, self.order.job.model)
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
        thread = threading.Thread(target=self.desk.loop.run_until_complete, args=(serving,), daemon=True)
        thread.start()
        self.emit(Notice(f"Listening at {self.order.url}. Until the model is ready, requests get status 503."))
        if self.order.tunnel:
            self.emit(Notice(f"To reach it from your own machine: {self.order.tunnel}"))
        try:
            pool = self._start()
            with self.stopping.deferred():
                try:
                    self._work(pool, thread)
                finally:
                    self.desk.close()
                    pool.close()
        finally:
            server.should_exit = True
            thread.join(FAREWELL_SECONDS + 1)

    def emit(self, event: Event) -> None:
        if isinstance(event, Recovery):
            self.metrics.recoveries.labels(event.kind).inc()
        elif isinstance(event, Downloading):
            self.desk.state, self.desk.progress_bytes = "downloading", (event.done_bytes, event.total_bytes)
        self._emit(event)
        if isinstance(event, Notice) and event.warning:
            self.desk.state = "waiting"

    def _start(self) -> Pool:
        order, job = self.order, self.order.job
        here, model = Here.live(order.limits), Model.of(job)
        self.desk.wording = Wording(model, job, order.limits.engine)
        if job.turns or job.tasks or job.fields or job.metrics:
            self.emit(Notice("Clients send the prompts. Of the job file, only the model and the sampling keys apply."))
        workload = served_workload(model.shape, order.door.input_tokens, job.max_new_tokens)
        need = Need(model.checkpoint, model.shape, workload, job_limits(job, order.limits))
        pool = here.prepare(need, order.conduct.wait, self.emit).start(order.conduct, self.emit)
        self.launched()
        return pool

    def _work(self, pool: Pool, http: threading.Thread) -> None:
        desk, show_at = self.desk, 0.0
        partials: list[Partial | Result] = []
        desk.wake, pool.on_partial = pool.wake, partials.append
        while not self.stopping.asked:
            if not http.is_alive():
                raise GpuplanError(f"the HTTP server has stopped. See {self.order.folder / LOG}.")
            while not desk.orders.empty():
                order = desk.orders.get()
                pool.submit(order.requests) if isinstance(order, Work) else pool.cancel(order.ids)
            results = pool.poll(0.2)
            desk.deliver([*partials, *results])
            partials.clear()
            self._note_state(pool)
            if time.monotonic() >= show_at:
                show_at = time.monotonic() + PROGRESS_SECONDS
                self._emit(self._progress(pool))

    def _note_state(self, pool: Pool) -> None:
        desk = self.desk
        if batches := [replica.assignment.replica.batch for replica in pool.replicas]:
            desk.seats = sum(batch.sequences for batch in batches)
            desk.wording.kv_tokens = _max_request_tokens(pool)
        state = "paused" if self.stopping.paused else "ready" if pool.ready else "loading" if batches else "waiting"
        if state == "ready" != desk.state:
            self._emit(Notice(f"Ready at {self.order.url}"))
        desk.state = state

    def _progress(self, pool: Pool) -> Progress:
        desk = self.desk
        self.metrics.workers = workers = pool.statuses()
        desk.progress_bytes = sum(w.loaded_bytes for w in workers), sum(w.load_bytes for w in workers)
        latest = tuple(_shown(*desk.latest.popleft()) for _ in range(len(desk.latest)))
        counts = desk.answered, desk.answered + len(desk.open), desk.failed
        return Progress(
            *counts, self._rate.given(pool.new_tokens), None, workers, latest, self.stopping.paused, serving=True
        )


def _max_request_tokens(pool: Pool) -> int:
    """The most tokens, of prompt and answer together, that the pool is sure to take."""
    assignments = [replica.assignment for replica in pool.replicas]
    if pool.plan.path == "vllm":  # a request may go to any replica
        return min(map(max_model_len, assignments))
    return max(assignment.replica.batch.kv_tokens for assignment in assignments)


def _shown(number: int, question: Question, result: Result) -> Answered:
    prompt = question.asker.prompter.tokenizer.decode(list(question.request.prompt))
    return Answered(number, prompt, None if result.error else question.text(result.tokens), result.error)
