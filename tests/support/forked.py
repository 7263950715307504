"""Real workers that share one import of torch and transformers, by being forked from a server that has made it.

Each then starts as a standby worker does. A test of a worker's memory, environment or start must spawn it instead.
"""

import json
import multiprocessing.context
import os
import runpy
from pathlib import Path
from unittest import mock

from gpuplan.launcher.worker import main

FAULTS = Path(__file__).with_name("faults") / "sitecustomize.py"


class _Process(multiprocessing.context.ForkServerProcess):
    def start(self):
        self.variables = dict(os.environ)  # the server has those of the first test
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.variables)
        if "FAULT" in os.environ:
            name, settings = json.loads(os.environ["FAULT"])
            runpy.run_path(FAULTS)[name](**settings)
        rank, pipes, _ = self._args
        main.main(rank, pipes, os.getppid(), stands_by=True)


class _Context(multiprocessing.context.ForkServerContext):
    Process = _Process


def forked_workers():
    """Within this, the pools of the test's own process fork their workers."""
    context = _Context()
    context.set_forkserver_preload(["tests.support.forked_imports"])
    return mock.patch("torch.multiprocessing.get_context", return_value=context)
