"""Tags, zero-shot labels, images and speech, beside transformers' pipelines at their best batch sizes.

python -m benchmarks.media TRAINING.csv [CASE ...]    (with a `dialogue` column; speech needs espeak-ng)

Loading is left out on both sides. Both read and decode the files, and gpuplan's time has its journal in it.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image
from transformers import pipeline

from benchmarks.kinds import peaks, seconds
from benchmarks.measure import GPUPLAN, measure, table
from gpuplan.job.prompt.audio import AudioSource

LABELS = ["medicine", "family", "pain", "a greeting"]
BATCH_SIZES = (1, 8, 32)
RATE = 16000


class Case(NamedTuple):
    task: str  # the pipeline's
    rows: int
    job: dict[str, Any]
    options: dict[str, Any]  # of the pipeline's call


CASES = {
    "tag": Case("ner", 192, {"model": "dslim/bert-base-NER", "prompt": "{cell}"}, {"aggregation_strategy": "first"}),
    "labels": Case(
        "zero-shot-classification",
        64,
        {"model": "cross-encoder/nli-MiniLM2-L6-H768", "prompt": "{cell}", "labels": LABELS},
        {"candidate_labels": LABELS},
    ),
    "vit": Case("image-classification", 32, {"model": "google/vit-base-patch16-224", "images": "cell"}, {}),
    "resnet": Case("image-classification", 64, {"model": "microsoft/resnet-50", "images": "cell"}, {}),
    "siglip": Case(
        "zero-shot-image-classification",
        16,
        {"model": "google/siglip-base-patch16-224", "images": "cell", "labels": LABELS},
        {"candidate_labels": LABELS},
    ),
    "whisper": Case(
        "automatic-speech-recognition",
        8,
        {"model": "openai/whisper-tiny", "audio": "cell", "language": "en"},
        {"generate_kwargs": {"num_beams": 1, "language": "en"}},
    ),
    "ctc": Case("automatic-speech-recognition", 8, {"model": "facebook/wav2vec2-base-960h", "audio": "cell"}, {}),
}


def cells_of(case: Case, texts: list[str], folder: Path) -> list[str]:
    """The texts themselves, or the paths of pictures or recordings."""
    if "prompt" in case.job:
        return texts
    paths = [folder / f"{number}.{'wav' if 'audio' in case.job else 'jpg'}" for number in range(len(texts))]
    rng = np.random.default_rng(0)
    for path, text in zip(paths, texts, strict=True):
        if "audio" in case.job:
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text[:200]], check=True)
        else:
            Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize((640, 480)).save(path)
    return list(map(str, paths))


def compare(name: str, texts: list[str], folder: Path) -> list[object]:
    case = CASES[name]
    cells = cells_of(case, texts[: case.rows], folder)
    peer = pipeline(case.task, case.job["model"], device="cpu")

    def run(cells: list[str], batch_size: int) -> None:
        if "audio" in case.job:  # it would start an ffmpeg for each file, which is slower
            cells = [next(AudioSource(path, (folder,)).windows(RATE, 30 * RATE)) for path in cells]
        peer(sorted(cells, key=len), batch_size=batch_size, **case.options)

    run(cells[:2], 2)
    theirs, best = min(
        (seconds(run, cells, batch_size), batch_size) for batch_size in BATCH_SIZES if batch_size <= case.rows
    )
    (folder / "job.yaml").write_text(yaml.safe_dump(case.job))
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["cell"], *([cell] for cell in cells)])
    report = measure([*GPUPLAN, "run", folder / "job.yaml", folder / "in.csv", "-o", folder / "out.csv"]).report
    own = report["generate_seconds"]
    return [case.job["model"], case.rows, best, f"{theirs:.1f}", f"{own:.1f}", f"{theirs / own:.2f}", peaks(report)]


def main() -> None:
    with open(sys.argv[1], newline="") as file:
        lines = (
            line.partition(":")[2].strip() for row in csv.DictReader(file) for line in row["dialogue"].splitlines()
        )
        texts = list(filter(None, dict.fromkeys(lines)))  # all different, since gpuplan runs a repeat only once
    results = []
    for name in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(name, texts, Path(folder)))
        print(*results[-1], file=sys.stderr)
    header = ["model", "rows", "peer's batch", "peer, s", "gpuplan, s", "speed-up", "peak: predicted / measured, MiB"]
    print(table(header, results))


if __name__ == "__main__":
    main()
