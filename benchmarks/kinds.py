"""Embedding and classifying beside their own libraries, and a schema beside free text.

python -m benchmarks.kinds TRAINING.csv [embed] [classify] [schema]    (with a `dialogue` column)

Loading is left out on both sides. gpuplan's time has its tokenizing and its journal in it.
"""

import csv
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import EXAMPLES, GPUPLAN, measure, table

ROWS = 10_000
TRIAL_ROWS = 500  # on which the peer's best batch size is found
BATCH_SIZES = (8, 16, 32, 64, 128)
ANSWERS, ANSWER_TOKENS = 64, 80
# Nearly all of its tokens are sampled under a mask, and nearly none is fed in: the dearest case.
ONE_STRING = {"type": "string", "minLength": 2000}


def example(name: str) -> dict[str, Any]:
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text().replace("null]", "'null']"))


def ours(job: dict[str, Any], texts: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(yaml.safe_dump(job | {"dtype": "float32"}, sort_keys=False))
        with open(f"{folder}/in.csv", "w", newline="") as file:
            csv.writer(file).writerows([["dialogue"], *([text] for text in texts)])
        command = [*GPUPLAN, "run", f"{folder}/job.yaml", f"{folder}/in.csv", "-o", f"{folder}/out.parquet"]
        return measure([*command, "--devices", "cpu"], statuses=(0, 4)).report


def seconds(run: Callable[[Sequence[str], int], object], texts: Sequence[str], batch_size: int) -> float:
    started = time.perf_counter()
    run(texts, batch_size)
    return time.perf_counter() - started


def peer(kind: str) -> Callable[[Sequence[str], int], object]:
    model = example(kind)["model"]
    if kind == "embed":
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(model, device="cpu")
        return lambda texts, batch_size: encoder.encode(list(texts), batch_size=batch_size)
    from transformers import pipeline

    classifier = pipeline("text-classification", model, device="cpu")
    # Sorted by length, as one who wanted speed would: the pipeline pads each batch, and does not sort.
    return lambda texts, batch_size: classifier(sorted(texts, key=len), batch_size=batch_size, truncation=True)


def compare(kind: str, texts: Sequence[str]) -> list[object]:
    run = peer(kind)
    run(texts[:32], 32)
    best = min(BATCH_SIZES, key=lambda batch_size: seconds(run, texts[:TRIAL_ROWS], batch_size))
    theirs = seconds(run, texts, best)
    report = ours(example(kind), texts)
    own = report["generate_seconds"]
    return [kind, best, f"{theirs:.1f}", f"{own:.1f}", f"{theirs / own:.2f}", peaks(report)]


def schema_costs(texts: Sequence[str]) -> Iterator[list[object]]:
    """The same short prompts each time, so that decoding is nearly all of it."""
    job = {"model": example("extract")["model"], "prompt": "{dialogue}", "raw": True, "max_new_tokens": ANSWER_TOKENS}
    free = None
    for name, schema in (
        ("free text", None),
        ("one long string", ONE_STRING),
        ("extract.yaml", example("extract")["schema"]),
    ):
        report = ours(job | {"schema": schema}, texts[:ANSWERS])
        milliseconds = 1000 * report["generate_seconds"] / report["new_tokens"]
        free = free or milliseconds
        yield [name, report["new_tokens"], f"{milliseconds:.2f}", f"{milliseconds / free:.2f}", peaks(report)]


def peaks(report: dict[str, Any]) -> str:
    (device,) = report["devices"]
    return f"{device['predicted_peak_bytes'] >> 20} / {device['measured_peak_bytes'] >> 20}"


def main() -> None:
    with open(sys.argv[1], newline="") as file:
        dialogues = [row["dialogue"] for row in csv.DictReader(file)]
    turns = [line.strip() for dialogue in dialogues for line in dialogue.splitlines() if line.strip()]
    turns += (f"{one} {other}" for one, other in zip(turns[:2000:2], turns[1:2000:2], strict=True))
    texts = list(dict.fromkeys(turns))[:ROWS]  # all different, since gpuplan runs a repeat only once
    wanted = sys.argv[2:] or ["embed", "classify", "schema"]
    memory = "peak: predicted / measured, MiB"
    if rows := [compare(kind, texts) for kind in wanted if kind != "schema"]:
        print(table([f"{len(texts):,} rows", "peer's batch", "peer, s", "gpuplan, s", "speed-up", memory], rows))
    if "schema" in wanted:
        print(table(["answers", "new tokens", "ms a token", "over free text", memory], list(schema_costs(texts))))


if __name__ == "__main__":
    main()
