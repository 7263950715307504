"""Make the table for score.yaml: python examples/pairs.py summaries.csv pairs.csv

MTS-Dialog lists 100 rows for each system in turn. This puts the first two side by side.
"""

import csv
import sys

with open(sys.argv[1], newline="", encoding="utf-8-sig") as source:
    rows = list(csv.DictReader(source))
with open(sys.argv[2], "w", newline="", encoding="utf-8") as target:
    pairs = zip(rows[:100], rows[100:200], strict=True)
    lines = ([a["ID"], a["Reference Summary"], a["Automatic Summary"], b["Automatic Summary"]] for a, b in pairs)
    csv.writer(target).writerows([["ID", "reference", "first", "second"], *lines])
