"""A loaded model that answers a client's prompts, call after call."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from gpuplan.errors import BadInput
from gpuplan.job.prompts import BadPrompt, Prompt
from gpuplan.launcher.engine.backends.vllm_limits import check_job
from gpuplan.launcher.frontend.processor import ModelInfo, RequestProcessor
from gpuplan.launcher.frontend.workload import assumed_workload, job_constraints
from gpuplan.launcher.ipc.commands import AbortCall, CallResult, GenerateCall, SessionConfig
from gpuplan.launcher.ipc.messages import Ready
from gpuplan.launcher.pool.executor import DeploymentSpec, LocalExecutor
from gpuplan.launcher.request import Result
from gpuplan.launcher.signals import RunControl


@dataclass
class _Call:
    id: int
    processor: RequestProcessor
    answers: list[object]
    errors: list[str | None]
    left: int = 0


class Session:
    def __init__(self, order: SessionConfig, here: LocalExecutor, send: Callable[[object], None]) -> None:
        self.send = send
        self.model = ModelInfo.of(order.job)
        self.model.processor(order.job)  # a bad tokenizer or template shows before the load
        workload = assumed_workload(self.model.shape, order.input_tokens, order.job.max_new_tokens, None)
        need = DeploymentSpec(
            self.model.checkpoint, self.model.shape, workload, job_constraints(order.job, order.constraints)
        )
        self.pool = here.prepare(need, order.pool_config.wait, send).start(order.pool_config, send)
        self._ids = itertools.count()
        self._asked: dict[int, tuple[_Call, int]] = {}

    def serve(self, inbox: SimpleQueue[object], control: RunControl) -> None:
        with control.deferred():
            try:
                while not self.pool.ready and not control.asked:
                    self.pool.poll(0.2)
                self.send(Ready())
                while not control.asked:
                    while not inbox.empty():
                        self._obey(inbox.get())
                    for result in self.pool.poll(0.2):
                        self._take(result)
            finally:
                self.pool.close()

    def _obey(self, message: object) -> None:
        if isinstance(message, AbortCall):
            ids = {id for id, (call, _) in self._asked.items() if call.id == message.id}
            self._asked = {id: entry for id, entry in self._asked.items() if id not in ids}
            self.pool.cancel(ids)
        elif isinstance(message, GenerateCall):
            try:
                self._ask(message)
            except BadInput as error:
                self.send(CallResult(message.id, (None,) * len(message.prompts), (str(error),) * len(message.prompts)))

    def _ask(self, ask: GenerateCall) -> None:
        if self.pool.plan.path == "vllm":
            check_job(ask.job)
        call = _Call(ask.id, self.model.processor(ask.job), [None] * len(ask.prompts), [None] * len(ask.prompts))
        seen: Counter[str] = Counter()
        seed, requests = secrets.randbits(63), {}
        for at, text in enumerate(ask.prompts):
            seen[text] += 1
            try:
                prompt = call.processor.prompter.prompt(dict.fromkeys(ask.job.columns, text))
                requests[at] = call.processor.request(next(self._ids), prompt, f"{seen[text]}:{text}".encode(), seed)
            except BadPrompt as error:
                call.errors[at] = str(error)
        call.left = len(requests)
        self._asked |= {request.id: (call, at) for at, request in requests.items()}
        self.pool.submit(sorted(requests.values(), key=lambda request: -len(request.prompt)))
        self._reply_if_done(call)

    def _take(self, result: Result) -> None:
        if result.id in self._asked:
            call, at = self._asked.pop(result.id)
            answer = call.processor.answer(result, Prompt((), 0))
            values = {name: value[0] for name, value in answer.extra.get("fields", {}).items()}
            call.answers[at] = values or (answer.text and answer.text.strip())
            call.errors[at] = result.error
            call.left -= 1
            self._reply_if_done(call)

    def _reply_if_done(self, call: _Call) -> None:
        if not call.left:
            self.send(CallResult(call.id, tuple(call.answers), tuple(call.errors)))
