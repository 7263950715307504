"""One node's part, as a Ray actor: it holds the GPUs that Ray grants, and runs an ordinary pool on them."""

import os
from dataclasses import dataclass, replace

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.commands import Conduct
from gpuplan.launcher.ipc.events import Event, WorkerStatus
from gpuplan.launcher.pool.executor import Here, Need
from gpuplan.launcher.pool.placement import live_hardware
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.request import Request, Result
from gpuplan.launcher.torchrun import own_environment
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.checkpoint import Checkpoint, find_checkpoint
from gpuplan.planner.plan import Limits, Placement, Plan

TURN_SECONDS = 0.2


@dataclass(frozen=True)
class News:
    results: tuple[Result, ...] = ()
    events: tuple[Event, ...] = ()
    returned: tuple[int, ...] = ()  # requests that it has no replica for now
    wanted: int = 0
    ready: bool = False
    new_tokens: int = 0
    statuses: tuple[WorkerStatus, ...] = ()
    peaks: tuple[tuple[Placement, int], ...] = ()


class Node:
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

    def survey(self, limits: Limits) -> Hardware:
        return self._named(snapshot(limits.devices, limits.least_devices))

    def start(self, need: Need, fingerprint: str, conduct: Conduct) -> Plan | GpuplanError:
        try:
            if (checkpoint := _found_here(need.checkpoint)).fingerprint() != fingerprint:
                raise GpuplanError(f"its copy of {checkpoint.name} differs from the one that the run began with.")
            here = Here(lambda: self._named(live_hardware(need.limits)))
            launch = here.prepare(replace(need, checkpoint=checkpoint), False, lambda _: None)
            self.pool = launch.start(conduct, self._events.append)
        except GpuplanError as error:
            return error
        return launch.plan

    def turn(self, requests: list[Request], rows_left: int | None) -> News | GpuplanError:
        pool = self.pool
        pool.submit(requests)
        pool.rows_left = rows_left
        try:
            results = pool.poll(TURN_SECONDS)
        except GpuplanError as error:
            pool.close()
            return error
        returned = () if pool.replicas else tuple(pool.backlog.drain())
        wanted = sum(replica.wanted for replica in pool.replicas) - len(pool.backlog)
        events = tuple(self._events)
        self._events.clear()
        return News(tuple(results), events, returned, max(0, wanted), pool.ready, pool.new_tokens, pool.statuses())

    def close(self) -> News:
        return News(tuple(self.pool.close()), new_tokens=self.pool.new_tokens, peaks=tuple(self.pool.peaks.values()))

    def _named(self, hardware: Hardware) -> Hardware:
        return replace(hardware, devices=tuple(replace(device, node=self.name) for device in hardware.devices))


def _found_here(checkpoint: Checkpoint) -> Checkpoint:
    """A Hub model at the same commit, in this node's cache; a folder at the same path."""
    source = checkpoint.name if checkpoint.commit else str(checkpoint.folder)
    found = find_checkpoint(source, checkpoint.commit or "main", checkpoint.trust_remote_code)
    return replace(found, name=checkpoint.name, adapter=checkpoint.adapter and _found_here(checkpoint.adapter))
