"""A worker from start to stop: test the links, load, warm up, then drive the engine or follow its driver."""

import gc
import logging
import os
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import torch
import transformers

from gpuplan.errors import GpuplanError, first_line
from gpuplan.job.decoding.grammar import vocabulary
from gpuplan.job.prompt.tokenizer import load_tokenizer
from gpuplan.job.prompt.vision import load_image_processor
from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.distributed.communicator import Communicator, LinkFault
from gpuplan.launcher.engine.distributed.peer_copies import CopiesThroughHost
from gpuplan.launcher.engine.distributed.pipeline import Rank, RankCommand
from gpuplan.launcher.engine.fast_paths.model_calls import observe_calls
from gpuplan.launcher.engine.fast_paths.race import Racer
from gpuplan.launcher.engine.fast_paths.select import enable_fast_paths, use_lean_kernels
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.faults import is_kernel_fault, is_out_of_memory
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.hf.sharding import add_collectives
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.proof import Proof
from gpuplan.launcher.ipc import messages
from gpuplan.launcher.ipc.channel import Channel, Closed, WorkerPipes
from gpuplan.launcher.ipc.messages import Assignment, Fault, FromWorker, ToWorker
from gpuplan.launcher.request import Result
from gpuplan.launcher.worker.engine_factory import EngineArgs, build_engine, engine_config
from gpuplan.launcher.worker.float16_trial import Float16Disagrees, Float16Trial
from gpuplan.launcher.worker.link_test import open_communicator
from gpuplan.launcher.worker.memory_budget import open_budget
from gpuplan.launcher.worker.model_loader import EncoderLoader, Loader
from gpuplan.planner.cost.sizing import SIZING
from gpuplan.planner.cost.step_log import StepLog
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25

Inbox = SimpleQueue[ToWorker | RankCommand | Closed]


def run_worker(assignment: Assignment, rank: int, pipes: WorkerPipes) -> None:
    """Run a worker until it is stopped. Any error goes to the supervisor as a `Fault`."""
    inbox: Inbox = SimpleQueue()
    supervisor: Channel[FromWorker, ToWorker] = Channel(pipes.supervisor, inbox.put)
    try:
        Worker(assignment, rank, pipes, supervisor, inbox).run()
    except Exception as error:
        fault = fault_of(error)
        if fault.kind in ("crash", "kernel", "fatal"):
            traceback.print_exc()  # into the run's log
        supervisor.send(fault)
    supervisor.flush()


def fault_of(error: Exception) -> Fault:
    if isinstance(error, GpuplanError):
        return Fault("fatal", str(error), error.exit_status)
    if isinstance(error, UnknownAttention):
        return Fault("attention", str(error))
    if isinstance(error, Float16Disagrees):
        return Fault("precision", str(error))
    if is_out_of_memory(error):
        return Fault("memory", first_line(error))
    if isinstance(error, LinkFault):
        return Fault("link", str(error))
    return Fault("kernel" if is_kernel_fault(error) else "crash", f"{type(error).__name__}: {first_line(error)}")


