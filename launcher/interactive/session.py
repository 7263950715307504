"""A model that stays loaded, and answers call after call."""

import contextlib
import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from queue import SimpleQueue

from gpuplan.errors import INTERRUPTED, BadInput, BadPrompt, GpuplanError
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.job import Job
from gpuplan.launcher.frontend.assumed_prompts import loaded_prompts
from gpuplan.launcher.frontend.deployments import only_model
from gpuplan.launcher.frontend.kinds import answer_value, as_its_kind, new_processor
from gpuplan.launcher.frontend.pieces import PiecewiseProcessor
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.frontend.sampling_checks import check_sampling
from gpuplan.launcher.interactive.lending import LendingExecutor, LentPool, folders_of
from gpuplan.launcher.ipc.commands import AbortCall, Call, CallResult, GenerateCall, SessionConfig, TableCall
from gpuplan.launcher.ipc.events import Event, Failed, Notice, SessionReady
from gpuplan.launcher.offline.preflight import read_input
from gpuplan.launcher.offline.runner import OfflineRunner
from gpuplan.launcher.pool.driver import PoolDriver, RequestSource
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.request import Request, Result
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl, Stopped
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.fingerprint import fingerprint


@dataclass
class _GenerateCall:
    """One `generate()` of the client's."""

    message: GenerateCall
    seed: int
    answers: list[object]
    errors: list[str | None]
    unanswered: set[int] = field(default_factory=set)  # request ids
    to_redo: set[int] = field(default_factory=set)  # the prompts whose answers opened with unannounced thinking


Tag = tuple[_GenerateCall, int, Processor, Prompt]  # with the prompt's index in the call


