"""How well two columns agree over a whole table, by scikit-learn and SciPy."""

import math
import warnings
from collections.abc import Collection

from gpuplan.errors import require_all
from gpuplan.job.table import cell_text

CORRELATIONS = ("pearson", "spearman")
Label = str | float
BLANK = ""  # a prediction that is missing. It equals no reference


def require_packages(measures: Collection[str]) -> None:
    needed = {("scipy", "scipy") if name in CORRELATIONS else ("sklearn", "scikit-learn") for name in measures}
    require_all("Measuring agreement", sorted(needed))


def as_label(cell: object) -> Label | None:
    """A cell as it is compared: a number by its value, and text whatever its case. None if it is empty."""
    text = cell_text(cell).strip()
    try:
        number = float(text)
    except ValueError:
        return text.casefold() or None
    return number if math.isfinite(number) else text.casefold()


class LabelPairs:
    """The rows that have a reference. A blank prediction is wrong, and is left out only of a correlation."""

    def __init__(self) -> None:
        self.references: list[Label] = []
        self.predictions: list[Label] = []

    def add(self, reference: object, prediction: object) -> None:
        expected = as_label(reference)
        if expected is not None:
            predicted = as_label(prediction)
            self.references.append(expected)
            self.predictions.append(BLANK if predicted is None else predicted)

    def measure(self, names: Collection[str]) -> dict[str, float | None]:
        """Each measure, and `count`. One that is not defined, as for a column with one value, is None."""
        with warnings.catch_warnings(action="ignore"):
            values = {name: self._value(name) if self.references else math.nan for name in names}
        count = len(self._answered if set(names) <= set(CORRELATIONS) else self.references)
        return {name: value if math.isfinite(value) else None for name, value in values.items()} | {"count": count}

    def doubt(self, names: Collection[str]) -> str | None:
        """What makes these measures meaningless, if anything does."""
        if not self._answered:
            return "no row has a value in both columns"
        if set(names) & set(CORRELATIONS) and self._text is not None:
            return f"`{self._text[:40]}` is not a number, so there is no correlation"
        if set(names) - set(CORRELATIONS) and not set(self.references) & set(self.predictions):
            other, one = (str(label)[:40] for label in self._answered[0])
            return f"the two columns have no label in common (`{one}` beside `{other}`)"
        return None

    @property
    def _answered(self) -> list[tuple[Label, Label]]:
        return [pair for pair in zip(self.references, self.predictions, strict=True) if pair[1] != BLANK]

    @property
    def _text(self) -> str | None:
        return next((label for pair in self._answered for label in pair if isinstance(label, str)), None)

    def _value(self, name: str) -> float:
        if name in CORRELATIONS:
            from scipy import stats

            if self._text is not None or len(self._answered) < 2:
                return math.nan
            correlate = stats.pearsonr if name == "pearson" else stats.spearmanr
            return float(correlate(*zip(*self._answered, strict=True)).statistic)

        from sklearn import metrics

        labels = list(map(str, self.references)), list(map(str, self.predictions))
        if name == "f1":
            return float(metrics.f1_score(*labels, labels=sorted({*labels[0], *labels[1]} - {BLANK}), average="macro"))
        return float(metrics.accuracy_score(*labels) if name == "accuracy" else metrics.cohen_kappa_score(*labels))
