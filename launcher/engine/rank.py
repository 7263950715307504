"""One process's part in a replica: take hidden states in, run its stage, and pass them on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gpuplan.launcher.engine.links import Links
from gpuplan.launcher.engine.stage import Stage
from gpuplan.launcher.engine.step import Step


@dataclass(frozen=True)
class Allocate:
    kv_tokens: int


@dataclass
class Rank:
    stage: Stage
    links: Links | None = None
    followers: Sequence[Callable[[object], None]] = ()  # how the driver tells each other rank
    stages: int = 1

    def announce(self, order: object) -> None:
        """Every rank gets the same orders in the same sequence, which is all that keeps them in step."""
        for tell in self.followers:
            tell(order)

    def allocate(self, kv_tokens: int) -> None:
        self.announce(Allocate(kv_tokens))
        self.stage.allocate(kv_tokens)

    def run(self, step: Step) -> Tensor:
        stage, hidden = self.stage, None
        if self.links and not stage.first:
            hidden = self.links.receive((1, len(step.tokens), stage.shape.hidden_size), stage.dtype)
        output = stage.forward(step, hidden)
        if self.links and not stage.last:
            self.links.send(output.to(stage.dtype))
        return output
