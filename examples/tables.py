"""Make the examples' tables: python examples/tables.py MTS_DIALOG_FOLDER OUT_FOLDER

It reads MTS-Dialog's summaries.csv, which lists 100 rows for each system in turn, and summary-scores.csv.
"""

import csv
import json
import re
import sys
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def pair(one: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    """Two systems' summaries side by side, for score.yaml."""
    summaries = {"first": one["Automatic Summary"], "second": other["Automatic Summary"]}
    return {"ID": one["ID"], "reference": one["Reference Summary"]} | summaries


def rated(row: dict[str, str], scores: dict[str, str]) -> dict[str, str]:
    """A summary with the factual F1 that the study's people gave it, for chain.yaml."""
    texts = {"dialogue": row["Dialogue"], "reference": row["Reference Summary"], "summary": row["Automatic Summary"]}
    return {"ID": row["ID"]} | texts | {"people": scores["FactualF1"]}


def batch_request(row: dict[str, str]) -> dict[str, object]:
    """A dialogue up to the doctor's last words, for chats.yaml. The model plays the patient."""
    turns = re.findall(r"^\s*(\w+): (.+)", row["Dialogue"], re.MULTILINE)
    messages = [{"role": "user" if who == "Doctor" else "assistant", "content": text.strip()} for who, text in turns]
    while len(messages) > 1 and messages[-1]["role"] != "user":
        messages.pop()
    return {"custom_id": row["ID"], "method": "POST", "url": "/v1/chat/completions", "body": {"messages": messages}}


def drawn(folder: Path, colour: str, shape: str) -> dict[str, str]:
    image = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        pen.polygon([(128, 40), (216, 216), (40, 216)], fill=colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((48, 48, 208, 208), fill=colour)
    image.save(folder / f"{colour}-{shape}.png")
    return {"image": f"{colour}-{shape}.png", "true_colour": colour, "true_shape": shape}


def main(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    rows, scores = read(source / "summaries.csv"), read(source / "summary-scores.csv")
    write(target / "pairs.csv", list(map(pair, rows[:100], rows[100:200])))
    write(target / "rated.csv", list(map(rated, rows[:100], scores[:100])))
    (target / "chats.jsonl").write_text("".join(json.dumps(batch_request(row)) + "\n" for row in rows[:100]))
    kinds = product(("red", "green", "blue"), ("circle", "square", "triangle"))
    write(target / "shapes.csv", [drawn(target, colour, shape) for colour, shape in kinds])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
