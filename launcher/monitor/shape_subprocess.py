"""A model's shape, read by a short-lived process: `python -m gpuplan.launcher.monitor.shape_subprocess MODEL`.

A dashboard stays open for days, and should neither hold torch in memory nor stall while it is imported.
"""

import functools
import json
import subprocess
import sys

from pydantic import TypeAdapter

from gpuplan.errors import GpuplanError
from gpuplan.launcher.client import child_environment
from gpuplan.planner.model.spec import ModelShape


@functools.lru_cache(maxsize=16)
def shape_of(model: str) -> ModelShape:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, model],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=child_environment(),
    )
    if done.returncode:
        last_line = "".join(done.stderr.strip().splitlines()[-1:])
        raise GpuplanError(f"cannot read {model}: {last_line or f'status {done.returncode}'}")
    reply = json.loads(done.stdout.splitlines()[-1])
    if "error" in reply:
        raise GpuplanError(reply["error"])
    return TypeAdapter(ModelShape).validate_python(reply["shape"])


def main(model: str) -> None:
    from gpuplan.job.spec.job import read_job_or_model
    from gpuplan.launcher.frontend.kinds import model_of

    try:
        shape = model_of(read_job_or_model(model)).shape
        reply = {"shape": TypeAdapter(ModelShape).dump_python(shape)}
    except GpuplanError as error:
        reply = {"error": str(error)}
    print(f"\n{json.dumps(reply)}")  # on a line of its own, whatever a library has printed


if __name__ == "__main__":
    main(sys.argv[1])