class Worker:
    """One rank of a replica. It owns its devices' memory budget, its part of the model and, on the driver, the engine.

    All of it runs on the process's main thread. The channels' threads only put messages into `inbox`.
    """

    def __init__(
        self,
        assignment: Assignment,
        rank: int,
        pipes: WorkerPipes,
        supervisor: Channel[FromWorker, ToWorker],
        inbox: Inbox,
    ) -> None:
        self.assignment = assignment
        self.rank = rank
        self.pipes = pipes
        self.supervisor = supervisor
        self.inbox = inbox
        self.config = engine_config(assignment, rank)
        self.is_driver = rank == assignment.driver
        self.engine: Engine[Any] | None = None
        self._reported_at = 0.0
        transformers.logging.disable_progress_bar()

        # Imports, the tokenizer and threads' stacks belong to the idle runtime, so they come before the budget.
        self.loader: Loader | None = None
        if not assignment.backend.manages_memory:
            loader_class = Loader if assignment.shape.generates else EncoderLoader
            self.loader = loader_class(assignment, rank)
        checkpoint = assignment.checkpoint
        self.tokenizer: Any = None
        if self.is_driver and not assignment.shape.media:
            self.tokenizer = load_tokenizer(checkpoint.tokenizer_folder, checkpoint.trust_remote_code)
            if assignment.workload.has_grammar:
                with suppress(ValueError):  # llguidance cannot read this tokenizer, so `check_grammar` lets none in
                    vocabulary(self.tokenizer)
        self.image_processor: Any = None
        if assignment.shape.reads_images:
            self.image_processor = load_image_processor(checkpoint.folder, checkpoint.trust_remote_code)
        self.rank_channels: list[Channel[RankCommand, RankCommand]] = [
            Channel(pipe, self._deliver_from_rank) for pipe in pipes.commands.values()
        ]
        gc.freeze()
        gc.enable()
        self.budget = open_budget(assignment, rank)
        self.scratch_bytes = SIZING[self.budget.devices[0].type].scratch_bytes
        racer = Racer(self.config.placements[0].device)
        self.trials = TrialRunner(
            self.budget.devices[0], self.config.fast_paths, supervisor.send_and_wait, self._raise_budget, racer
        )

    def run(self) -> None:
        if self.loader is None:  # the backend loads the model by itself
            self._drive(model=None, rank=None)
            return
        devices = self.budget.devices
        communicator = open_communicator(self.assignment, self.rank, devices, self.pipes, self._exit_on_link_hang)
        spread_over_bad_links = self.assignment.route == "host" and len(set(devices)) > 1
        with CopiesThroughHost() if spread_over_bad_links else nullcontext():
            started = time.monotonic()
            model = self._load(self.loader, devices)
            logger.debug(
                "rank %d loaded layers %s in %.1f s", self.rank, self.loader.layers, time.monotonic() - started
            )
            use_lean_kernels(model, self.config, self.trials)
            if self.loader.unused_tensors:
                self.supervisor.send(messages.UnusedTensors(tuple(self.loader.unused_tensors)))
            if self.loader.unpinned_bytes:
                self.supervisor.send(messages.Unpinned(self.loader.unpinned_bytes))
            if not self.assignment.backend.process_per_device:
                self._check_adapter(runner=None)
                self._drive(model, rank=None)
                return
            rank = self._build_rank(model, self.loader.layers, communicator)
            if self.is_driver:
                self._drive(model, rank)
            else:
                self._follow(rank)

    def _load(self, loader: Loader, devices: Sequence[torch.device]) -> Any:
        if not self.assignment.precision.on_trial:
            return loader.load(devices, self._report_loading)
        trial = Float16Trial(self.assignment, self.tokenizer, devices, self._report_loading)
        model = loader.load(devices, self._report_loading)
        trial.check(model)
        return model

    def _build_rank(self, model: Any, layers: range, communicator: Communicator | None) -> Rank:
        shape = self.assignment.shape
        replica = self.assignment.replica
        if communicator and replica.tensor > 1:
            add_collectives(model, shape, communicator)
        rank = Rank(
            ModelRunner(
                model,
                shape,
                layers,
                self.budget.devices[0],
                self.scratch_bytes,
                replica.tensor,
                self.assignment.precision.fp8_cache,
            ),
            communicator=communicator,
            followers=[channel.send for channel in self.rank_channels] if self.is_driver else (),
            num_stages=replica.pipeline,
            report=self.supervisor.send,
        )
        self._check_adapter(rank.runner)
        proof = Proof(rank.runner, self.assignment.precision) if shape.needs_proof else None
        calls = proof.observe_calls() if proof else observe_calls(rank.runner)
        enable_fast_paths(rank, self.config, calls, self.trials)
        if proof:
            proof.check()
        if self.image_processor:
            rank.runner.use_images(self.image_processor, self.assignment.workload.cached_image_tokens)
        return rank

    def _check_adapter(self, runner: ModelRunner | None) -> None:
        """Report an adapter that changes nothing here. Call it before any fast path changes the model."""
        if self.loader and self.loader.adapted:
            from gpuplan.launcher.worker.adapter_check import changes_anything

            if not changes_anything(self.loader.adapted, self.assignment.shape, runner):
                self.supervisor.send(messages.IdleAdapter())

    def _drive(self, model: Any, rank: Rank | None) -> None:
        """Build the engine and warm it up, then serve the supervisor."""
        engine = build_engine(
            EngineArgs(
                assignment=self.assignment,
                model=model,
                rank=rank,
                scratch_bytes=self.scratch_bytes,
                tokenizer=self.tokenizer,
                report=self.supervisor.send,
                on_results=self._send_results,
                image_processor=self.image_processor,
            )
        )
        self.budget.finish_loading()
        self.engine = engine
        engine.add_request(engine.warm_up_request)
        while engine.num_unfinished():
            engine.step_with_backoff(raise_budget=self._raise_budget)
        engine.num_generated_tokens = 0
        engine.step_log = StepLog()
        self._heartbeat(force=True)
        self.supervisor.send(messages.Ready())
        self._serve(engine, rank)
        self._heartbeat(force=True)

    def _serve(self, engine: Engine[Any], rank: Rank | None) -> None:
        """Step the engine whenever no message waits, until told to stop."""
        credit_outstanding = False
        while True:
            if not credit_outstanding and (num_wanted := engine.num_wanted()) > 0:
                self.supervisor.send(messages.Credit(num_wanted))
                credit_outstanding = True
            if engine.num_unfinished() and self.inbox.empty():
                self._send_results(engine.step_with_backoff(self.budget.check, self._raise_budget))
                continue
            match self.inbox.get():
                case messages.Work(requests):
                    credit_outstanding = False
                    if not engine.num_unfinished():
                        engine.step_log.restart_clock()
                    for request in requests:
                        engine.add_request(request)
                case messages.Cancel(ids):
                    engine.abort(ids)
                    self._heartbeat(force=not engine.num_unfinished())
                case messages.Rebatch(limits):
                    engine.rebatch(limits)
                case messages.Rebudget() as rebudget:
                    self._replace_cache(engine, rebudget, rank)
                case messages.Stop() | Closed():
                    return
                case unknown:
                    raise TypeError(f"the driver rank cannot handle a {type(unknown).__name__} message")

    def _follow(self, rank: Rank) -> None:
        """Run the driver rank's commands, until told to stop."""
        self.budget.finish_loading()
        while True:
            command = self.inbox.get()
            match command:
                case CacheSize():
                    rank.allocate(command)
                case ForwardBatch():
                    rank.run(command)
                case messages.Rebudget():
                    self._rebudget(command, rank)
                    self._heartbeat(force=True)
                    self.supervisor.send(messages.Rebudgeted())
                case messages.Stop() | Closed():
                    break
                case _:
                    raise TypeError(f"a follower rank cannot handle a {type(command).__name__} message")
            self.budget.check()
            self._heartbeat(force=isinstance(command, CacheSize))
        self._heartbeat(force=True)

    def _replace_cache(self, engine: Engine[Any], command: messages.Rebudget, rank: Rank | None) -> None:
        engine.rebatch(command.batch)
        engine.reset_cache()
        while engine.has_steps_in_flight:
            self._send_results(engine.step_with_backoff(raise_budget=self._raise_budget))
        self._rebudget(command, rank)
        if rank:  # allocate at once, even with no work, or others would take that memory for free
            self._send_results(engine.step_with_backoff(raise_budget=self._raise_budget))
        self._heartbeat(force=True)
        self.supervisor.send(messages.Rebudgeted())  # only now does what it holds stay as it is

    def _rebudget(self, command: messages.Rebudget, rank: Rank | None) -> None:
        """Give the KV cache's memory back, and take on the new budget."""
        if rank:
            rank.broadcast(command)
            rank.free_cache()
        self.budget.resize(command.budgets_bytes[self.rank : self.rank + len(self.budget.devices)])

    def _deliver_from_rank(self, command: RankCommand | Closed) -> None:
        if not self.is_driver:  # the driver gets only a follower's `Closed`, which the supervisor deals with
            self.inbox.put(command)

    def _exit_on_link_hang(self) -> None:
        seconds = self.assignment.link_seconds
        self.supervisor.send(Fault("link", f"a test pattern did not arrive within {seconds:.0f} s"))
        self.supervisor.flush()
        os._exit(1)

    def _raise_budget(self) -> bool:
        raised = self.budget.raise_budget()
        if raised:
            logger.debug("out of memory within the plan: %s", raised)
            self.supervisor.send(raised)
        return raised is not None

    def _report_loading(self, done_bytes: int, total_bytes: int) -> None:
        if self._should_report(force=done_bytes == total_bytes):
            self.supervisor.send(messages.Loaded(done_bytes, total_bytes))

    def _send_results(self, results: list[Result]) -> None:
        assert self.engine is not None
        results = [result for result in results if result.id != self.engine.warm_up_request.id]
        if results:
            self.supervisor.send(messages.Done(tuple(results)))
        partials = self.engine.partials()
        if partials:
            self.supervisor.send(messages.Streamed(tuple(partials)))
        self._heartbeat(force=not self.engine.num_unfinished())

    def _heartbeat(self, force: bool) -> None:
        if not self._should_report(force):
            return
        heartbeat = messages.Heartbeat(
            self.budget.peak_bytes(), reserved_bytes=self.budget.reserved_bytes(), held_bytes=self.budget.held_bytes()
        )
        if self.engine is not None:
            sequences, kv_share = self.engine.usage()
            heartbeat = replace(
                heartbeat,
                new_tokens=self.engine.num_generated_tokens,
                sequences=sequences,
                max_num_seqs=self.engine.limits.max_sequences,
                kv_share=kv_share,
                steps=self.engine.step_log.totals,
            )
        self.supervisor.send(heartbeat)

    def _should_report(self, force: bool) -> bool:
        """True at most once in `HEARTBEAT_SECONDS`, unless forced."""
        if not force and time.monotonic() < self._reported_at + HEARTBEAT_SECONDS:
            return False
        self._reported_at = time.monotonic()
        return True
