"""The supervisor's side of a front end, which runs in the supervisor itself or in a process of its own."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

from gpuplan.launcher.frontend.deployments import JobModel
from gpuplan.launcher.frontend.kinds import new_processor
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.ipc.channel import Channel, Closed
from gpuplan.launcher.offline.feeding.front_end import Ask, FrontEnd, Reply
from gpuplan.launcher.request import Result
from gpuplan.launcher.run_dir import keep_working_folder
from gpuplan.launcher.worker.main import die_with
from gpuplan.log import configure_logging

logger = logging.getLogger(__name__)

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
Message = Ask | list[Result]
# Takes a front end's reply to its oldest message that has none, and the seconds that it took.
Deliver = Callable[["Handle", Reply | Closed, float], None]


class PackedModel(NamedTuple):
    """What a process makes its processors from. It has the tokenizer itself, whose files may have changed since."""

    tasks: bytes  # pickled `ProcessorArgs`, by their index in the job
    may_need_torch: bool

    @classmethod
    def of(cls, model: JobModel) -> "PackedModel":
        info = replace(model.info)
        if "tokenizer" in vars(model.info):
            info.tokenizer = model.info.tokenizer
        tasks = {index: replace(args, model=info) for index, args in model.tasks.items()}
        return cls(pickle.dumps(tasks), bool(info.shape.tower or info.shape.media or info.checkpoint.trust_remote_code))


class Handle(ABC):
    """Messages get their replies in order."""

    def __init__(self) -> None:
        self.is_ready = False
        self.has_pieces = False  # as of its last reply
        self.awaited: deque[Message] = deque()
        self.results: list[Result] = []  # that it has yet to be sent

    @property
    def num_asks(self) -> int:
        return sum(isinstance(message, Ask) for message in self.awaited)

    @abstractmethod
    def send(self, message: Message) -> None: ...

    def close(self) -> None:  # noqa: B027
        """End its process, if it has one."""


class OwnHandle(Handle):
    """It has delivered the reply by the time that `send` returns."""

    def __init__(self, processors: Mapping[int, Processor], seed: int, deliver: Deliver) -> None:
        super().__init__()
        self.is_ready = True
        self.busy_seconds = 0.0
        self._front_end = FrontEnd(processors, seed, first_request_id=0)
        self._deliver = deliver

    def send(self, message: Message) -> None:
        self.awaited.append(message)
        reply, seconds = _timed(self._front_end, message)
        self.busy_seconds += seconds
        self._deliver(self, reply, seconds)


class ProcessHandle(Handle):
    """Replies are delivered on a thread. The first answers no message, and says that the process is ready."""

    def __init__(self, model: PackedModel, seed: int, first_request_id: int, deliver: Deliver) -> None:
        super().__init__()
        keep_working_folder()
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(theirs, os.getpid()), daemon=True)
        self._process.start()
        theirs.close()
        self._channel: Channel[object, tuple[Reply, float]] = Channel(
            ours, lambda got: deliver(self, got, 0.0) if isinstance(got, Closed) else deliver(self, *got)
        )
        self._channel.send((model, seed, first_request_id))

    def send(self, message: Message) -> None:
        self.awaited.append(message)
        self._channel.send(message)

    def close(self) -> None:
        self._process.kill()
        self._process.join(5)


def _timed(front_end: FrontEnd, message: Message) -> tuple[Reply, float]:
    started = time.perf_counter()
    return front_end.handle(message), time.perf_counter() - started


def _main(connection: Connection, supervisor_pid: int) -> None:
    """A front end's process. If it fails, the supervisor does its rows, and so meets the same error."""
    die_with(supervisor_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_logging()
    os.environ.update(_ENVIRONMENT)
    try:
        gc.disable()  # the imports make millions of objects and no garbage
        model, seed, first_request_id = connection.recv()
        if not model.may_need_torch:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # most of its start, and of its memory
        tasks = pickle.loads(model.tasks)
        front_end = FrontEnd({index: new_processor(args) for index, args in tasks.items()}, seed, first_request_id)
        gc.freeze()
        gc.enable()
        inbox: SimpleQueue[Message | Closed] = SimpleQueue()
        channel: Channel[tuple[Reply, float], Message] = Channel(connection, inbox.put)
        channel.send((Reply(), 0.0))
        while not isinstance(message := inbox.get(), Closed):
            channel.send(_timed(front_end, message))
    except Exception:
        logger.debug("a front end has failed", exc_info=True)
    os._exit(0)
