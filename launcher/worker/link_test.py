"""Open and test the links between a replica's devices, before any weights are loaded."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations

import torch

from gpuplan.errors import first_line
from gpuplan.launcher.engine.distributed.communicator import Communicator, DistCommunicator, HostCommunicator, LinkFault
from gpuplan.launcher.engine.distributed.peer_copies import check_copy
from gpuplan.launcher.engine.faults import is_out_of_memory
from gpuplan.launcher.ipc.channel import WorkerPipes
from gpuplan.launcher.ipc.messages import Assignment


def open_communicator(
    assignment: Assignment, rank: int, devices: Sequence[torch.device], pipes: WorkerPipes, on_hang: Callable[[], None]
) -> Communicator | None:
    """This rank's tested communicator, or None if it is the only rank. Raises `LinkFault` on a corrupted pattern.

    `on_hang` is called, on another thread, if the test takes longer than the assignment allows.
    """
    through_host = assignment.route == "host"
    if assignment.ranks == 1:
        # Every direction is used: inputs and masks go from the first card to all, and logits come back.
        with _deadline(assignment.link_seconds, on_hang):
            for source, target in permutations(dict.fromkeys(devices), 2):
                check_copy(source, target, through_host)
        return None

    position = (rank, assignment.ranks, assignment.replica.tensor, devices[0])
    if through_host:
        communicator: Communicator = HostCommunicator(*position, pipes.tensors)
        communicator.test()
        return communicator
    backend = "nccl" if assignment.uses_nccl else "gloo"
    communicator = DistCommunicator(*position, backend, f"{assignment.folder}/rendezvous")
    with _deadline(assignment.link_seconds, on_hang):
        communicator.test()
    return communicator


@contextmanager
def _deadline(seconds: float, on_hang: Callable[[], None]) -> Iterator[None]:
    """Time a link test, and report the transport's errors as the link's."""
    alarm = threading.Timer(seconds, on_hang)
    alarm.start()
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or "by peer" in str(error):  # not the link's fault
            raise
        raise LinkFault(f"the link test failed ({first_line(error)})") from error
    finally:
        alarm.cancel()
