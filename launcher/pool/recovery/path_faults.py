"""Decide which fast paths to give up after a worker has faulted or hung."""

from collections.abc import Collection
from dataclasses import dataclass

from gpuplan.launcher.ipc.messages import Fault
from gpuplan.planner.fast_paths import FAST_PATHS, GROUPS

# Outside a trial nothing says which path is at fault, so they go a group at a time, the cheapest to lose first.
DROP_ORDER = (GROUPS["graphs"], GROUPS["triton"], frozenset(FAST_PATHS))


@dataclass(frozen=True)
class DroppedPaths:
    paths: frozenset[str]  # with those that would take their place
    suspects: frozenset[str]  # those of them that the worker was using, or trying
    in_own_trial: bool  # so they are known to be at fault, and later runs leave them out too


def paths_to_drop(fault: Fault, in_use: Collection[str]) -> DroppedPaths | None:
    """Choose what the next worker does without. None if no fast path can be the cause.

    Running out of memory, a bad link and a signal from outside are no fault of a path's.
    """
    if fault.kind not in ("kernel", "hang"):
        return None
    if fault.trial:
        tried = frozenset({fault.trial})
        return DroppedPaths(paths=tried, suspects=tried, in_own_trial=True)
    for group in DROP_ORDER:
        if suspects := group.intersection(in_use):
            return DroppedPaths(paths=group, suspects=suspects, in_own_trial=False)
    return None
