"""How quickly the host can feed rows to the cards, however many those are. docs/benchmarks.md has the measurements."""

import math
from collections.abc import Sequence

from gpuplan.planner.hardware.types import Host
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Replica, Workload

FRONT_ENDS_A_REPLICA = 8
# Seconds of one core.
SUPERVISOR_ROW_SECONDS = 110e-6  # to read a row, pass it on and journal it, which no other process can do
FRONT_END_ROW_SECONDS = 50e-6
FRONT_END_TOKEN_SECONDS = 2e-6  # in the prompt or the answer
CHECKED_IMAGE_SECONDS = 5e-3  # a photograph in a prompt
DECODED_MEDIA_SECONDS = 18e-3  # a photograph for an image encoder; a window of sound is taken to cost as much


def max_front_ends(num_cores: int, num_replicas: int) -> int:
    """The most processes that tokenize and decode, the supervisor included."""
    return min(num_cores, FRONT_ENDS_A_REPLICA * num_replicas)


def fed_rows_per_second(shape: ModelShape, workload: Workload, host: Host | None, replicas: Sequence[Replica]) -> float:
    """The host's limit. A server has none, and nor has a run on the CPU, whose model takes nearly all of the time."""
    if workload.is_interactive or replicas[0].devices[0].kind != "cuda":
        return math.inf
    num_cores = host.num_cores if host and host.num_cores else FRONT_ENDS_A_REPLICA * len(replicas)
    tokens = workload.prompt_tokens + (workload.expected_new_tokens or workload.new_tokens)
    shared_seconds = FRONT_END_ROW_SECONDS + (
        DECODED_MEDIA_SECONDS if shape.media else tokens * FRONT_END_TOKEN_SECONDS
    )
    if workload.image_values:
        shared_seconds += CHECKED_IMAGE_SECONDS
    by_all = max_front_ends(num_cores, len(replicas)) / (SUPERVISOR_ROW_SECONDS + shared_seconds)
    return min(by_all, 1 / SUPERVISOR_ROW_SECONDS)
