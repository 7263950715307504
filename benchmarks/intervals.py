"""What the summary's intervals, groups and differences add to a large table's run.

python -m benchmarks.intervals [ROWS]
"""

import random
import sys
import time

from benchmarks.measure import table
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.offline.output.assembly import AnsweredRow
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.output.statistics import Statistics

COLUMNS = ("group", "gold", "first", "second")
CASES = {
    "accuracy, F1 and kappa of 20 labels": (["accuracy", "f1", "kappa"], lambda rng: f"label {rng.randrange(20)}"),
    "Pearson and Spearman of distinct numbers": (["pearson", "spearman"], lambda rng: rng.random()),
}


def main() -> None:
    num_rows = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    lines = []
    for name, (use, draw) in CASES.items():
        rng = random.Random(0)
        metric = {"reference": "gold", "prediction": ["first", "second"], "use": use, "by": "group"}
        outputs = Outputs(read_job({"metrics": metric}), COLUMNS)
        statistics, taking = Statistics(outputs), 0.0
        for index in range(num_rows):
            row = AnsweredRow(outputs, (index % 10, draw(rng), draw(rng), draw(rng)), {})
            started = time.perf_counter()
            statistics.add(row)
            taking += time.perf_counter() - started
        started = time.perf_counter()
        statistics.agreement(), statistics.differences(), list(statistics.doubts())
        lines.append([name, f"{taking:.1f}", f"{time.perf_counter() - started:.1f}"])
    print(table(["two predictions, in 10 groups", "taking the rows, s", "measures and intervals, s"], lines))


if __name__ == "__main__":
    main()
