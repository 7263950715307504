"""A half-done run of commit 06a2d8f keeps its answers, and what it scored by a faulty formula is scored again.

06a2d8f/ is as that commit left it after `gpuplan run job.yaml in.csv -o out.csv --limit 3`.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import gpuplan, read_csv

HERE = Path(__file__).parent


def test_answers_stay_and_outdated_scores_vectors_and_metrics_do_not(tmp_path):
    folder = shutil.copytree(HERE / "06a2d8f", tmp_path / "run")
    shutil.copytree(HERE / "run/model", folder / "model")
    shutil.copy(folder / "partial.csv", folder / "out.csv")
    (folder / "folder").rename(folder / "out.csv.gpuplan")
    done = gpuplan("run", "job.yaml", "in.csv", "-o", "out.csv", "--devices", "cpu", cwd=folder)
    assert done.returncode == 0, done.stderr
    old, new = read_csv(folder / "partial.csv"), read_csv(folder / "out.csv")

    def same(column):
        return [before[column] == after[column] for before, after in zip(old, new, strict=False)]

    assert len(new) == 4
    assert same("say_result") == [True] * 3  # sampled, so only the journal has them
    assert same("like_logprob") == [False, True, True]
    assert float(new[0]["like_logprob"]) == pytest.approx(-0.76, abs=0.01)  # " Paris" is one token
    assert same("embed_embedding") == [True, False, True]  # "[SEP]"
    assert len(json.loads(new[1]["embed_embedding"])) == 384
    assert (old[2]["other_rouge1"], new[2]["other_rouge1"]) == ("0.0", "1.0")
    assert all(float(row["rate_score"]) < 0 for row in new)  # the head's own number, and no probability
