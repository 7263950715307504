"""One node's part, as a Ray actor: it holds the GPUs that Ray grants, and runs an ordinary pool on them."""

import os
from dataclasses import dataclass, replace

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Event, WorkerStatus
from gpuplan.launcher.pool.executor import DeploymentSpec, LocalExecutor
from gpuplan.launcher.pool.placement import live_hardware
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.request import Request, Result
from gpuplan.launcher.torchrun import own_environment
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.checkpoint import Checkpoint, find_checkpoint
from gpuplan.planner.plan import Constraints, Placement, Plan

TURN_SECONDS = 0.2


@dataclass(frozen=True)
class NodeUpdate:
    results: tuple[Result, ...] = ()
    events: tuple[Event, ...] = ()
    returned: tuple[int, ...] = ()  # requests that it has no replica for now
    wanted: int = 0
    ready: bool = False
    new_tokens: int = 0
    statuses: tuple[WorkerStatus, ...] = ()
    peaks: tuple[tuple[Placement, int], ...] = ()


class NodeActor:
    """Errors are returned, not raised, as Ray would wrap them in a traceback."""

    pool: Pool

    def __init__(self, name: str) -> None:
        import ray

        self.name = name
        self._events: list[Event] = []
        environment = own_environment() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))  # a cluster may tell Ray not to
        os.environ.clear()
        os.environ.update(environment)

    def survey(self, constraints: Constraints) -> Hardware:
        return self._named(snapshot(constraints.devices, constraints.min_devices))

    def start(self, need: DeploymentSpec, fingerprint: str, pool_config: PoolConfig) -> Plan | GpuplanError:
        try:
            if (checkpoint := _found_here(need.checkpoint)).fingerprint() != fingerprint:
                raise GpuplanError(f"its copy of {checkpoint.name} differs from the one that the run began with.")
            here = LocalExecutor(lambda: self._named(live_hardware(need.constraints)))
            launch = here.prepare(replace(need, checkpoint=checkpoint), False, lambda _: None)
            self.pool = launch.start(pool_config, self._events.append)
        except GpuplanError as error:
            return error
        return launch.plan

    def turn(self, requests: list[Request], rows_left: int | None) -> NodeUpdate | GpuplanError:
        pool = self.pool
        pool.submit(requests)
        pool.rows_left = rows_left
        try:
            results = pool.poll(TURN_SECONDS)
        except GpuplanError as error:
            pool.close()
            return error
        returned = () if pool.replicas else tuple(pool.queue.drain())
        wanted = sum(replica.wanted for replica in pool.replicas) - len(pool.queue)
        events = tuple(self._events)
        self._events.clear()
        return NodeUpdate(
            tuple(results), events, returned, max(0, wanted), pool.ready, pool.new_tokens, pool.statuses()
        )

    def close(self) -> NodeUpdate:
        return NodeUpdate(
            tuple(self.pool.close()), new_tokens=self.pool.new_tokens, peaks=tuple(self.pool.peaks.values())
        )

    def _named(self, hardware: Hardware) -> Hardware:
        return replace(hardware, devices=tuple(replace(device, node=self.name) for device in hardware.devices))


def _found_here(checkpoint: Checkpoint) -> Checkpoint:
    """A Hub model at the same commit, in this node's cache; a folder at the same path."""
    source = checkpoint.name if checkpoint.commit else str(checkpoint.folder)
    found = find_checkpoint(source, checkpoint.commit or "main", checkpoint.trust_remote_code)
    return replace(found, name=checkpoint.name, adapter=checkpoint.adapter and _found_here(checkpoint.adapter))
