"""A half-done int8 run of commit 06a2d8f, which packed with bitsandbytes, keeps its answers.

06a2d8f-int8/ is as that commit left it after `gpuplan run job.yaml in.csv -o out.csv --limit 2`.
"""

import shutil
from pathlib import Path

from tests.support.commands import gpuplan, read_csv

HERE = Path(__file__).parent


def test_its_answers_stay_and_it_says_once_that_the_rest_come_from_the_new_layout(tmp_path):
    folder = shutil.copytree(HERE / "06a2d8f-int8", tmp_path / "run")
    shutil.copytree(HERE / "run/model", folder / "model")
    shutil.copy(folder / "partial.csv", folder / "out.csv")
    (folder / "folder").rename(folder / "out.csv.gpuplan")

    def resume(rows):
        done = gpuplan("run", "job.yaml", "in.csv", "-o", "out.csv", "--devices", "cpu", "--limit", rows, cwd=folder)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stderr.split())

    said = resume(3)
    assert "2 rows already answered, in int8" in said
    assert "The rest come from gpuplan's own int8 layout" in said
    said = resume(4)
    assert ("3 rows already answered, in int8" in said, "bitsandbytes" in said) == (True, False)
    old, new = read_csv(folder / "partial.csv"), read_csv(folder / "out.csv")
    assert len(new) == 4
    assert [row["result_result"] for row in new[:2]] == [row["result_result"] for row in old]
