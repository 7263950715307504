"""One process's part in a replica: take hidden states in, run its stage, and pass them on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.engine.cuda_graphs import DecodeGraphs
from gpuplan.launcher.engine.distributed.communicator import Communicator
from gpuplan.launcher.engine.faults import check_device, is_out_of_memory
from gpuplan.launcher.engine.forward_batch import ForwardBatch, fill_placeholders
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.sampling.draw import PORTABLE_DRAW, Draw
from gpuplan.launcher.ipc.messages import FastPathStatus, Rebudget
from gpuplan.planner.fast_paths import GRAPHS

RankCommand = CacheSize | ForwardBatch | Rebudget  # from the driver rank to its followers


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
    draw: Draw = PORTABLE_DRAW  # with which the driver samples
    can_overlap: bool = False  # a step may be queued before the last one's tokens have reached the host
    report: Callable[[FastPathStatus], None] = lambda _: None

    def broadcast(self, command: RankCommand) -> None:
        for send in self.followers:
            send(command)

    def allocate(self, command: CacheSize) -> None:
        """Replace the KV cache, here and on the followers."""
        self.broadcast(command)
        if self.graphs:
            self.graphs.reset(math.ceil(command.max_num_seqs / self.num_stages))
        self.runner.allocate_kv_cache(command)

    def free_cache(self) -> None:
        """Free this rank's KV cache, and first the graphs that hold its addresses. `allocate` must come next."""
        if self.graphs:
            self.graphs.reset(self.graphs.max_num_seqs)
        self.runner.kv_cache.free()

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Tensor:
        """Queue this rank's stage on its device. On the last stage, the result is the logits.

        `sampled` holds the tokens for the batch's placeholders. Only the driver has them.
        """
        runner = self.runner
        packed = runner.upload(batch)
        if batch.has_placeholders:
            self._fill_placeholders(packed[0], sampled)
        hidden = None
        if self.communicator and not runner.is_first_stage:
            hidden = self.communicator.receive((1, len(batch.tokens), runner.shape.hidden_size), runner.dtype)
        replayed = self._replay(batch, packed, hidden)
        output = runner.forward(batch, packed, hidden) if replayed is None else replayed
        if self.communicator and not runner.is_last_stage:
            # A send may outlast the next replay, which writes to the same buffer.
            self.communicator.send(output.to(runner.dtype, copy=replayed is not None))
        return output

    def _fill_placeholders(self, tokens: Tensor, sampled: Tensor | None) -> None:
        """Put in the previous step's tokens. Tensor ranks get them from the driver, as a sum with their own zeros."""
        if sampled is None:
            tokens.zero_()
        else:
            fill_placeholders(tokens, sampled)
        if self.communicator:
            tokens.copy_(self.communicator.all_reduce(tokens))

    def _replay(self, batch: ForwardBatch, packed: Tensor, hidden: Tensor | None) -> Tensor | None:
        """The result of a CUDA graph, if one takes the batch. A capture that fails turns graphs off for good."""
        try:
            return self.graphs.run(batch, packed, hidden) if self.graphs else None
        except RuntimeError as error:
            if is_out_of_memory(error):  # the engine makes room, and graphs go on
                raise
            check_device(self.runner.device)  # after an illegal address, running eagerly cannot save this process
            self.graphs = None
            self.report(FastPathStatus(GRAPHS, False, first_line(error)))
            return None
