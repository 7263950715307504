"""Predicted peaks against those that the operating system measures, on a CPU device.

python -m benchmarks.memory DATA.csv    (with a `dialogue` column)
"""

import csv
import sys
import tempfile
from itertools import product
from pathlib import Path

import yaml

from benchmarks.measure import GPUPLAN, measure, table

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "float32",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "auto",
    "distilbert/distilgpt2": "auto",
}
BATCHES = (1, 4, 16)
CHARACTERS = {"short": 120, "long": 1600}


def main() -> None:
    with open(sys.argv[1], newline="") as file:
        text = " ".join(row["dialogue"] for row in csv.DictReader(file))
    rows = []
    with tempfile.TemporaryDirectory() as name:
        job, data = Path(name, "job.yaml"), Path(name, "data.csv")
        for (model, dtype), (length, n), batch in product(MODELS.items(), CHARACTERS.items(), BATCHES):
            job.write_text(yaml.safe_dump({"model": model, "prompt": "{text}", "max_new_tokens": 12, "dtype": dtype}))
            with data.open("w", newline="") as file:
                csv.writer(file).writerows([["text"], *([text[at * n : (at + 1) * n]] for at in range(batch + 1))])
            report = measure(
                [*GPUPLAN, "run", job, data, "--devices", "cpu", "--batch", batch, "--fresh", "-o", f"{name}/out.csv"]
            ).report
            plan, measured = report["plan"], report["devices"][0]["measured_peak_bytes"]
            peak, margin = plan["devices"][0]["peak_bytes"], plan["devices"][0]["margin_bytes"]
            held = measured <= peak + margin and not report["recoveries"]
            figures = [
                *(round(n_bytes / 2**20) for n_bytes in (peak, measured)),
                f"{peak / measured - 1:+.1%}",
                "yes" if held else "NO",
            ]
            rows.append(
                [model.split("/")[1], plan["dtype"], f"{length} ({plan['workload']['prompt_tokens']})", batch, *figures]
            )
            print(*rows[-1], file=sys.stderr)
    print(
        table(
            ["model", "dtype", "prompt (tokens)", "batch", "predicted, MiB", "measured, MiB", "error", "within margin"],
            rows,
        )
    )


if __name__ == "__main__":
    main()
