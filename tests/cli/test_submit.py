import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from gpuplan.cli import main
from gpuplan.launcher.batch_job import requeue
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from tests.support.commands import TableJob, gpuplan
from tests.support.models import sentences

SHELLCHECK = Path(sys.executable).with_name("shellcheck")
# As sbatch(1), Grid Engine's qsub(1) and complex(5), and OpenPBS's qsub(1B) and pbs_resources(7B) spell them.
DIRECTIVES = {
    "slurm": "#SBATCH --job-name=my_job|#SBATCH --output=my_job-%j.log|#SBATCH --open-mode=append|#SBATCH --requeue|"
    "#SBATCH --nodes=1|#SBATCH --ntasks=1|#SBATCH --gres=gpu:2|#SBATCH --cpus-per-task=5|#SBATCH --mem=12G|"
    "#SBATCH --time=00:11:00|#SBATCH --signal=B:USR1@120",
    "sge": "#$ -N my_job|#$ -S /bin/bash|#$ -cwd|#$ -j y|#$ -r y|#$ -l gpu=2|#$ -l mem_free=12G|#$ -l h_rt=00:11:00|"
    "#$ -l s_rt=00:09:00",
    "pbs": "#PBS -N my_job|#PBS -S /bin/bash|#PBS -j oe|#PBS -r y|#PBS -k doe|"
    "#PBS -l select=1:ncpus=5:ngpus=2:mem=12gb|"
    "#PBS -l walltime=00:11:00",
}


@pytest.fixture
def submit(capsys):
    def call(*arguments, scheduler="slurm", hardware="2xa100-40gb", status=0):
        assert main(["submit", "--scheduler", scheduler, "--hardware", hardware, *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        if out:
            subprocess.run([SHELLCHECK, "-"], input=out, text=True, check=True)
        return out or err

    return call


@pytest.mark.parametrize("scheduler", DIRECTIVES)
def test_a_script_asks_for_what_the_plan_needs(scheduler, submit, tiny, tmp_path):
    TableJob(tmp_path, tiny("llama"), sentences(4))
    inner = ["run", tmp_path / "job.yaml", tmp_path / "in.csv", "--replicas", 2]
    lines = submit("--name", "my job", "--", *inner, scheduler=scheduler).splitlines()
    directives = [line for line in lines if line.startswith(("#SBATCH", "#$", "#PBS")) and " -v " not in line]
    assert directives == DIRECTIVES[scheduler].split("|")
    assert lines[-1].endswith("--max-gpus 2") == (scheduler != "slurm")


def test_a_server_never_runs_without_the_key_that_it_was_submitted_with(submit, tiny, monkeypatch):
    monkeypatch.setenv("GPUPLAN_API_KEY", "hunter2")
    script = submit("--", "serve", tiny("llama"), "--port", 0, scheduler="pbs")
    assert not re.search("^#PBS.*API_KEY", script, re.MULTILINE)
    assert "hunter2" not in script
    monkeypatch.delenv("GPUPLAN_API_KEY")
    Path(re.search("GPUPLAN_API_KEY_PATH=(.*)", script)[1]).unlink()
    assert (
        "cannot read GPUPLAN_API_KEY_PATH"
        in subprocess.run(["bash", "-c", script], capture_output=True, text=True).stderr
    )


def test_weights_that_a_node_would_not_find_are_warned_of(submit, hub, tmp_path):
    assert "gpuplan download lab/tiny" in submit("-o", tmp_path / "job.sh", "--", "bench", "lab/tiny")


def test_the_body_runs_from_anywhere_whatever_the_names_and_resumes(submit, tiny, tmp_path, monkeypatch):
    (folder := tmp_path / 'it\'s $HOME; `a` "b" *').mkdir()
    job = TableJob(folder, tiny("llama"), sentences(4))
    monkeypatch.chdir(folder)
    inner = ["run", "job.yaml", "in.csv", "-o", "$(touch x) out.csv", "--report", "report.json", "--devices", "cpu"]
    script = submit("--setup", "echo set up", "--", *inner)
    assert gpuplan(*inner, "--limit", 2).returncode == 0
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["bash", "-c", script], cwd="/", env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["set up", "$(touch x) out.csv"], done.stderr
    assert (job.report["rows"], job.report["rows_resumed"]) == (4, 2)
    assert not (folder / "x").exists()


def test_the_bloom_examples_script_is_handed_to_qsub(submit, tmp_path, monkeypatch):
    transformers.BloomConfig(hidden_size=14336, n_layer=70, n_head=112, dtype="bfloat16").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    qsub = tmp_path / "qsub"
    qsub.write_text(
        f"#!{sys.executable}\nimport json, sys\n"
        "json.dump([sys.argv[1:], sys.stdin.read()], open(sys.argv[0] + '.got', 'w'))"
    )
    qsub.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("DTYPE", "int8")
    site = ["--directive", "-l rt_AF=1", "--directive", "-l h_rt=2:00:00", "--setup", "module load cuda/12.6"]
    handing = ["--omit", "gpus,memory", "--submit", "--submit-flags", "-g GROUP", "-o", tmp_path / "bloom.sh"]
    said = submit(*site, *handing, "--", "serve", tmp_path, scheduler="sge", hardware="8xa100-40gb")
    assert re.search(r"pipeline [5-8].*int8", said)
    flags, script = json.loads((tmp_path / "qsub.got").read_text())
    assert (flags, script) == (["-g", "GROUP"], (tmp_path / "bloom.sh").read_text())
    assert re.findall(r"#\$ -l (.*)", script) == ["rt_AF=1", "h_rt=2:00:00"]
    assert script.splitlines()[-3:-1] == ["export DTYPE=int8", "module load cuda/12.6"]
    subprocess.run([SHELLCHECK, tmp_path / "bloom.sh"], check=True)
    assert "needs" in submit("--", "bench", tmp_path, "--no-offload", status=3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "inspect"], "run, serve or bench"),
        (["--", "run", "job.yaml", "in.csv", "--fresh"], "at each requeue"),
        (["--", "run", "job.yaml", "in.csv", "--fersh"], "unrecognized"),
        (["--", "run", "job.yaml", "-"], "no standard input"),
        (["--", "run", "job.yaml", "in.csv", "-o", "a\n#$ -l gpu=8.csv"], "line break"),
        (["--directive=--array=0-7", "--", "run", "job.yaml", "in.csv"], "would all write one output"),
        (["--time", "2h", "--", "bench", "job.yaml"], "2:00:00"),
        (["--omit", "gpu", "--", "bench", "job.yaml"], "`gpus`"),
        (["-o", "in.csv", "--directive", "--partition=a", "--", "bench", "job.yaml"], "gpuplan did not write it"),
    ],
)
def test_mistakes_show_before_the_queue(arguments, words, submit, tiny, tmp_path, monkeypatch):
    TableJob(tmp_path, tiny("llama"), ["x"])
    monkeypatch.chdir(tmp_path)
    assert words in submit(*arguments, status=2)


