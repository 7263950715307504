"""The supervisor's side of `gpuplan.load`: a model that stays loaded, and answers call after call."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.answers import answer_value
from gpuplan.job.inputs import RowInput
from gpuplan.job.prompts import Prompt
from gpuplan.job.spec import Job
from gpuplan.launcher.frontend.model_info import ModelInfo, as_its_kind
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.frontend.sampling_checks import check_sampling
from gpuplan.launcher.frontend.workload import SERVED_SCORED_TOKENS, assumed_workload, job_constraints
from gpuplan.launcher.ipc.commands import AbortCall, CallResult, GenerateCall, SessionConfig
from gpuplan.launcher.ipc.events import Event, Notice, SessionReady
from gpuplan.launcher.pool.driver import PoolDriver, RequestSource
from gpuplan.launcher.pool.executor import DeploymentSpec, LocalExecutor
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.request import Request, Result
from gpuplan.launcher.signals import RunControl


@dataclass
class _GenerateCall:
    """One `generate()` of the client's."""

    id: int
    processor: Processor
    answers: list[object]
    errors: list[str | None]
    unanswered: set[int] = field(default_factory=set)  # request ids


Tag = tuple[_GenerateCall, int, Prompt]  # with the prompt's index in the call


class Session(RequestSource[Tag]):
    """Owns the pool, on the supervisor's main thread. The client's calls come through `inbox`."""

    def __init__(
        self,
        config: SessionConfig,
        executor: LocalExecutor,
        inbox: SimpleQueue[GenerateCall | AbortCall],
        control: RunControl,
        send: Callable[[Event | CallResult], None],
    ) -> None:
        self.inbox = inbox
        self.control = control
        self.send = send
        self.model = ModelInfo.of(config.job)
        processor = self._processor(config.job)  # a bad tokenizer or template shows before the load
        for note in processor.notes:
            send(Notice(note))
        self._ids = itertools.count()
        self._calls: dict[int, _GenerateCall] = {}
        self._aborted: set[int] = set()
        self._announced = False

        new_tokens = config.job.max_new_tokens if processor.task.generates else processor.max_new_tokens
        workload = assumed_workload(self.model.shape, config.input_tokens, new_tokens, None)
        deployment = DeploymentSpec(
            checkpoint=self.model.checkpoint,
            shape=self.model.shape,
            workload=replace(workload, scored_tokens=SERVED_SCORED_TOKENS, has_grammar=True),
            constraints=job_constraints(config.job, config.constraints),
        )
        self.pool = executor.prepare(deployment, config.pool_config.wait, send).start(config.pool_config, send)

    def serve(self) -> None:
        """Answer calls until the client leaves."""
        with self.control.deferred():
            PoolDriver(self.pool, self).run_and_close()

    @property
    def finished(self) -> bool:
        return self.control.stop_requested

    def next_requests(self, room: int) -> list[tuple[Request, Tag]]:
        tagged: list[tuple[Request, Tag]] = []
        while not self.inbox.empty():
            message = self.inbox.get()
            if isinstance(message, GenerateCall):
                tagged += self._begin(message)
            elif call := self._calls.pop(message.id, None):
                self._aborted |= call.unanswered
        return tagged

    def next_aborts(self) -> Collection[int]:
        aborted = self._aborted
        self._aborted = set()
        return aborted

    def handle_result(self, result: Result, tag: Tag) -> None:
        call, index, prompt = tag
        answer = call.processor.answer(result, prompt)
        call.answers[index] = answer_value(call.processor.task, answer)
        call.errors[index] = answer.error
        call.unanswered.remove(result.id)
        self._reply_if_done(call)

    def after_poll(self, pool: WorkerPool) -> None:
        if pool.ready and not self._announced:
            self._announced = True
            self.send(SessionReady())

    def _processor(self, job: Job) -> Processor:
        return self.model.processor_for(as_its_kind(job, self.model.checkpoint))

    def _begin(self, message: GenerateCall) -> list[tuple[Request, Tag]]:
        """The call's requests, longest first. A prompt that cannot be asked has its error already."""
        n_prompts = len(message.prompts)
        try:
            check_sampling(message.job.named_tasks, self.pool.plan.backend)
            processor = self._processor(message.job)
        except BadInput as error:
            self.send(CallResult(message.id, (None,) * n_prompts, (str(error),) * n_prompts))
            return []
        call = _GenerateCall(message.id, processor, answers=[None] * n_prompts, errors=[None] * n_prompts)
        self._calls[call.id] = call
        seed = secrets.randbits(63)
        repeats: Counter[str] = Counter()
        tagged = []
        rows = [RowInput(dict.fromkeys(message.job.columns, text)) for text in message.prompts]
        for index, (text, prompt) in enumerate(zip(message.prompts, processor.prompts(rows), strict=True)):
            repeats[text] += 1
            if isinstance(prompt, BadPrompt):
                call.errors[index] = str(prompt)
                continue
            request = processor.request(next(self._ids), prompt, f"{repeats[text]}:{text}".encode(), seed)
            call.unanswered.add(request.id)
            tagged.append((request, (call, index, prompt)))
        self._reply_if_done(call)
        return sorted(tagged, key=lambda pair: -pair[0].num_prompt_tokens)

    def _reply_if_done(self, call: _GenerateCall) -> None:
        if not call.unanswered:
            del self._calls[call.id]
            self.send(CallResult(call.id, tuple(call.answers), tuple(call.errors)))
