"""The cost and accuracy of examples/cascade.yaml, beside its larger model's alone.

python -m benchmarks.cascade validation.csv
"""

import csv
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.measure import EXAMPLES, GPUPLAN, measure, table
from gpuplan.tui.plain.summary import estimate_text


def main() -> None:
    cascade = yaml.safe_load((EXAMPLES / "cascade.yaml").read_text())
    alone = cascade | {"tasks": {"large": {"model": cascade["tasks"]["large"]["model"]}}}
    alone["metrics"] = cascade["metrics"][0] | {"prediction": "large_topic"}
    lines = []
    for name, keys in (("the larger model alone", alone), ("the cascade", cascade)):
        with tempfile.TemporaryDirectory() as folder:
            (job := Path(folder, "job.yaml")).write_text(yaml.safe_dump(keys, sort_keys=False))
            run = measure([*GPUPLAN, "run", job, sys.argv[1], "-o", f"{folder}/out.csv"])
            with open(f"{folder}/out.csv", newline="") as file:
                redone = sum(float(row.get("small_topic_prob", 0)) < 0.8 for row in csv.DictReader(file))
        report = run.report
        lines.append([name, redone, f"{report['generate_seconds']:.0f}", _accuracy(report["agreement"]["large_topic"])])
    small_seconds = report["steps"][0]["generate_seconds"]
    lines.append(["its small model alone", 0, f"{small_seconds:.0f}", _accuracy(report["agreement"]["small_topic"])])
    print(table(["job", "rows for the larger model", "answering, s", "accuracy"], lines))


def _accuracy(figures: dict) -> str:
    return estimate_text(figures["accuracy"], figures["intervals"]["accuracy"], digits=2)


if __name__ == "__main__":
    main()
