"""An entry under `metrics`."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from gpuplan.job.spec.base_model import JobSection, Text, listed

# The output columns of each metric.
COLUMNS = {
    "rouge": ("rouge1", "rouge2", "rougeL"),
    "bleu": ("bleu",),
    "meteor": ("meteor",),
    "bertscore": ("bertscore",),
}
# The layer whose output agreed best with people's judgements, as the bert-score package lists them.
BERTSCORE_LAYERS = {
    "roberta-large": 17,
    "roberta-base": 10,
    "bert-base-uncased": 9,
    "bert-base-multilingual-cased": 9,
    "distilbert-base-uncased": 5,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
    "deberta-xlarge-mnli": 40,
}
# These have one value for the whole table, and no column.
AGREEMENT = ("accuracy", "f1", "kappa", "pearson", "spearman")
MAX_GROUPS = 100  # under `by`
Name = Literal["rouge", "bleu", "meteor", "bertscore", "accuracy", "f1", "kappa", "pearson", "spearman"]


class MetricEncoder(NamedTuple):
    """The model that a metric runs."""

    kind: str  # the metric's name, and that of its file in launcher/frontend/kinds/
    model: str
    layer: int  # after which it is cut


class Metric(JobSection):
    """Compares prediction columns with a reference column, by each metric in `use`."""

    reference: Text
    prediction: Annotated[tuple[Text, ...], BeforeValidator(listed), Field(min_length=1)]
    use: Annotated[tuple[Name, ...], BeforeValidator(listed), Field(min_length=1)] = (
        "rouge",
        "bleu",
        "meteor",
        "bertscore",
    )
    by: Text | None = None  # a column, whose values group the summary
    bertscore_model: Text = "FacebookAI/roberta-large"
    bertscore_layer: int | None = Field(None, ge=1)

    @property
    def layer(self) -> int:
        """The encoder layer that BERTScore compares; 0 if it is neither given nor known."""
        model_name = self.bertscore_model.rsplit("/", 1)[-1]
        return self.bertscore_layer or BERTSCORE_LAYERS.get(model_name, 0)

    def encoder(self, name: str) -> MetricEncoder | None:
        """None for a metric that needs no model."""
        return MetricEncoder(name, self.bertscore_model, self.layer) if name == "bertscore" else None

    def with_model_found(self, find: Callable[[str], str | None]) -> Self:
        """A copy whose model is named as `find` says. Its layer stays that of the old name."""
        return self.model_copy(update={"bertscore_model": find(self.bertscore_model), "bertscore_layer": self.layer})

    @model_validator(mode="after")
    def _layer_is_known(self) -> Self:
        if not self.layer:
            raise ValueError(f"say which layer of {self.bertscore_model} to compare, with `bertscore_layer`.")
        return self
