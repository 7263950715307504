"""A site's directives, joined with gpuplan's as each scheduler's manual requires."""

import pytest

from gpuplan.launcher.submit.schedulers import SCHEDULERS, Resources, Submission


def joined(scheduler, *site, flags="", **more):
    submission = Submission("j", Resources(gpus=2, cpus=5, memory=12, time=3600), list(site), flags, **more)
    return [*SCHEDULERS[scheduler].directives(submission), submission.flags]


@pytest.mark.parametrize(
    ("scheduler", "site", "flags", "present", "absent"),
    [
        ("slurm", ["--gres=lscratch:50"], "", ["--gres=gpu:2,lscratch:50"], "--gres=lscratch"),
        ("slurm", [], "--gres lscratch:50 -p a", ["--gres=gpu:2,lscratch:50 -p a"], "--gres lscratch"),
        ("slurm", ["--gres=gpu:a100:4", "--gres=tmp:1"], "", ["--gres=gpu:a100:4,tmp:1"], "gpu:2"),
        ("slurm", ["--gres=gpumem:20g"], "", ["--gres=gpu:2,gpumem:20g"], "=gpumem"),
        ("slurm", [], "--mem-per-gpu=8G", ["--gres=gpu:2"], "--mem="),
        ("slurm", [], "--gpus=4 --cpus-per-gpu=2", ["--mem=12G"], "--gres"),
        ("sge", ["-l gpu_type=A100,gpu_c=7.0", "-l gpu_memory=40G"], "", ["-l gpu=2", "-l mem_free=12G"], "\0"),
        ("sge", ["-l h_vmem=8G,gpus=1"], "", ["-l h_rt=01:00:00"], "-l gpu=2"),
        ("pbs", [], "-l ngpus=1", ["-l ncpus=5", "-l mem=12gb"], "select"),
        ("pbs", ["-l select=1:ncpus=8"], "", ["-l select=1:ncpus=8:ngpus=2", "-k doe"], "mem="),
        ("pbs", ["-l nodes=1:ppn=8"], "", ["-l nodes=1:ppn=8:gpus=2"], "-k"),
    ],
)
def test_what_a_site_asks_for_replaces_only_the_same_resource(scheduler, site, flags, present, absent):
    lines = joined(scheduler, *site, flags=flags)
    assert set(present) <= set(lines)
    assert absent not in " ".join(lines)


def test_variables_are_passed_on_by_name():
    assert "-v HF_TOKEN,GPUPLAN_API_KEY" in joined("sge", passed_on=["HF_TOKEN", "GPUPLAN_API_KEY"])
    assert "-v HF_TOKEN,A=1" in joined("pbs", "-v A=1", passed_on=["HF_TOKEN"])


def test_a_run_is_warned_before_its_time_limit():
    assert "--signal=B:USR1@120" in joined("slurm", resumes=True)
    assert "-l s_rt=00:58:00" in joined("sge", resumes=True)
