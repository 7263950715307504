"""Run a Hugging Face model over a table on a shared GPU server, planned from the memory that is free."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError

if TYPE_CHECKING:
    from gpuplan.api import inspect, load, plan, run

__all__ = ["BadInput", "DoesNotFit", "GpuplanError", "inspect", "load", "plan", "run"]

# A checkout keeps planner/, launcher/, tui/ and profiles/ beside this folder. A wheel has them inside it.
if not Path(__file__).with_name("planner").is_dir():
    __path__.append(str(Path(__file__).parents[1]))


def __getattr__(name: str) -> Any:
    """On first use, so that `gpuplan inspect` and workers do not pay for what they never call."""
    if name in __all__:
        from gpuplan import api

        return getattr(api, name)
    raise AttributeError(f"module 'gpuplan' has no attribute {name!r}")
