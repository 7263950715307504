"""The planner's formulas against the peaks that the Qwen team published for transformers 4.46.

python -m benchmarks.published_peaks FOLDER    (with peaks.tsv, weights.tsv and configs/)
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.measure import table
from gpuplan.planner.cost.backends.base import activation_bytes
from gpuplan.planner.model.spec import ModelShape, Precision, Quantization
from gpuplan.planner.model.weights import weight_bytes
from tests.support.published import published_shape, tsv


def peak_bytes(shape: ModelShape, precision: Precision, prompt: int, new: int, gpus: int) -> int:
    """As they were run: one row through `generate`, its whole prompt at once, and each card's peak added up."""

    def cache(tokens: int) -> int:
        return precision.itemsize * sum(layer.kv_width * min(tokens, layer.window or tokens) for layer in shape.layers)

    prefill = cache(prompt) + gpus * activation_bytes(shape, precision, prompt)
    return weight_bytes(shape, precision).total + max(prefill, cache(prompt + new))


def errors(folder: Path) -> dict[str, list[float]]:
    """Predicted over measured, less one, by precision."""
    rows = [row for row in tsv(folder / "peaks.tsv") if row["transformers"].startswith("4.46")]
    shapes = {model: published_shape(folder, model) for model in {row["model"] for row in rows}}
    found = defaultdict(list)
    for row in rows:
        method, _, bits = row["precision"].partition("-int")
        precision = Precision("bfloat16", Quantization(method, int(bits), 128) if bits else None)
        predicted = peak_bytes(
            shapes[row["model"]], precision, *(int(row[k]) for k in ("input_tokens", "new_tokens", "gpus"))
        )
        found[row["precision"]].append(predicted / 2**30 / float(row["measured_gib"]) - 1)
    return {**found, "all": [error for group in found.values() for error in group]}


if __name__ == "__main__":
    lines = [
        [name, len(group), f"{statistics.median(map(abs, group)):.1%}", f"{min(group):+.1%}", f"{max(group):+.1%}"]
        for name, group in errors(Path(sys.argv[1])).items()
    ]
    print(table(["precision", "runs", "median error", "lowest", "highest"], lines))
