"""List every name that users' programs may rely on: flags, job keys, JSON fields, and the Python API's.

surface.json is this list for commit cdf7bd9. At a release, write it again in a folder that holds a report.json:
python surface.py MODEL report.json > surface.json
"""

import contextlib
import inspect
import io
import json
import operator
import re
import sys
from pathlib import Path

import gpuplan
from gpuplan.api.options import Options
from gpuplan.cli import COMMANDS, main
from gpuplan.job.metrics.spec import Metric
from gpuplan.job.spec.job import Job


def flags():
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        usage = text.getvalue().partition("\n\n")[0]
        yield from (f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))


def json_fields(value, path):
    if isinstance(value, list | tuple):
        for item in value:
            yield from json_fields(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith("histogram"):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from json_fields(item, f"{path}.{key}")


# The attributes of returned objects that the docs show. All others are the inside.
DOCUMENTED = {"plan()": ("fits", "refusal", "batch.kv_tokens", "to_json"), "inspect()": ("to_json",)}


def attributes(value, path):
    for name in DOCUMENTED[path]:
        operator.attrgetter(name)(value)
        yield f"{path}.{name}"


def signatures():
    for name in gpuplan.__all__:
        yield f"gpuplan.{name}"
        if inspect.isfunction(function := getattr(gpuplan, name)):
            for index, parameter in enumerate(inspect.signature(function).parameters.values()):
                position = f" at {index}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
                yield f"gpuplan.{name}({parameter.name}{position})"
    loaded = inspect.signature(gpuplan.load).return_annotation
    yield from (f"load().{name}" for name in (*dir(loaded), *loaded.__annotations__) if not name.startswith("_"))


def surface(model, report):
    plan, machine = gpuplan.plan(model, hardware="shared-a6000", pipeline=2, quantize="nf4"), gpuplan.inspect()
    names = [
        *flags(),
        *signatures(),
        *(f"option {name}" for name in Options.model_fields),
        *(f"job {name}" for name in Job.model_fields),
        *(f"metric {name}" for name in Metric.model_fields),
        *attributes(plan, "plan()"),
        *attributes(machine, "inspect()"),
        *json_fields(plan.to_json(), "plan"),
        *json_fields(machine.to_json(), "inspect"),
        *json_fields(report | {"plan": None}, "report"),
    ]
    return sorted(set(names))


if __name__ == "__main__":
    print(json.dumps(surface(sys.argv[1], json.loads(Path(sys.argv[2]).read_text())), indent=0))
