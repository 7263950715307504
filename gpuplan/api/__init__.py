"""The Python API. See docs/python.md."""

from gpuplan.api.loaded import load
from gpuplan.api.planning import inspect, plan
from gpuplan.api.running import run

__all__ = ["inspect", "load", "plan", "run"]
