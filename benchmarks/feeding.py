"""How many rows a second the host feeds to workers that answer at once, and in how much memory.

python -m benchmarks.feeding DIALOGUES.csv [--beside PYTHON] [--only NAME...] [--scale 10]

`--beside` is an interpreter that has another commit installed.
"""

import argparse
import csv
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import Measured, measure, table

ROW_CHARS = 280
PICTURES = 50
JOBS = {
    "embed": (100_000, {"model": "sentence-transformers/all-MiniLM-L6-v2"}),
    "generate": (60_000, {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_new_tokens": 64}),
    "images": (5_000, {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "images": "image", "max_new_tokens": 16}),
}


def write_inputs(folder: Path, dialogues: Path, num_rows: int) -> None:
    with dialogues.open(encoding="utf-8-sig", newline="") as file:
        texts = [row["dialogue"][:ROW_CHARS] for row in csv.DictReader(file)]
    rng = np.random.default_rng(0)
    for index in range(PICTURES):
        small = Image.fromarray(rng.integers(256, size=(96, 128, 3), dtype=np.uint8))
        small.resize((1024, 768), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=90)
    with (folder / "in.csv").open("w", newline="") as file:
        rows = ((f"{index}. {texts[index % len(texts)]}", f"{index % PICTURES}.jpg") for index in range(num_rows))
        csv.writer(file).writerows([("text", "image"), *rows])


def run(python: str, folder: Path) -> Measured:
    with tempfile.TemporaryDirectory() as out:
        command = [python, "-P", "-m", "gpuplan", "run", folder / "job.json", folder / "in.csv"]
        flags = ["-o", f"{out}/out.parquet", "--devices", "cpu", "--dtype", "float32", "--batch", "256"]
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("instant")), os.environ.get("PYTHONPATH")]))
        return measure([*command, *flags], env={"PYTHONPATH": path})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dialogues", type=Path)
    parser.add_argument("--beside")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pythons = {"this": sys.executable} | ({"other": args.beside} if args.beside else {})
    lines = []
    for name in args.only:
        num_rows, job = int(args.scale * JOBS[name][0]), JOBS[name][1]
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), args.dialogues, num_rows)
            Path(folder, "job.json").write_text(json.dumps({"prompt": "{text}"} | job))
            rounds = [{side: run(python, Path(folder)) for side, python in pythons.items()} for _ in range(args.rounds)]
        for side in pythons:
            runs = [one[side] for one in rounds]
            rates = sorted(num_rows / one.report["generate_seconds"] for one in runs)
            seconds = statistics.median(one.process_seconds for one in runs)
            peak = max(one.peak_bytes for one in runs) / 2**20
            shown = (num_rows, statistics.median(rates), rates[0], seconds, peak)
            lines.append([name, side, *(f"{value:,.0f}" for value in shown)])
    print(table(["job", "commit", "rows", "rows/s, median", "worst", "whole command, s", "peak, MiB"], lines))


if __name__ == "__main__":
    main()
