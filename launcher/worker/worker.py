"""A worker from start to stop: test the links, load, warm up, then drive the engine or follow its driver."""

import gc
import os
import time
import traceback
from contextlib import nullcontext
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import torch
import transformers

from gpuplan.errors import GpuplanError, first_line
from gpuplan.job.tokenizer import load_tokenizer
from gpuplan.launcher.engine.backends.hf_generate import GenerateEngine
from gpuplan.launcher.engine.backends.native import NativeEngine
from gpuplan.launcher.engine.backends.pooling import PoolingEngine
from gpuplan.launcher.engine.backends.vllm import VllmEngine
from gpuplan.launcher.engine.base import Engine, is_out_of_memory
from gpuplan.launcher.engine.distributed.communicator import Communicator, LinkFault
from gpuplan.launcher.engine.distributed.peer_copies import CopiesThroughHost
from gpuplan.launcher.engine.distributed.pipeline import Allocate, Rank
from gpuplan.launcher.engine.distributed.sharding import join_ranks
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.hf.attention_interface import UnknownAttention
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc import messages
from gpuplan.launcher.ipc.channel import Channel, Closed, WorkerPipes
from gpuplan.launcher.ipc.messages import Assignment, Fault
from gpuplan.launcher.request import Result
from gpuplan.launcher.worker.link_test import tested_links
from gpuplan.launcher.worker.memory_budget import hold
from gpuplan.launcher.worker.model_loader import EncoderLoader, Loader
from gpuplan.launcher.worker.tuning import bound_memory, tune
from gpuplan.planner.cost.memory import SIZING

HEARTBEAT_SECONDS = 0.25


def run_worker(assignment: Assignment, rank: int, pipes: WorkerPipes) -> None:
    inbox: SimpleQueue[object] = SimpleQueue()
    supervisor: Channel[Any, Any] = Channel(pipes.supervisor, inbox.put)
    try:
        Worker(assignment, rank, pipes, supervisor, inbox).run()
    except Exception as error:
        fault = fault_of(error)
        if fault.kind in ("crash", "fatal"):
            traceback.print_exc()  # into the run's log
        supervisor.send(fault)
    supervisor.flush()


def fault_of(error: Exception) -> Fault:
    if isinstance(error, GpuplanError):
        return Fault("fatal", str(error), error.exit_status)
    if isinstance(error, UnknownAttention):
        return Fault("attention", str(error))
    if is_out_of_memory(error):
        return Fault("memory", first_line(error))
    if isinstance(error, LinkFault):
        return Fault("link", str(error))
    return Fault("crash", f"{type(error).__name__}: {first_line(error)}")


