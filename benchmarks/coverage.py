"""How often each kind of 95% interval holds the truth, in a seeded simulation.

python -m benchmarks.coverage [TRIALS]
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.measure import table
from gpuplan.job.metrics.agreement import LabelRows
from gpuplan.job.metrics.intervals import Interval, mean_figures, share_interval

# The share of rows with each true label, and each predicted one.
CONFUSION = np.array([[0.42, 0.05, 0.03], [0.06, 0.21, 0.03], [0.04, 0.04, 0.12]])
BY_CHANCE = float(CONFUSION.sum(axis=0) @ CONFUSION.sum(axis=1))
F1 = float(np.mean(2 * np.diag(CONFUSION) / (CONFUSION.sum(axis=0) + CONFUSION.sum(axis=1))))
CORRELATION = 0.6
LABELS = np.array([math.nan, 0, 1, 2])  # by code


class Case(NamedTuple):
    rows: int
    truth: float
    interval: Callable[[np.random.Generator, int], Interval]


def of_a_share(rng: np.random.Generator, rows: int) -> Interval:
    return share_interval(int(rng.binomial(rows, 0.85)), rows)


def of_a_mean(rng: np.random.Generator, rows: int) -> Interval:
    """Skewed, as ROUGE scores are."""
    return mean_figures(rng.beta(1, 4, rows))["intervals"]["mean"]


def of_labels(name: str, rng: np.random.Generator, rows: int) -> Interval:
    labels = np.divmod(rng.choice(CONFUSION.size, rows, p=CONFUSION.ravel()), len(CONFUSION))
    return LabelRows([side + 1 for side in labels], LABELS).measure([name])["intervals"][name]


def of_a_correlation(name: str, rng: np.random.Generator, rows: int) -> Interval:
    values = rng.multivariate_normal([0, 0], [[1, CORRELATION], [CORRELATION, 1]], rows)
    codes = np.arange(1, values.size + 1).reshape(values.shape)
    return LabelRows(list(codes.T), np.append(math.nan, values)).measure([name])["intervals"][name]


def of_a_difference(rng: np.random.Generator, rows: int) -> Interval:
    """Both are right in 65% of the rows, the first alone in 15%, and the second alone in 5%."""
    outcome = rng.choice(4, rows, p=[0.65, 0.15, 0.05, 0.15])
    predictions = [np.where(np.isin(outcome, right), 1, 2) for right in ((0, 1), (0, 2))]
    return LabelRows([np.ones(rows, dtype=int), *predictions], LABELS).difference("accuracy")[1]


CASES = {
    "a share": Case(100, 0.85, of_a_share),
    "a mean of few rows": Case(30, 0.2, of_a_mean),
    "a mean": Case(100, 0.2, of_a_mean),
    "a mean of many rows": Case(2000, 0.2, of_a_mean),
    "F1": Case(100, F1, partial(of_labels, "f1")),
    "kappa": Case(100, (np.trace(CONFUSION) - BY_CHANCE) / (1 - BY_CHANCE), partial(of_labels, "kappa")),
    "Pearson": Case(100, CORRELATION, partial(of_a_correlation, "pearson")),
    "Spearman": Case(100, 6 / math.pi * math.asin(CORRELATION / 2), partial(of_a_correlation, "spearman")),
    "Pearson of many rows": Case(20_000, CORRELATION, partial(of_a_correlation, "pearson")),
    "a difference in accuracy": Case(100, 0.1, of_a_difference),
}


def coverage(case: Case, trials: int) -> float:
    rng = np.random.default_rng(0)
    intervals = (case.interval(rng, case.rows) for _ in range(trials))
    return sum(low <= case.truth <= high for low, high in intervals) / trials


def main() -> None:
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    lines = [[name, f"{case.rows:,}", f"{coverage(case, trials):.1%}"] for name, case in CASES.items()]
    print(table(["interval of", "rows", "covers"], lines))


if __name__ == "__main__":
    main()
