"""One node's part, as a Ray actor: it holds the GPUs that Ray grants, and runs an ordinary pool on them."""

import os
from dataclasses import dataclass, replace

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.frontend.deployments import DeploymentSpec
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Event, WorkerStatus
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.pool.interface import Demand
from gpuplan.launcher.pool.placement.live_hardware import live_hardware
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.request import Partial, Request, Result
from gpuplan.launcher.torchrun import own_environment
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.files.checkpoint import Checkpoint, find_checkpoint
from gpuplan.planner.model.files.fingerprint import fingerprint
from gpuplan.planner.plan import Constraints, Placement, Plan

POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class NodeUpdate:
    """A node's reply to a poll."""

    outputs: tuple[Partial | Result, ...] = ()
    events: tuple[Event, ...] = ()
    returned: tuple[int, ...] = ()  # ids of the requests that it has no replica for now
    credit: int = 0  # how many more requests it wants
    ready: bool = False
    new_tokens: int = 0
    statuses: tuple[WorkerStatus, ...] = ()
    peaks: tuple[tuple[Placement, int], ...] = ()


class NodeActor:
    """The far end of a `RayPool`, which calls `survey`, `start`, then `poll` again and again, and `close`.

    Errors are returned, not raised, as Ray would wrap them in a traceback.
    """

    def __init__(self, name: str, hub_settings: dict[str, str]) -> None:
        import ray

        self.name = name
        self._pool: Pool | None = None
        self._events: list[Event] = []
        environment = own_environment() | hub_settings | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))  # a cluster may tell Ray not to
        os.environ.clear()
        os.environ.update(environment)

    def survey(self, constraints: Constraints) -> Hardware:
        return self._named(snapshot(constraints.devices, constraints.min_devices))

    def start(self, deployment: DeploymentSpec, expected: str, config: PoolConfig) -> Plan | GpuplanError:
        config = replace(config, heeds_others=False, idle_seconds=None)  # Ray has granted its cards
        try:
            checkpoint = _found_here(deployment.checkpoint)
            if fingerprint(checkpoint) != expected:
                raise BadInput(f"its copy of {checkpoint.name} differs from the one that the run began with.")
            executor = LocalExecutor(lambda: self._named(live_hardware(deployment.constraints)), config)
            launch = executor.prepare(replace(deployment, checkpoint=checkpoint), False, lambda _: None)
            self._pool = launch.start(config, self._events.append)
        except GpuplanError as error:
            return error
        return launch.plan

    def poll(self, requests: list[Request], rows_left: int | None) -> NodeUpdate | GpuplanError:
        """Submit these requests, and poll the node's pool once."""
        pool = self._pool
        assert pool is not None
        pool.set_demand(Demand(rows_left=rows_left))
        pool.submit(requests)
        try:
            outputs = pool.poll(POLL_SECONDS)
        except GpuplanError as error:
            pool.close()
            return error
        returned = () if pool.replicas else tuple(pool.queue.drain())
        events = tuple(self._events)
        self._events.clear()
        return NodeUpdate(
            outputs=tuple(outputs),
            events=events,
            returned=returned,
            credit=max(0, sum(replica.credit for replica in pool.replicas) - len(pool.queue)),
            ready=pool.ready,
            new_tokens=pool.new_tokens,
            statuses=pool.statuses(),
        )

    def close(self) -> NodeUpdate:
        pool = self._pool
        assert pool is not None
        outputs = pool.close()
        return NodeUpdate(outputs=tuple(outputs), new_tokens=pool.new_tokens, peaks=tuple(pool.peaks.values()))

    def _named(self, hardware: Hardware) -> Hardware:
        return replace(hardware, devices=tuple(replace(device, node=self.name) for device in hardware.devices))


def _found_here(checkpoint: Checkpoint) -> Checkpoint:
    """This node's copy: a Hub model at the same commit in its own cache, or a folder at the same path."""
    source = checkpoint.name if checkpoint.commit else str(checkpoint.folder)
    found = find_checkpoint(source, checkpoint.commit or "main", checkpoint.trust_remote_code)
    adapter = checkpoint.adapter and _found_here(checkpoint.adapter)
    return replace(found, name=checkpoint.name, adapter=adapter, is_adapter=checkpoint.is_adapter)
