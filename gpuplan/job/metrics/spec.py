"""An entry under `metrics`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gpuplan.job.base_model import JobSection, Text, listed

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
Name = Literal["rouge", "bleu", "meteor", "bertscore", "accuracy", "f1", "kappa", "pearson", "spearman"]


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
    bertscore_model: Text = "FacebookAI/roberta-large"
    bertscore_layer: int | None = Field(None, ge=1)

    @property
    def layer(self) -> int:
        """The encoder layer that BERTScore compares; 0 if it is neither given nor known."""
        model_name = self.bertscore_model.rsplit("/", 1)[-1]
        return self.bertscore_layer or BERTSCORE_LAYERS.get(model_name, 0)

    @model_validator(mode="after")
    def _layer_is_known(self) -> Self:
        if not self.layer:
            raise ValueError(f"say which layer of {self.bertscore_model} to compare, with `bertscore_layer`.")
        return self
