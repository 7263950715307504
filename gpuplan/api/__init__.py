"""The Python API. See docs/python.md."""

from gpuplan.api.llm import load
from gpuplan.api.planner import inspect, plan
from gpuplan.api.runner import run

__all__ = ["inspect", "load", "plan", "run"]
