"""Asking Ray for nodes, and giving them back."""

import contextlib
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # there is no public view by node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpuplan.launcher.cluster.node_actor import NodeActor, NodeUpdate
from gpuplan.launcher.request import Request
from gpuplan.planner.hardware.detect import names_cpu
from gpuplan.planner.plan import Constraints

REST_SECONDS = 15  # before a node that was given back is asked for again
GRANT_SECONDS = 120  # another job may have taken the GPUs first
FAILURES_TO_EXCLUDE = 3
# An actor inherits its raylet's environment, not the command's.
HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HOME", "HF_HUB_CACHE", "TRANSFORMERS_CACHE")


@dataclass(eq=False)
class Member:
    """A node that this run holds."""

    id: str
    name: str
    actor: Any
    gpus: int
    call: Any  # the one under way
    deadline: float | None  # for its first reply
    running: bool = False
    in_flight: dict[int, Request] = field(default_factory=dict)
    update: NodeUpdate = field(default_factory=NodeUpdate)

    def reply(self) -> object | None:
        """The value or the error that the call has ended with. None while it is under way."""
        if not ray.wait([self.call], timeout=0)[0]:
            late = self.deadline and time.monotonic() > self.deadline
            return TimeoutError(f"Ray did not grant it within {GRANT_SECONDS} s") if late else None
        self.deadline = None
        try:
            return ray.get(self.call)
        except ray.exceptions.RayError as error:
            return error


class Membership:
    """The nodes that this run holds, and the record of those that it has given back."""

    def __init__(self, constraints: Constraints, wait: bool) -> None:
        self.members: list[Member] = []
        self._names: dict[str, str] = {}
        self._resting: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        has_gpus = "GPU" in ray.cluster_resources()
        awaits_gpus = bool(wait and constraints.max_gpus)  # as on a cluster that has scaled down to none
        self.on_gpus = not names_cpu(constraints.devices or "") and (has_gpus or awaits_gpus)
        self.num_missing_gpus = (constraints.max_gpus or 1) if self.on_gpus and not has_gpus else 0

    def acquire(self, constraints: Constraints) -> None:
        """Start an actor on each further node that has something free, and ask it for a snapshot."""
        free = available_resources_per_node()
        hub_settings = {name: os.environ[name] for name in HUB_VARIABLES if name in os.environ}
        for node in self._usable():
            id = node["NodeID"]
            has = free.get(id, {})
            if any(member.id == id for member in self.members) or time.monotonic() < self._resting.get(id, 0):
                continue
            allowed = (constraints.max_gpus or 2**31) - sum(member.gpus for member in self.members)
            gpus = min(int(has.get("GPU", 0)), allowed) if self.on_gpus else 0
            cpus = min(int(has.get("CPU", 0)), gpus or 2**31)
            granted = gpus if self.on_gpus else cpus
            if granted:
                place = NodeAffinitySchedulingStrategy(id, soft=False)
                remote: Any = ray.remote(NodeActor)
                actor = remote.options(num_gpus=gpus, num_cpus=cpus, scheduling_strategy=place).remote(
                    self._name(node), hub_settings
                )
                deadline = time.monotonic() + GRANT_SECONDS
                self.members.append(
                    Member(id, self._name(node), actor, gpus, actor.survey.remote(constraints), deadline)
                )

    def wait(self, seconds: float) -> None:
        """Wait until a member's call ends, for at most so long."""
        if self.members:
            ray.wait([member.call for member in self.members], timeout=seconds)
        else:
            time.sleep(seconds)

    def release(self, member: Member, rest: bool = True, failed: bool = False) -> None:
        """Kill the node's actor, and with it its workers. With `rest`, the node is left alone for a while."""
        self.members.remove(member)
        if rest:
            self._resting[member.id] = time.monotonic() + REST_SECONDS
        if failed:
            self._failures[member.id] += 1
        with contextlib.suppress(ray.exceptions.RayError):
            ray.kill(member.actor)

    def succeeded(self, member: Member) -> None:
        self._failures[member.id] = 0

    def exclude(self, member: Member) -> None:
        self._failures[member.id] = FAILURES_TO_EXCLUDE

    def exhausted(self) -> bool:
        """True if no node is left to try."""
        return not self.members and not self._usable()

    def _usable(self) -> list[dict[str, Any]]:
        return [
            node
            for node in ray.nodes()
            if node["Alive"]
            and self._failures[node["NodeID"]] < FAILURES_TO_EXCLUDE
            and node["Resources"].get("GPU" if self.on_gpus else "CPU", 0) >= 1
        ]

    def _name(self, node: dict[str, Any]) -> str:
        if (id := node["NodeID"]) not in self._names:
            host = node["NodeManagerHostname"].split(".")[0]
            self._names[id] = f"{host}-{id[:4]}" if host in self._names.values() else host
        return self._names[id]


def cause(error: BaseException) -> str:
    """The last line of a Ray error, whose message holds the remote traceback."""
    return "".join(str(error).strip().splitlines()[-1:])[:300] or type(error).__name__
