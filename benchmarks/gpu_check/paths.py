"""The ways of running a model that are held to transformers. A new path needs one entry in `PATHS`."""

import importlib.util
from dataclasses import dataclass

from gpuplan.planner.plan import Constraints


@dataclass(frozen=True)
class EnginePath:
    name: str
    constraints: Constraints  # the flags that make the planner choose it
    needs: tuple[str, ...] = ()  # modules; it is untested without them
    max_seconds: float = 120

    @property
    def quantize(self) -> str:
        return self.constraints.quantize or "never"

    def obstacle(self, devices: int) -> str | None:
        """Why it cannot run on a machine with this many devices, or None."""
        if missing := [module for module in self.needs if importlib.util.find_spec(module) is None]:
            return f"it needs {', '.join(missing)}"
        if self.constraints.min_devices > devices:
            return f"it needs {self.constraints.min_devices} devices"
        return None


PATHS = (
    EnginePath("tuned", Constraints(engine="tuned")),
    EnginePath("vllm", Constraints(engine="vllm"), needs=("vllm",), max_seconds=200),
    EnginePath("generate", Constraints(engine="generate")),
    EnginePath("nf4", Constraints(engine="tuned", quantize="nf4"), needs=("bitsandbytes",)),
    EnginePath("int8", Constraints(engine="tuned", quantize="int8")),
    EnginePath("pipeline", Constraints(engine="tuned", pipeline=2)),
    EnginePath("tensor", Constraints(engine="tuned", tensor=2)),
)
