"""Run a Hugging Face model over a table on a shared GPU server, planned from the memory that is free."""

from typing import TYPE_CHECKING, Any

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError

if TYPE_CHECKING:
    from gpuplan.api import inspect, load, plan, run

__all__ = ["BadInput", "DoesNotFit", "GpuplanError", "inspect", "load", "plan", "run"]


def __getattr__(name: str) -> Any:
    """On first use, so that `gpuplan inspect` and workers do not pay for what they never call."""
    if name in __all__:
        from gpuplan import api

        return getattr(api, name)
    raise AttributeError(f"module 'gpuplan' has no attribute {name!r}")
