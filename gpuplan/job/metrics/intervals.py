"""95% confidence intervals. docs/judging.md says which is used for what, and how often each covers the truth."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Interval = list[float] | None  # low and high. None where there are too few rows to tell
# From the indices of some distinct rows and a matrix of their weights: a value for each line of the matrix.
Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]
CONFIDENCE = 0.95
MANY_ROWS = 500  # from here on, a mean is taken to be normal
RESAMPLES = 1000
SPREAD_RESAMPLES = 300  # enough for a standard deviation
MAX_RESAMPLED = 1000  # distinct rows
SEED = 0


def share_interval(hits: int, total: int) -> Interval:
    """Wilson's."""
    from scipy import stats

    if not total:
        return None
    return list(map(float, stats.binomtest(hits, total).proportion_ci(CONFIDENCE, method="wilson")))


def normal_interval(mean: float, deviation: float, total: int) -> Interval:
    """Student's, of a mean."""
    from scipy import stats

    half_width = float(stats.t.ppf((1 + CONFIDENCE) / 2, total - 1)) * deviation / math.sqrt(total)
    return [mean - half_width, mean + half_width]


def mean_interval(values: Sequence[float]) -> Interval:
    """Of the mean of a few rows, by the bias-corrected and accelerated bootstrap."""
    from scipy import stats

    if len(values) < 2:
        return None
    if min(values) == max(values):
        return [float(values[0])] * 2
    with warnings.catch_warnings(action="ignore"):
        found = stats.bootstrap(
            (values,),
            np.mean,
            n_resamples=2 * RESAMPLES,
            confidence_level=_widened_level(len(values)),
            random_state=np.random.default_rng(SEED),
        )
    return _finite(found.confidence_interval)


def mean_figures(values: np.ndarray) -> dict[str, Any]:
    """The count, mean, standard deviation and interval of the values that are not NaN."""
    values = values[~np.isnan(values)]
    total = len(values)
    if not total:
        return {"count": 0, "mean": None, "std": None, "intervals": {"mean": None}}
    mean, deviation = float(values.mean()), float(values.std(ddof=total > 1))
    interval = normal_interval(mean, deviation, total) if total >= MANY_ROWS else mean_interval(values.tolist())
    return {"count": total, "mean": mean, "std": deviation, "intervals": {"mean": interval}}


def bootstrap_interval(statistic: Statistic, counts: np.ndarray, estimate: float) -> Interval:
    """Of any statistic of rows, by the percentile bootstrap. `counts` says how often each distinct row occurs.

    Beyond `MAX_RESAMPLED` distinct rows a random subset is resampled, and its spread is scaled to the whole.
    """
    total = int(counts.sum())
    if total < 2:
        return None
    rng = np.random.default_rng(SEED)
    rows, weights, num_resamples = np.arange(len(counts)), counts, RESAMPLES
    if len(counts) > MAX_RESAMPLED:
        rows, weights = np.unique(rng.choice(rows, MAX_RESAMPLED, p=counts / total), return_counts=True)
        num_resamples = SPREAD_RESAMPLES
    size = int(weights.sum())
    resampled = statistic(rows, rng.multinomial(size, weights / size, num_resamples))
    resampled = resampled[np.isfinite(resampled)]
    if not len(resampled):
        return None
    if len(counts) > MAX_RESAMPLED:
        return normal_interval(estimate, float(resampled.std()) * math.sqrt(size), total)
    tail = (1 - _widened_level(total)) / 2
    return _finite(np.quantile(resampled, [tail, 1 - tail]))


def _widened_level(total: int) -> float:
    """The level at which a bootstrap of so few rows is as wide as Student's interval. Plain, it is too narrow."""
    from scipy import stats

    deviations = math.sqrt(total / (total - 1)) * stats.t.ppf((1 + CONFIDENCE) / 2, total - 1)
    return min(0.999, float(2 * stats.norm.cdf(deviations) - 1))


def _finite(bounds: Sequence[float] | np.ndarray) -> Interval:
    return list(map(float, bounds)) if np.isfinite(bounds).all() else None
