"""The judge example beside a script that generates free text and parses its lines.

python -m benchmarks.judge summaries.csv [--rows 40]
python -m benchmarks.judge summaries.csv --pivot pairs.csv    (only writes the table for examples/score.yaml)
"""

import argparse
import csv
import re
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.measure import EXAMPLES, GPUPLAN, measure, table
from gpuplan.job.fields import format_request
from gpuplan.job.spec import read_job


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def two_systems(summaries: Path, target: Path) -> None:
    """MTS-Dialog lists 100 rows for each system in turn. This puts the first two side by side."""
    rows = rows_of(summaries)
    with target.open("w", newline="", encoding="utf-8") as file:
        pairs = zip(rows[:100], rows[100:200], strict=True)
        lines = ([a["ID"], a["Reference Summary"], a["Automatic Summary"], b["Automatic Summary"]] for a, b in pairs)
        csv.writer(file).writerows([["ID", "reference", "first", "second"], *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--pivot", type=Path)
    arguments = parser.parse_args()
    if arguments.pivot:
        return two_systems(arguments.data, arguments.pivot)
    job = read_job(EXAMPLES / "judge.yaml")
    fields, rows = job.answer_fields, rows_of(arguments.data)[: arguments.rows]
    with tempfile.TemporaryDirectory() as name:
        data, free, output = Path(name, "data.csv"), Path(name, "free.yaml"), Path(name, "out.csv")
        with data.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        prompt = f"{job.prompt}\n{format_request(fields)}"  # word for word what gpuplan asks
        free.write_text(yaml.safe_dump({"model": job.model, "prompt": prompt, "max_new_tokens": 100}))
        dtype = ["--dtype", arguments.dtype]
        script = measure([sys.executable, Path(__file__).with_name("by_hand.py"), free, data, "--batch", 10, *dtype])
        ours = measure([*GPUPLAN, "run", EXAMPLES / "judge.yaml", data, "-o", output, *dtype])
        scored = sum(all(row[field.name] in field.options for field in fields) for row in rows_of(output))

    def parses(answer: str) -> bool:
        found = ((field, re.search(rf"^\W*{field.name}\W*(\d+)", answer, re.MULTILINE)) for field in fields)
        return all(match and match[1] in field.options for field, match in found)

    lines = [
        [who, f"{run.report['generate_seconds']:.1f}", f"{run.process_seconds:.1f}", f"{whole} of {len(rows)}"]
        for who, run, whole in (
            ("script", script, sum(map(parses, script.report["answers"]))),
            ("gpuplan", ours, scored),
        )
    ]
    ratios = (
        script.report["generate_seconds"] / ours.report["generate_seconds"],
        script.process_seconds / ours.process_seconds,
    )
    lines.append(["ratio", *(f"{ratio:.2f}" for ratio in ratios), ""])
    print(table([arguments.dtype, "generating, s", "whole process, s", "rows with every score"], lines))


if __name__ == "__main__":
    main()
