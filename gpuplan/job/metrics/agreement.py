"""How well two columns agree over a whole table, by scikit-learn and SciPy."""

import math
import warnings
from collections.abc import Collection

from gpuplan.errors import require_all
from gpuplan.job.table import cell_text

CORRELATIONS = ("pearson", "spearman")
Label = str | float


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
    """The rows in which both columns have a value."""

    def __init__(self) -> None:
        self.references: list[Label] = []
        self.predictions: list[Label] = []

    def add(self, reference: object, prediction: object) -> None:
        one, other = as_label(reference), as_label(prediction)
        if one is not None and other is not None:
            self.references.append(one)
            self.predictions.append(other)

    def measure(self, names: Collection[str]) -> dict[str, float | None]:
        """Each measure, and `count`. One that is not defined, as for a column with one value, is None."""
        with warnings.catch_warnings(action="ignore"):
            values = {name: self._value(name) if self.references else math.nan for name in names}
        return {name: value if math.isfinite(value) else None for name, value in values.items()} | {
            "count": len(self.references)
        }

    def doubt(self, names: Collection[str]) -> str | None:
        """What makes these measures meaningless, if anything does."""
        if not self.references:
            return "no row has a value in both columns"
        if set(names) & set(CORRELATIONS) and self._text is not None:
            return f"`{self._text[:40]}` is not a number, so there is no correlation"
        if set(names) - set(CORRELATIONS) and not set(self.references) & set(self.predictions):
            one, other = (str(labels[0])[:40] for labels in (self.predictions, self.references))
            return f"the two columns have no label in common (`{one}` beside `{other}`)"
        return None

    @property
    def _text(self) -> str | None:
        return next((label for label in (*self.references, *self.predictions) if isinstance(label, str)), None)

    def _value(self, name: str) -> float:
        if name in CORRELATIONS:
            from scipy import stats

            if self._text is not None or len(self.references) < 2:
                return math.nan
            correlate = stats.pearsonr if name == "pearson" else stats.spearmanr
            return float(correlate(self.references, self.predictions).statistic)

        from sklearn import metrics

        labels = list(map(str, self.references)), list(map(str, self.predictions))
        if name == "f1":
            return float(metrics.f1_score(*labels, average="macro"))
        return float(metrics.accuracy_score(*labels) if name == "accuracy" else metrics.cohen_kappa_score(*labels))