class Worker:
    def __init__(
        self, assignment: Assignment, rank: int, pipes: WorkerPipes, supervisor: Channel, inbox: SimpleQueue[object]
    ) -> None:
        self.assignment, self.rank, self.pipes, self.supervisor, self.inbox = (
            assignment,
            rank,
            pipes,
            supervisor,
            inbox,
        )
        self.engine: Engine[Any] | None = None
        self._spoke_at = 0.0
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if not assignment.backend.manages_memory:
            self.loader = (EncoderLoader if assignment.shape.encoder_only else Loader)(assignment, rank)
        checkpoint = assignment.checkpoint
        self.drives = rank == assignment.driver
        self.tokenizer: Any = (
            load_tokenizer(checkpoint.tokenizer_folder, checkpoint.trust_remote_code) if self.drives else None
        )
        # Before the hold is taken: these threads' stacks belong to the idle runtime.
        self.orders: list[Channel[Any, Any]] = [
            Channel(wire, inbox.put if not self.drives else lambda _: None) for wire in pipes.commands.values()
        ]
        gc.freeze()
        gc.enable()
        self.hold = hold(assignment, rank)
        self.scratch_bytes = SIZING[self.hold.devices[0].type].scratch_bytes

    def run(self) -> None:
        if self.assignment.backend.manages_memory:
            return self._drive(VllmEngine(self.assignment, self.tokenizer.decode, self.supervisor.send))
        links = tested_links(self.assignment, self.rank, self.hold.devices, self.pipes, self._link_hung)
        spread_over_bad_links = self.assignment.route == "host" and len(set(self.hold.devices)) > 1
        with CopiesThroughHost() if spread_over_bad_links else nullcontext():
            model = self.loader.load(self.hold.devices, self._loading)
            bound_memory(model, self.assignment)
            if self.drives:
                self._drive(self._engine(model, links))
            else:
                self._follow(self._rank(model, links))

    def _engine(self, model: Any, links: Communicator | None) -> Engine[Any]:
        shape, workload, report = self.assignment.shape, self.assignment.workload, self.supervisor.send
        batch, oom_backoff, decode = self.assignment.replica.batch, self.assignment.oom_backoff, self.tokenizer.decode
        if shape.encoder_only:
            return PoolingEngine(model, batch, report, oom_backoff)
        if not self.assignment.backend.continuous_batching:
            recurrent = any(layer.state_width for layer in shape.layers)
            return GenerateEngine(
                model, batch, decode, report, self._finished, self.scratch_bytes, oom_backoff, recurrent
            )
        row_tokens = max(1, workload.prompt_tokens - workload.shared_tokens)
        return NativeEngine(self._rank(model, links), batch, decode, report, row_tokens, oom_backoff)

    def _link_hung(self) -> None:
        self.supervisor.send(
            Fault("link", f"a test pattern did not arrive within {self.assignment.link_seconds:.0f} s")
        )
        self.supervisor.flush()
        os._exit(1)

    def _rank(self, model: Any, links: Communicator | None) -> Rank:
        shape, replica = self.assignment.shape, self.assignment.replica
        if links and replica.tensor > 1:
            join_ranks(model, shape, links)
        stage = ModelRunner(model, shape, self.loader.layers, self.hold.devices[0], self.scratch_bytes, replica.tensor)
        followers = [channel.send for channel in self.orders] if self.drives else ()
        rank = Rank(stage, links, followers, replica.pipeline, report=self.supervisor.send)
        tune(rank, self.assignment, self.assignment.placements(self.rank)[0])
        return rank

    def _drive(self, engine: Engine[Any]) -> None:
        self.hold.loaded()
        self.engine = engine
        engine.add(engine.warm_up_request)
        while engine.held():
            engine.advance(raise_budget=self._raise_budget)
        engine.new_tokens = 0
        self._heartbeat(now=True)
        self.supervisor.send(messages.Ready())
        asked = False
        while True:
            if not asked and (wanted := engine.wanted()) > 0:
                self.supervisor.send(messages.Credit(wanted))
                asked = True
            if engine.held() and self.inbox.empty():
                self._finished(engine.advance(self.hold.check, self._raise_budget))
                continue
            match self.inbox.get():
                case messages.Work(requests):
                    asked = False
                    for request in requests:
                        engine.add(request)
                case messages.Cancel(ids):
                    engine.cancel(ids)
                    self._heartbeat(now=not engine.held())
                case messages.Rebatch(batch):
                    engine.rebatch(batch)
                case _:
                    return self._heartbeat(now=True)

    def _follow(self, rank: Rank) -> None:
        self.hold.loaded()
        while not isinstance(order := self.inbox.get(), messages.Stop | Closed):
            if isinstance(order, Allocate):
                rank.allocate(order.kv_tokens)
            elif isinstance(order, ForwardBatch):
                with torch.inference_mode():
                    rank.run(order)
            self.hold.check()
            self._heartbeat(now=isinstance(order, Allocate))
        self._heartbeat(now=True)

    def _raise_budget(self) -> bool:
        raised = self.hold.raise_budget()
        if raised:
            self.supervisor.send(raised)
        return raised is not None

    def _loading(self, done_bytes: int, total_bytes: int) -> None:
        if self._due(now=done_bytes == total_bytes):
            self.supervisor.send(messages.Loaded(done_bytes, total_bytes))

    def _finished(self, results: list[Result]) -> None:
        if results := [result for result in results if result.id != Engine.warm_up_request.id]:
            self.supervisor.send(messages.Done(tuple(results)))
        if self.engine and (partials := self.engine.partials()):
            self.supervisor.send(messages.Streamed(tuple(partials)))
        self._heartbeat(now=self.engine is not None and not self.engine.held())

    def _heartbeat(self, now: bool) -> None:
        if not self._due(now):
            return
        heartbeat = messages.Heartbeat(self.hold.peak_bytes(), reserved_bytes=self.hold.reserved_bytes())
        if self.engine is not None:
            sequences, kv_share = self.engine.usage()
            heartbeat = replace(
                heartbeat,
                new_tokens=self.engine.new_tokens,
                sequences=sequences,
                max_num_seqs=self.engine.batch.sequences,
                kv_share=kv_share,
            )
        self.supervisor.send(heartbeat)

    def _due(self, now: bool) -> bool:
        if not now and time.monotonic() < self._spoke_at + HEARTBEAT_SECONDS:
            return False
        self._spoke_at = time.monotonic()
        return True
