"""The host's time for a decode step of Llama-3.1-8B, at batch 256 and about 1,000 tokens, on the stand-in's H100.

python -m benchmarks.host_time [--baseline CHECKOUT] [--rounds 3]

It needs a CUDA 13 build of torch, and no GPU. The stand-in's kernels take no time, so a step takes what the host
spends on it: this is no GPU's speed. The real command runs, and is watched from outside. Each step copies its tokens
to the host once, so the stand-in's count of such copies is a count of steps.
"""

import argparse
import csv
import json
import os
import random
import statistics
import string
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import EXAMPLES, GPUPLAN, table
from tests.support import nullcuda
from tests.support.nullcuda.hollow import hollow

BATCH = 256
PROMPT_TOKENS = 750
NEW_TOKENS = 500
# Counted back from the last step. By then every prompt has been prefilled, and no answer has ended.
WINDOW = range(-450, -150)
SAMPLING = {"greedy": {}, "top-p": {"temperature": 0.8, "top_p": 0.9}}


def write_job(folder: Path, sampling: dict[str, float]) -> None:
    rng = random.Random(0)
    with (folder / "rows.csv").open("w", newline="") as file:
        rows = (["".join(rng.choices(string.ascii_lowercase, k=PROMPT_TOKENS))] for _ in range(BATCH))
        csv.writer(file).writerows([["text"], *rows])  # a letter is a token
    job = {"model": str(folder / "model"), "prompt": "{text}", "raw": True, "max_new_tokens": NEW_TOKENS, **sampling}
    (folder / "job.yaml").write_text(json.dumps(job))


def one_step(checkout: Path, folder: Path) -> dict[str, float]:
    """The mean step within `WINDOW`: its seconds, and each of the stand-in's counts."""
    machine = nullcuda.environment("h100")
    # PYTHONSAFEPATH keeps the current folder, which may be another checkout, off the path.
    env = os.environ | machine | {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
    readings = []
    with tempfile.TemporaryDirectory() as run, open(f"{run}/log", "w+") as log:
        command = [*GPUPLAN, "run", folder / "job.yaml", folder / "rows.csv", "-o", f"{run}/out.csv", "--devices", "0"]
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        while process.poll() is None:
            counts = nullcuda.counts(machine)
            if not readings or counts.downloads > readings[-1]["downloads"]:
                readings.append(counts._asdict() | {"seconds": time.perf_counter()})
            time.sleep(0.001)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    last_step = readings[-1]["downloads"]
    first, *_, last = (reading for reading in readings if reading["downloads"] - last_step in WINDOW)
    num_steps = last["downloads"] - first["downloads"]
    return {name: (last[name] - first[name]) / num_steps for name in first}


def describe(steps: list[dict[str, float]], baseline: list[dict[str, float]] | None) -> list[str]:
    step = steps[0]
    launches = sum(step[name] for name in ("kernels", "gemms", "uploads", "downloads", "device_copies"))
    cells = [f"{step['replays']:.0f}", f"{launches:,.0f}", f"{step['uploaded_bytes'] / 1024:,.0f}"]
    cells.append(_median_and_range([1000 * step["seconds"] for step in steps], ".2f"))
    ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in zip(steps, baseline or [], strict=False)]
    return [*cells, _median_and_range(ratios, ".1f") if ratios else ""]


def _median_and_range(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", metavar="CHECKOUT", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sampling", choices=SAMPLING, default="greedy")
    arguments = parser.parse_args()
    ours, baseline = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hollow(folder / "model", "llama-3.1-8b")
        write_job(folder, SAMPLING[arguments.sampling])
        for _ in range(arguments.rounds):
            ours.append(one_step(EXAMPLES.parent, folder))
            if arguments.baseline:
                baseline.append(one_step(arguments.baseline.absolute(), folder))
    rows = [["gpuplan", *describe(ours, baseline)]]
    if baseline:
        rows.append(["baseline", *describe(baseline, None)])
    print(table(["", "replays", "other launches", "uploaded, KiB", "host's time, ms", "baseline / ours"], rows))


if __name__ == "__main__":
    main()