def test_the_schedulers_log_is_closed_to_other_users(submit, tiny, tmp_path):
    script = submit("--setup", "test -d /absent || exit 0", "--", "bench", tiny("llama"))
    with (tmp_path / "job.log").open("w") as log:
        os.fchmod(log.fileno(), 0o644)
        subprocess.run(["bash", "-c", script], stdout=log, check=True)
    assert (tmp_path / "job.log").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("scheduler", "directive", "variable", "printed", "dependency"),
    [
        ("slurm", "#SBATCH --array=0-3", "SLURM_ARRAY_TASK_ID=2", "77;cluster", "--parsable --dependency=afterany:77"),
        ("sge", "#$ -t 1-4", "SGE_TASK_ID=3", "77.1-4:1", "-terse -hold_jid 77"),
        ("pbs", "#PBS -J 0-3", "PBS_ARRAY_INDEX=2", "77[].head", "-W depend=afterany:77[].head"),
    ],
)
def test_an_array_is_followed_by_the_job_that_gathers_it(
    scheduler, directive, variable, printed, dependency, tiny, tmp_path, monkeypatch
):
    TableJob(tmp_path, tiny("llama"), sentences(4))
    monkeypatch.chdir(tmp_path)
    program = tmp_path / ("sbatch" if scheduler == "slurm" else "qsub")
    program.write_text(f'#!/bin/sh\necho "$@" >> calls\necho Welcome\necho "{printed}"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    flags = ["--scheduler", scheduler, "--hardware", "a100", "--array", "4", "-o", "job.sh", "--submit"]
    assert main(["submit", *flags, "--", "run", "job.yaml", "in.csv"]) == 0
    assert (tmp_path / "calls").read_text().splitlines()[1] == dependency
    subprocess.run([SHELLCHECK, "job.sh", "job.gather.sh"], check=True)
    array, gathering = (Path(name).read_text().splitlines() for name in ("job.sh", "job.gather.sh"))
    assert (directive in array, directive in gathering, "--shard" in gathering[-1]) == (True, False, False)
    command = subprocess.check_output(["bash", "-c", f"{variable}; echo {array[-1]}"], text=True)
    assert command.endswith("--shard 2/4\n")


def test_a_shard_at_its_time_limit_requeues_itself_and_not_its_array(tmp_path, monkeypatch):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/call\n')
    scontrol.chmod(0o755)
    for name, value in {"JOB_ID": "77", "ARRAY_JOB_ID": "77", "ARRAY_TASK_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    requeue()
    assert (tmp_path / "call").read_text() == "requeue 77_0\n"
