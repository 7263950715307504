"""On a run's PYTHONPATH, this gives its workers an engine that answers at once."""

import importlib.abc
import importlib.util
import sys
from array import array
from typing import get_args

FACTORY = "gpuplan.launcher.worker.engine_factory"
TEXT = "The patient reports a mild fever and a dry cough, and was told to rest and to drink. "


def instant_engine(args):
    from gpuplan.launcher.engine.backends.static_batch import StaticBatchEngine
    from gpuplan.launcher.request import GenerateRequest, GenerateResult, Result

    (vector_result,) = (kind for kind in get_args(Result) if "vector" in kind.__annotations__)  # by any commit's name
    vector = array("f", [(index % 7 - 3) / 37 for index in range(args.assignment.shape.hidden_size)])
    tokens = tuple(args.tokenizer.encode(TEXT * 20, add_special_tokens=False))

    class InstantEngine(StaticBatchEngine):
        def step(self):
            requests, self.waiting = self.waiting.values(), {}
            return [
                GenerateResult(request.id, tokens[: request.max_new_tokens], "length")
                if isinstance(request, GenerateRequest)
                else vector_result(request.id, vector[:])
                for request in requests
            ]

    return InstantEngine(args.assignment.replica.batch, args.report, 0)


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != FACTORY:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), setattr(module, "build_engine", instant_engine))
        return spec


sys.meta_path.insert(0, Finder())
