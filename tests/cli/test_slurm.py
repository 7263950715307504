"""`submit` on a real one-node Slurm, in its own network namespace. It needs root, slurm-wlm, munge and iproute2."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from gpuplan.errors import BadInput
from gpuplan.launcher.offline.browsing.saved_table import SavedTable
from tests.support.commands import GPUPLAN, TableJob, as_in_csv, gpuplan, until, with_fault
from tests.support.hub import SECOND
from tests.support.models import Plain, sentences

pytestmark = pytest.mark.slurm
SCRIPTS = Path(__file__).parents[1] / "support" / "slurm"
TEXTS = sentences(60)


class Slurm:
    def __init__(self, folder, namespace):
        self.inside = ["nsenter", f"--net=/run/netns/{namespace}"]
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf"}

    def __call__(self, *command, cwd=None, env=None):
        environment = os.environ | self.env | (env or {})
        done = subprocess.run([*self.inside, *command], env=environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, job, *flags, inner=("--devices", "cpu", "--batch", "2"), env=None):
        command = [*GPUPLAN, "submit", "--scheduler", "slurm", "--hardware", "2xa100-40gb", "--submit", *flags]
        run = ["run", "job.yaml", "in.csv", "-o", "out.csv", "--report", "report.json", *inner]
        return self(*command, "--", *run, cwd=job.folder, env={"RUN_MARK": job.mark} | (env or {})).split()[-1]

    def show(self, id, field="JobState"):
        return re.search(rf"\b{field}=(\S*)", self("scontrol", "show", "job", id))[1]

    def wait_until_requeued(self, id):
        """Slurm starts it again after `cred_expire`. Hurried into the second of its requeue, the job would fail."""
        until(lambda: self.show(id) == "PENDING")
        self("scontrol", "update", f"job={id}", "TimeLimit=10")


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not all(map(shutil.which, ("sbatch", "munged", "ip", "nsenter"))):
        pytest.skip("needs root, slurm-wlm, munge and iproute2")
    namespace = f"gpuplan-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        try:
            subprocess.run([SCRIPTS / "up", folder, namespace], check=True)
            yield Slurm(folder, namespace)
        finally:
            subprocess.run(
                [*Slurm(folder, namespace).inside, "scancel", "--me"], env=os.environ | Slurm(folder, "").env
            )
            subprocess.run([SCRIPTS / "down", folder, namespace])


def test_a_downloaded_job_is_requeued_timed_out_and_cancelled_and_loses_no_row(slurm, hub, tiny, tmp_path):
    job = TableJob(tmp_path, "lab/tiny", TEXTS)
    assert gpuplan("download", "lab/tiny").returncode == 0
    hub.commit = SECOND  # its README has changed since
    assert gpuplan("plan", "lab/tiny").returncode == 0
    (slow := tmp_path / "slow").touch()
    env = with_fault("slow", seconds=0.4, while_exists=slow)

    def until_more_are_answered():
        before = job.journalled()
        until(lambda: job.journalled() > before)

    id = slurm.submit(job, env=env)
    until_more_are_answered()
    slurm("scontrol", "requeue", id)
    slurm.wait_until_requeued(id)
    assert any(job.answers)
    until_more_are_answered()

    slurm("scontrol", "update", f"job={id}", "TimeLimit=1")  # the warning comes at Slurm's next check
    slurm.wait_until_requeued(id)
    assert slurm.show(id, "Restarts") == "2"
    until_more_are_answered()
    slurm("scancel", id)
    until(lambda: slurm.show(id) == "CANCELLED" and not job.processes())
    assert 0 < job.report["rows_not_reached"] < len(TEXTS)

    slow.unlink()
    id = slurm.submit(job, env=env)
    until(lambda: slurm.show(id) == "COMPLETED")
    plain = Plain(tiny("llama"))
    assert job.answers == [as_in_csv(plain.chat(text, 12)) for text in TEXTS]
    assert job.report["rows_resumed"] >= 3


def test_a_sites_flags_keep_the_gpus_and_a_job_that_finds_none_fails(slurm, tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), TEXTS[:2])
    slurm("scontrol", "create", "PartitionName=short", "Nodes=ALL", "MaxTime=5")
    flags = ["--directive", "--gres=lscratch:5", "--submit-flags", "--gres=lscratch:5 --mem-per-gpu=1G -p short"]
    id = slurm.submit(job, *flags, inner=())
    assert re.fullmatch(r"gres.gpu:1,gres.lscratch:5", slurm.show(id, "TresPerNode"))
    assert slurm.show(id, "TimeLimit") == "00:05:00"
    until(lambda: slurm.show(id) == "FAILED")
    assert "planned for GPUs" in next(tmp_path.glob("gpuplan-run-*.log")).read_text()


def test_sruns_ranks_each_run_a_table_of_their_own_but_share_one(slurm, tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), TEXTS[:2])
    shutil.copy(tmp_path / "in.csv", tmp_path / "0.csv")
    shutil.copy(tmp_path / "in.csv", tmp_path / "1.csv")
    run = f"{' '.join(GPUPLAN)} run job.yaml $((SLURM_PROCID % 2)).csv --devices cpu"
    said = slurm("srun", "-n", "3", "bash", "-c", run, cwd=job.folder)
    assert sorted(said.split()) == ["0.out.csv", "1.out.csv"]


def test_an_array_of_four_with_one_shard_killed_gives_the_unsharded_table(slurm, tiny, tmp_path):
    keys = {"temperature": 1.0, "seed": 5, "max_new_tokens": 4}
    texts = [*TEXTS[:32], *TEXTS[:8]]
    (tmp_path / "whole").mkdir()
    whole, job = (TableJob(folder, tiny("llama"), texts, **keys) for folder in (tmp_path / "whole", tmp_path))
    whole.run()
    (slow := tmp_path / "slow").touch()
    gathering = slurm.submit(job, "--array", "4", env=with_fault("slow", seconds=0.3, while_exists=slow))

    def is_under_way():
        with contextlib.suppress(BadInput):
            return any(row.number % 4 == 1 and row.state == "done" for row in SavedTable(job.output).all_rows())

    until(is_under_way)
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.environ().get("SLURM_ARRAY_TASK_ID") == "0":
                process.kill()
    slow.unlink()
    until(lambda: slurm.show(gathering) == "COMPLETED", seconds=300)
    assert job.output.read_bytes() == whole.output.read_bytes()
    assert 30 < job.report["rows_resumed"] < 40
