"""Every recipe in docs/recipes.md, as it is written there but for its models, which are tiny."""

import csv
import os
import re
import shlex

import pytest

from tests.support.commands import ROOT, gpuplan, read_csv
from tests.support.models import sentences

PAGE = (ROOT / "docs" / "recipes.md").read_text()
RECIPES = {section.partition("\n")[0]: section for section in PAGE.split("\n## ") if "```sh" in section}
# What each says, and a column of the table that it writes.
EXPECTED = {
    "Label a table, and check the labels": (
        r"shop north +accuracy \S+ \[(.|\n)*6 from the journal",
        "reviews.out.csv",
        "label",
    ),
    "Compare two systems": (r"winner +n 6 .*\[", "compared.csv", "winner"),
    "A cascade": ("large_label less small_label: accuracy", "cascade.csv", "large_label"),
    "Is 4-bit good enough?": (r"Agrees with 1: (.|\n)*nf4", None, None),
    "A night's queue": ("Answered 6 of 6", "second.csv", "winner"),
    "A Slurm array": ("--array=0-7(.|\n)*--dependency=afterany:7", None, None),
}


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_runs(title, tiny, tmp_path):
    for name, keys in re.findall(r"```yaml\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        keys = re.sub(r"Qwen/Qwen3-[48]B", str(tiny("llama")), keys.replace("Qwen/Qwen3-32B", str(tiny("qwen3"))))
        (tmp_path / name).write_text(keys)
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        rows = ([text, "positive", "north", text[:9], text[-9:]] for text in sentences(6))
        csv.writer(file).writerows([["text", "gold", "shop", "old", "new"], *rows])
    (sbatch := tmp_path / "sbatch").write_text('#!/bin/sh\ncat >&2\necho "$@" >&2\necho 7\n')
    sbatch.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}

    said = ""
    for line in re.search(r"```sh\n(.*?)```", RECIPES[title], re.DOTALL)[1].splitlines():
        done = gpuplan(*shlex.split(line, comments=True)[1:], cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stderr
        said += done.stdout + done.stderr
    words, table, column = EXPECTED[title]
    assert re.search(words, said), said
    assert not table or [bool(row[column]) for row in read_csv(tmp_path / table)] == [True] * 6
