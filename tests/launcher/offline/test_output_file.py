"""Nothing at the output's path is lost, and neither are the answers. The jobs are metrics, and load no model."""

import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.job.table import write_table
from gpuplan.launcher import run_lock
from gpuplan.launcher.ipc.commands import Data, InMemoryTable, RunConfig, folder_for
from gpuplan.launcher.ipc.events import Notice, Progress
from gpuplan.launcher.offline.runner import OfflineRunner
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl
from gpuplan.planner.plan import Constraints
from tests.support.commands import read_csv

TABLE = InMemoryTable(("a", "b"), [(f"the cat {n}", "the dog") for n in range(5)])


def run(output, metric="rouge", limit=None, meanwhile=lambda: None, **flags):
    """What the run said. `meanwhile` is called in its middle."""
    job = read_job({"metrics": [{"reference": "a", "prediction": "b", "use": [metric]}]})
    config = RunConfig(job, Data(TABLE, limit=limit), Constraints(), folder_for(output), output, **flags)
    said = []

    def emit(event):
        if isinstance(event, Progress):
            meanwhile()
        said.append(event.text if isinstance(event, Notice) else "")

    folder, executor = RunDir(config.folder), LocalExecutor.live(config.constraints, needs_worker=False)
    try:
        OfflineRunner(config, RowStore(job, config.data), folder, executor, RunControl(), emit).run()
    finally:
        folder.close()
    return "".join(said)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results" / "out.csv"


@pytest.mark.parametrize("change", [{"metric": "bleu"}, {"limit": 2}])
def test_a_finished_table_is_kept_when_another_job_takes_its_place(change, output):
    run(output)
    finished = output.read_bytes()
    said = run(output, **change)
    (kept,) = (folder_for(output) / "replaced").iterdir()
    assert str(kept) in said
    assert kept.read_bytes() == finished != output.read_bytes()


def test_a_table_that_is_only_continued_or_is_overwritten_on_request_is_not_kept(output):
    assert run(output, limit=2) + run(output) + run(output) + run(output, "bleu", overwrite=True) == ""
    assert not (folder_for(output) / "replaced").exists()


def test_a_file_saved_there_during_the_run_is_left_alone(output):
    with pytest.raises(BadInput, match="saved by something else"):
        run(output, meanwhile=lambda: output.write_text("mine"))
    assert output.read_text() == "mine"
    assert len(read_csv(folder_for(output) / "out.csv")) == 5
    assert sorted(os.listdir(output.parent)) == ["out.csv", "out.csv.gpuplan"]


def test_a_write_that_was_killed_leaves_no_draft_and_no_licence_to_overwrite(output):
    run(output, limit=2)
    if not (child := os.fork()):
        write_table(output, ["a"], [("x",)], None, {}, move_into_place=lambda *_: os._exit(0))
    os.waitpid(child, 0)
    assert len(os.listdir(output.parent)) == 3
    output.write_text("mine")
    with pytest.raises(BadInput, match="has been changed"):
        run(output)
    assert sorted(os.listdir(output.parent)) == ["out.csv", "out.csv.gpuplan"]


def test_a_folder_that_is_removed_is_made_again_with_its_journal(output):
    run(output, limit=2)
    run(output, meanwhile=lambda: shutil.rmtree(output.parent))
    assert all(row["b_rouge1"] for row in read_csv(output))
    run(output, meanwhile=lambda: pytest.fail("a row was scored again"))


def test_where_the_folder_cannot_be_made_again_the_table_goes_to_the_cache(output):
    def block():
        shutil.rmtree(output.parent)
        output.parent.write_text("a file in its place")

    with pytest.raises(GpuplanError, match="cannot be made") as caught:
        run(output, meanwhile=block)
    assert len(read_csv(str(caught.value).split()[-1].rstrip("."))) == 5


def test_where_flock_does_not_reach_other_hosts_the_heartbeat_does(tmp_path, monkeypatch):
    code = (
        "import socket, sys, pathlib; socket.gethostname = lambda: 'node7'\n"
        "from gpuplan.launcher.run_dir import RunDir\n"
        "held = RunDir(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 1.5)
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(GpuplanError, match="on node7"):
            RunDir(tmp_path)
        other.kill()
    ours = RunDir(tmp_path)
    (tmp_path / "lock").write_text("7 node8")  # as if it had been taken while this process was suspended
    with pytest.raises(GpuplanError, match="on node8"):
        ours.keep()
    ours.close()