class Session(RequestSource[Tag]):
    """Owns the pool, on the supervisor's main thread. The client's calls come through `inbox`."""

    def __init__(
        self,
        config: SessionConfig,
        executor: LocalExecutor,
        inbox: SimpleQueue[Call],
        control: RunControl,
        send: Callable[[Event | CallResult], None],
    ) -> None:
        self.inbox = inbox
        self.control = control
        self.send = send
        job_model = only_model(config.job, config.constraints)
        self.model = job_model.info
        processor = self._processor(config.job)  # a bad tokenizer or template shows before the load
        for note in processor.notes:
            send(Notice(note))
        for warning in processor.warnings:
            send(Notice(warning, warning=True))
        self._ids = itertools.count()
        self._calls: dict[int, _GenerateCall] = {}
        self._aborted: set[int] = set()
        self._announced = False
        self._executor = executor
        self._table: TableCall | None = None  # that is to run next, or is running

        self._deployment = deployment = job_model.deployment(loaded_prompts(job_model, config.input_tokens))
        self.pool = executor.prepare(deployment, config.pool_config.wait, send).start(config.pool_config, send)
        self._fingerprint = fingerprint(self.model.checkpoint)  # of what is loaded; its folder may be saved over

    def serve(self) -> None:
        """Answer calls until the client leaves."""
        driver = PoolDriver(self.pool, self)
        with self.control.deferred(), contextlib.closing(driver):
            while not self.control.stop_requested:
                driver.run()
                if self._table:
                    self.send(self._run_table(self._table))
                    self._table = None

    @property
    def finished(self) -> bool:
        return self.control.stop_requested or self._table is not None

    def next_requests(self, room: int) -> list[tuple[Request, Tag]]:
        tagged: list[tuple[Request, Tag]] = []
        for redone in [call for call in self._calls.values() if call.to_redo]:
            indices, redone.to_redo = redone.to_redo, set()
            tagged += self._requests(redone, self._processor(redone.message.job), indices)
        while not (self.inbox.empty() or self._table):
            message = self.inbox.get()
            if isinstance(message, GenerateCall):
                tagged += self._begin(message)
            elif isinstance(message, TableCall):
                self._table = message
            elif call := self._calls.pop(message.id, None):
                self._aborted |= call.unanswered
        return tagged

    def next_aborts(self) -> Collection[int]:
        aborted = self._aborted
        self._aborted = set()
        return aborted

    def handle_result(self, result: Result, tag: Tag) -> None:
        call, index, processor, prompt = tag
        call.unanswered.remove(result.id)
        if processor.shows_thinking(result, prompt):
            self.model.thinks = True
            call.to_redo.add(index)
            return
        answer = processor.answer(result, prompt)
        call.answers[index] = answer_value(processor.task, answer)
        call.errors[index] = answer.error
        self._reply_if_done(call)

    def after_poll(self, pool: WorkerPool) -> None:
        if pool.ready and not self._announced:
            self._announced = True
            self.send(SessionReady())

    def _run_table(self, call: TableCall) -> Event:
        """Run it to its last event. Whatever becomes of it, the model stays loaded."""
        control = RunControl()

        def notice_a_stop() -> None:
            # The client waits for this call, so it can have sent nothing but its abort.
            is_aborted = not self.inbox.empty() and self.inbox.get() == AbortCall(call.id)
            control.stop_requested |= is_aborted or self.control.stop_requested

        executor = LendingExecutor(self._executor, self._deployment, LentPool(self.pool, self._ids, notice_a_stop))

        def emit(event: Event) -> None:
            notice_a_stop()  # for steps that use another pool, or none
            self.send(event)

        try:
            row_store = read_input(call.config)
            with contextlib.closing(RunDir(call.config.folder)) as run_dir:
                runner = OfflineRunner(
                    call.config, row_store, run_dir, executor, control, emit, fingerprint_of=self._fingerprint_of
                )
                return runner.run()
        except Stopped:
            return Failed("stopped before any row was begun.", INTERRUPTED)
        except GpuplanError as error:
            return Failed(str(error), error.exit_status)

    def _fingerprint_of(self, checkpoint: Checkpoint, pinned: str | None) -> str:
        """For the loaded model, that of its weights as they were loaded."""
        is_saved_over = folders_of(checkpoint) == folders_of(self.model.checkpoint) and (
            fingerprint(checkpoint) != self._fingerprint
        )
        return self._fingerprint if is_saved_over else fingerprint(checkpoint, pinned)

    def _processor(self, job: Job) -> Processor:
        return new_processor(ProcessorArgs(self.model, as_its_kind(job, self.model.checkpoint)))

    def _begin(self, message: GenerateCall) -> list[tuple[Request, Tag]]:
        """The call's requests, longest first. A prompt that cannot be asked has its error already."""
        n_prompts = len(message.prompts)
        try:
            check_sampling(message.job.named_tasks, self.pool.plan.backend)
            processor = self._processor(message.job)
            if isinstance(processor, PiecewiseProcessor) or self.model.shape.media:
                raise BadInput("chunks, `labels`, tags, images and sound need run()")
        except BadInput as error:
            self.send(CallResult(message.id, (None,) * n_prompts, (str(error),) * n_prompts))
            return []
        call = _GenerateCall(message, secrets.randbits(63), answers=[None] * n_prompts, errors=[None] * n_prompts)
        self._calls[message.id] = call
        return self._requests(call, processor, range(n_prompts))

    def _requests(
        self, call: _GenerateCall, processor: Processor, wanted: Collection[int]
    ) -> list[tuple[Request, Tag]]:
        """The requests for the call's prompts of these indices."""
        message = call.message
        repeats: Counter[str] = Counter()
        identities = {}
        for index, text in enumerate(message.prompts):
            repeats[text] += 1
            if index in wanted:
                identities[index] = f"{repeats[text]}:{text}".encode()
        rows = [RowInput(dict.fromkeys(message.job.columns, message.prompts[index])) for index in identities]
        tagged: list[tuple[Request, Tag]] = []
        for (index, identity), prompt in zip(identities.items(), processor.prompts(rows), strict=True):
            if isinstance(prompt, BadPrompt):
                call.errors[index] = str(prompt)
                continue
            request = processor.request(next(self._ids), prompt, identity, call.seed)
            call.unanswered.add(request.id)
            tagged.append((request, (call, index, processor, prompt)))
        self._reply_if_done(call)
        return sorted(tagged, key=lambda pair: -pair[0].num_prompt_tokens)

    def _reply_if_done(self, call: _GenerateCall) -> None:
        if not call.unanswered and not call.to_redo:
            del self._calls[call.message.id]
            self.send(CallResult(call.message.id, tuple(call.answers), tuple(call.errors)))
