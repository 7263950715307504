import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuplan.launcher.monitor.registry import list_runs
from tests.support.clusters import ADDRESS, Cluster
from tests.support.commands import TableJob, until, with_fault
from tests.support.inline import run_inline
from tests.support.models import sentences
from tests.support.nvml import card, uuid
from tests.support.pictures import picture, save_tiny_vlm

SURVEY = f"""
import json, time, ray
from gpuplan.launcher.cluster.membership import Membership
from gpuplan.launcher.cluster.ray_executor import survey
from gpuplan.planner.plan import Constraints

@ray.remote(num_gpus=1, num_cpus=0)
class Neighbour:
    def cards(self):
        return ray.get_gpu_ids()

ray.init("{ADDRESS}")
neighbour = Neighbour.remote()
theirs = ray.get(neighbour.cards.remote())
while ray.available_resources()["GPU"] > 2:
    time.sleep(0.05)
(machine,) = survey(Membership(Constraints(), wait=False), Constraints(), print).values()
print(json.dumps([theirs, [[device.uuid, device.free_bytes >> 30] for device in machine.devices]]))
"""


def test_a_node_joins_another_is_killed_and_the_output_is_a_local_runs(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), sentences(150), temperature=0.8, seed=1)
    job.run()
    local = job.output.read_bytes()
    job.output.unlink()
    job.journal.unlink()
    with Cluster() as cluster:
        (brake := tmp_path / "brake").touch()
        slow = with_fault("slow", seconds=0.2, while_exists=brake)
        cluster.add_node(env=slow)
        run = job.start("--ray", ADDRESS, "--batch", 4, preexec_fn=cluster.enter, env=cluster.env)
        until(lambda: job.journalled() or run.poll() is not None)
        second = cluster.add_node(env=slow)
        until(lambda: run.poll() is not None or working() == 2)
        cluster.kill(second)
        brake.unlink()
        job.wait(run)
    assert job.output.read_bytes() == local
    assert job.recoveries == ["node_joined", "node_lost"]
    assert "; redoing " in job.report["recoveries"][1]["text"]
    assert len({device["node"] for device in job.report["plan"]["devices"]}) == 2


def working():
    return sum(worker.state == "working" for run in list_runs() if run.progress for worker in run.progress.workers)


def test_a_chain_of_images_a_schema_a_score_and_an_embedding_gives_a_local_runs_cells(tiny, tmp_path):
    (image := tmp_path / "red.png").write_bytes(picture("red"))
    tasks = {
        "look": {"prompt": "What is it?", "images": "text", "schema": {"maxLength": 5, "type": "string"}},
        "odds": {"kind": "score", "prompt": "{id} is {look_result}"},
        "place": {"kind": "embed", "model": str(tiny("llama")), "prompt": "{id} is {look_result}"},
    }
    model = save_tiny_vlm(tmp_path / "vlm", "idefics3")
    job = TableJob(tmp_path, model, [image] * 2, "out.jsonl", prompt=None, max_new_tokens=40, tasks=tasks)
    with Cluster() as cluster:
        cluster.add_node()
        job.run("--ray", ADDRESS, preexec_fn=cluster.enter, env=cluster.env)
    local = run_inline(job.keys, tmp_path / "in.csv")
    rows = [json.loads(line) for line in job.output.read_bytes().splitlines()]
    assert all(step["devices"][0]["node"] for step in job.report["steps"])
    assert [row["look_result"] for row in rows] == local["look_result"]
    for column in ("odds_logprob", "place_embedding"):
        np.testing.assert_allclose([row[column] for row in rows], local[column], atol=1e-4)


def test_a_node_offers_only_the_gpus_that_ray_grants(nvml):
    nvml.set(card(), card(), card(), card(processes=[(4242, 20)]))
    with Cluster() as cluster:
        cluster.add_node("--num-gpus=3", env={"CUDA_VISIBLE_DEVICES": "1,2,3"})
        command = [*cluster.inside, sys.executable, "-c", SURVEY]
        done = subprocess.run(command, env=os.environ | cluster.env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    (theirs,), ours = json.loads(done.stdout.splitlines()[-1])
    assert sorted(ours) == [[uuid(n), 27 if n == 3 else 47] for n in (1, 2, 3) if n != int(theirs)]


@pytest.mark.exhaustive
def test_ray_local_starts_a_cluster_and_leaves_nothing_running(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), sentences(6))
    with Cluster() as namespace:
        job.run("--ray", "local", preexec_fn=namespace.enter, env={"RAY_TMPDIR": namespace.folder})
        until(lambda: not job.processes())
    assert (job.report["rows"], job.report["rows_failed"], job.recoveries) == (6, 0, [])
    assert job.report["devices"][0]["node"]
    assert job.report["devices"][0]["measured_peak_bytes"] > 0


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--ray", ADDRESS], 1, "no Ray cluster answers"),
        (["--ray", "ray://head:10001"], 2, "HOST:PORT"),
        (["--ray", "local", "--devices", "0,1"], 2, "Ray that grants the GPUs"),
    ],
)
def test_a_cluster_that_cannot_be_used_gets_a_clear_message(flags, status, words, tmp_path):
    with Cluster() as namespace:
        assert words in TableJob(tmp_path, "a/model", ["x"]).run(*flags, status=status, preexec_fn=namespace.enter)


@pytest.mark.exhaustive
def test_what_a_run_asks_of_the_autoscaler_is_taken_back_when_it_is_stopped(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), ["x"])

    def is_asked():
        command = [*cluster.inside, Path(sys.executable).with_name("ray"), "status", "--address", ADDRESS]
        return "'GPU'" in subprocess.run(command, env=os.environ | cluster.env, capture_output=True, text=True).stdout

    with Cluster() as cluster:
        cluster.add_node()
        run = job.start(
            "--ray", ADDRESS, "--devices", "", "--max-gpus", 1, "--wait", preexec_fn=cluster.enter, env=cluster.env
        )
        until(is_asked)
        run.send_signal(signal.SIGINT)
        run.wait()
        until(lambda: not is_asked())
