"""The file in which a pool's replicas share the weights that they stream."""

import ctypes
import os
import tempfile

from gpuplan.planner.hardware.types import DeviceKind

MFD_CLOEXEC = 1


class HostCopy:
    """It has no name, so it goes with the last process that holds it, however that ends.

    For cards it is in memory, and beyond the limit of /dev/shm. For CPU devices, whose memory that is, it is on disk.
    """

    def __init__(self, kind: DeviceKind) -> None:
        if kind == "cuda":  # conda's Python has no `os.memfd_create`
            self._descriptor = ctypes.CDLL(None).memfd_create(b"gpuplan-weights", MFD_CLOEXEC)
        else:
            self._descriptor, name = tempfile.mkstemp(prefix="gpuplan-weights-")
            os.unlink(name)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)
