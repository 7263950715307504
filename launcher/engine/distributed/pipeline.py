"""One process's part in a replica: take hidden states in, run its stage, and pass them on."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.engine.cuda_graphs import DecodeGraphs
from gpuplan.launcher.engine.distributed.communicator import Communicator
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import GRAPHS, FastPathStatus


@dataclass(frozen=True)
class Allocate:
    """Replace the KV cache with an empty one."""

    num_slots: int


RankCommand = Allocate | ForwardBatch  # from the driver rank to its followers


@dataclass
class Rank:
    """A model runner, with its links to the replica's other ranks.

    The driver rank schedules and samples, and the others follow. Every rank runs the same commands in the same
    order, which is all that keeps them in step.
    """

    runner: ModelRunner
    _: KW_ONLY
    communicator: Communicator | None = None  # None: it is the only rank
    followers: Sequence[Callable[[RankCommand], None]] = ()  # on the driver: what sends to each other rank
    num_stages: int = 1
    graphs: DecodeGraphs | None = None
    report: Callable[[FastPathStatus], None] = lambda _: None

    def broadcast(self, command: RankCommand) -> None:
        for send in self.followers:
            send(command)

    def allocate(self, num_slots: int, max_num_seqs: int = 0) -> None:
        """Replace the KV cache, here and on the followers."""
        self.broadcast(Allocate(num_slots))
        if self.graphs:
            self.graphs.reset(max_num_seqs)
        self.runner.allocate_kv_cache(num_slots)

    def run(self, batch: ForwardBatch) -> Tensor:
        """Run this rank's stage. On the last stage, the result is the logits."""
        logits = self._replay(batch)
        if logits is not None:
            return logits
        runner = self.runner
        hidden = None
        if self.communicator and not runner.is_first_stage:
            hidden = self.communicator.receive((1, len(batch.tokens), runner.shape.hidden_size), runner.dtype)
        output = runner.forward(batch, hidden)
        if self.communicator and not runner.is_last_stage:
            self.communicator.send(output.to(runner.dtype))
        return output

    def _replay(self, batch: ForwardBatch) -> Tensor | None:
        """Logits from a CUDA graph, if one takes the batch. A failure turns graphs off for good."""
        try:
            return self.graphs.run(batch) if self.graphs else None
        except RuntimeError as error:  # such as no memory for a larger graph
            self.graphs = None
            self.report(FastPathStatus(GRAPHS, False, first_line(error)))
            return None
