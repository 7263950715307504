"""Run a CPU's small forward passes two at a time, each on half of its cores.

The threads of one pass meet at a barrier after every operator, so whatever delays one delays them all.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

NUM_LANES = 2

Pass = TypeVar("Pass")
Output = TypeVar("Output")


def suits_lanes(model: Any) -> bool:
    """True for an unquantized model of transformers' own on SDPA, whose forward pass keeps no state."""
    return (
        model.device.type == "cpu"
        and torch.get_num_threads() % NUM_LANES == 0
        and model.config._attn_implementation == "sdpa"
        and all(type(module).__module__.startswith(("torch.", "transformers.")) for module in model.modules())
    )


class Lanes:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(NUM_LANES, "lane", _keep_to, (torch.get_num_threads() // NUM_LANES,))

    def map(self, run: Callable[[Pass], Output], passes: Sequence[Pass]) -> list[Output]:
        """Each pass's output. An error is raised only once no pass is running."""
        futures = [self._threads.submit(torch.inference_mode()(run), one) for one in passes]
        wait(futures)
        return [future.result() for future in futures]


def _keep_to(num_threads: int) -> None:
    torch.get_num_threads()  # torch sets a thread's count at its first use, which would undo the next line
    torch.set_num_threads(num_threads)
