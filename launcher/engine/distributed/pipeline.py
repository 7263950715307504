"""One process's part in a replica: take hidden states in, run its stage, and pass them on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.engine.cuda_graphs import DecodeGraphs
from gpuplan.launcher.engine.distributed.communicator import Communicator
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import GRAPHS, FastPathStatus


@dataclass(frozen=True)
class Allocate:
    kv_tokens: int


@dataclass
class Rank:
    stage: ModelRunner
    links: Communicator | None = None
    followers: Sequence[Callable[[object], None]] = ()  # how the driver tells each other rank
    stages: int = 1
    graphs: DecodeGraphs | None = None
    report: Callable[[FastPathStatus], None] = lambda _: None

    def announce(self, order: object) -> None:
        """Every rank gets the same orders in the same sequence, which is all that keeps them in step."""
        for tell in self.followers:
            tell(order)

    def allocate(self, kv_tokens: int, sequences: int = 0) -> None:
        self.announce(Allocate(kv_tokens))
        if self.graphs:
            self.graphs.reset(sequences)
        self.stage.allocate(kv_tokens)

    def run(self, step: ForwardBatch) -> Tensor:
        if (logits := self._replayed(step)) is not None:
            return logits
        stage, hidden = self.stage, None
        if self.links and not stage.first:
            hidden = self.links.receive((1, len(step.tokens), stage.shape.hidden_size), stage.dtype)
        output = stage.forward(step, hidden)
        if self.links and not stage.last:
            self.links.send(output.to(stage.dtype))
        return output

    def _replayed(self, step: ForwardBatch) -> Tensor | None:
        try:
            return self.graphs.run(step) if self.graphs else None
        except RuntimeError as error:  # such as no memory for a larger graph
            self.graphs = None
            self.report(FastPathStatus(GRAPHS, False, first_line(error)))
            return None
