"""Copies between the host and a device that do not make the host wait for the device's queue."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """The array as a tensor on the device. On a CPU the two share their memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # the driver may hold a copy from pageable memory until the stream is idle
    return tensor.to(device, non_blocking=True)


class Download:
    """A tensor on its way to the host. Work that is queued later does not delay it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> list:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()
