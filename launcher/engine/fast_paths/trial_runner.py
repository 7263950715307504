"""Run each fast path's trial under its name, so that the supervisor knows what a worker was trying if it dies."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from gpuplan.errors import first_line
from gpuplan.launcher.engine.fast_paths.race import Racer
from gpuplan.launcher.engine.faults import check_device, is_out_of_memory
from gpuplan.launcher.ipc.messages import FastPathStatus, Trying

# Turns its path on if it passes. None: the model has no use for the path.
Trial = Callable[[], FastPathStatus | None]


@dataclass(frozen=True)
class TrialRunner:
    device: torch.device
    allowed: frozenset[str]
    send: Callable[[Trying | FastPathStatus], None]  # it returns only once the message has left the process
    raise_budget: Callable[[], bool] = lambda: False
    racer: Racer = field(default_factory=Racer)

    def passes(self, path: str, trial: Trial) -> bool:
        """Run the trial, if the path is allowed, and report on it. True if the path is now in use."""
        if path not in self.allowed:
            return False
        check_device(self.device)  # a fault of earlier work is not this path's
        self.send(Trying(path))
        status = self._within_memory(path, trial)
        check_device(self.device)  # after an illegal address, stepping aside cannot save this process
        self.send(Trying(None))
        if status:
            self.send(status)
        return status is not None and status.used

    def _within_memory(self, path: str, trial: Trial) -> FastPathStatus | None:
        """Take more memory if the trial needs it. With none on offer, this worker alone does without the path."""
        while True:
            try:
                return trial()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                cause = first_line(error)
            if not self.raise_budget():  # after the handler, whose traceback holds the trial's tensors
                return FastPathStatus(path, False, f"there is no room for its trial: {cause}")
