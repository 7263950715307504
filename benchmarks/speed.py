"""gpuplan beside a hand-written script, on the same table and in the same dtype.

python -m benchmarks.speed DATA.csv [--dtype float32] [--rounds 3]
"""

import argparse
import csv
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import EXAMPLES, GPUPLAN, Measured, measure, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--job", type=Path, default=EXAMPLES / "summarise.yaml")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    shared = [arguments.job, arguments.data, "--dtype", arguments.dtype]
    runs: dict[str, list[Measured]] = {"script": [], "gpuplan": []}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.csv")
        for _ in range(arguments.rounds):
            runs["script"].append(measure([sys.executable, Path(__file__).with_name("by_hand.py"), *shared]))
            runs["gpuplan"].append(measure([*GPUPLAN, "run", *shared, "-o", output, "--fresh"]))
        with output.open(newline="") as file:
            answers = [row["result"].removeprefix("'") for row in csv.DictReader(file)]

    script, ours = (
        [statistics.median(figures) for figures in zip(*map(_figures, measured), strict=True)]
        for measured in runs.values()
    )
    rows = [
        ["script", *(f"{n:.1f}" for n in script)],
        ["gpuplan", *(f"{n:.1f}" for n in ours)],
        ["ratio", *(f"{a / b:.2f}" for a, b in zip(script, ours, strict=True))],
    ]
    print(table([arguments.dtype, "generating, s", "whole process, s", "peak memory, MiB"], rows))
    theirs = runs["script"][-1].report["answers"]
    equal = sum(a == b.removeprefix("'") for a, b in zip(answers, theirs, strict=True))
    print(f"\n{equal} of {len(answers)} answers are equal.")


def _figures(run: Measured) -> tuple[float, float, float]:
    return run.report["generate_seconds"], run.process_seconds, run.peak_bytes / 2**20


if __name__ == "__main__":
    main()
