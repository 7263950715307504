"""Running out of memory in torch's own CUDA allocator, and a graph that cannot be captured."""

import subprocess
import sys

import pytest

from tests.cuda.jobs import MIB, CudaJob, assert_peaks_as_planned
from tests.support import nullcuda
from tests.support.commands import until, with_fault

pytestmark = pytest.mark.cuda_stand_in
NEIGHBOUR = """
import sys, torch
free_bytes, _ = torch.cuda.mem_get_info()
input()
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print("holding", flush=True)
input()
"""


@pytest.fixture
def job(hollow, tmp_path):
    return CudaJob(tmp_path, hollow("llama-3.2-3b", 2))


def assert_whole(job):
    assert (len(job.rows), job.report["rows_failed"], job.report["rows_not_reached"]) == (300, 0, 0)


def test_an_underestimate_on_an_empty_card_keeps_its_batch(job):
    job.run_on("h100", fault=with_fault("underestimate", mib=2048, over_tokens=1500))
    assert job.recoveries == ["budget_raised"]
    assert_whole(job)
    report = job.report
    report["devices"][0]["predicted_peak_bytes"] += 2048 * MIB  # what the plan was not told
    assert_peaks_as_planned(report)


def test_an_underestimate_never_takes_more_than_max_memory(job):
    job.run_on("a100", "--max-memory", "4GiB", fault=with_fault("underestimate", mib=2048, over_tokens=1500))
    assert job.recoveries[:2] == ["budget_raised", "out_of_memory"]
    assert "batch 300 -> 150" in job.said
    assert_whole(job)
    assert job.report["devices"][0]["measured_peak_bytes"] <= 4096 * MIB


def test_an_underestimate_restarts_a_split_with_its_batch(job):
    job.run_on("3090", "--pipeline", 2, cards=2, fault=with_fault("underestimate", mib=2048, over_tokens=1500))
    assert job.recoveries == ["budget_raised"]
    assert "starting again with all that is on offer" in job.said
    assert_whole(job)


def test_a_neighbour_that_fills_the_card_is_named_and_the_batch_shrinks(job, tmp_path):
    machine = nullcuda.environment("t4")
    command = [sys.executable, "-c", NEIGHBOUR, str(16 * MIB)]
    with subprocess.Popen(command, env=machine, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as neighbour:
        fault = with_fault("first_rows_wait", flag=tmp_path / "waiting")
        run = job.start("--devices", "0", env=machine | fault)
        until((tmp_path / "waiting").exists)
        print(file=neighbour.stdin, flush=True)
        assert neighbour.stdout.readline() == "holding\n"
        (tmp_path / "waiting").unlink()
        said = job.wait(run)
        print(file=neighbour.stdin, flush=True)
    assert "budget_raised" not in job.recoveries
    assert f"pid {neighbour.pid}" in said
    assert "batch 300 -> 150" in said
    assert_whole(job)
    (device,) = job.report["devices"]
    assert device["measured_peak_bytes"] <= device["predicted_peak_bytes"]


@pytest.mark.parametrize(("model", "quantize"), [("llama-3.2-3b", "nf4"), ("qwen3-30b-a3b", "never")])
def test_running_out_of_memory_while_weights_are_converted_is_survived(model, quantize, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow(model, 2), quantize=quantize)
    job.run_on("3090", fault=with_fault("conversion_fails", how="memory", once_in=tmp_path / "failed"))
    assert job.recoveries == ["budget_raised"]
    assert "CUDA out of memory" in job.said
    assert_whole(job)
    assert_peaks_as_planned(job.report)


def test_another_error_while_weights_are_converted_is_named(job, tmp_path):
    job.edit(quantize="nf4")
    job.run_on("3090", fault=with_fault("conversion_fails", how="no such block size", once_in=tmp_path / "x"), status=1)
    assert "ValueError: no such block size" in job.said
    assert "above report" not in job.said


def test_a_run_does_without_graphs_whose_capture_fails(job):
    job.run_on("h100", machine=nullcuda.environment("h100", bad_captures=True))
    assert "running without CUDA graphs" in job.said
    assert (job.recoveries, job.counts.replays) == (["path_dropped"], 0)
    assert_whole(job)


def test_a_forward_that_fails_before_its_capture_is_waited_for():
    script = """
import pytest, torch
from gpuplan.launcher.engine.cuda_graphs import cuda_capture
waits = []
torch.cuda.Stream.wait_stream = lambda waiter, _: waits.append(waiter == torch.cuda.default_stream())
with pytest.raises(ZeroDivisionError):
    cuda_capture()(lambda: 1 / 0)
print(waits)
"""
    done = subprocess.run([sys.executable, "-c", script], env=nullcuda.environment(), capture_output=True, text=True)
    assert done.stdout == "[False, True]\n", done.stderr


def test_a_failed_capture_leaves_the_stream_as_it_was():
    script = """
import pytest, torch
from gpuplan.launcher.engine.cuda_graphs import cuda_capture
ones = torch.ones(4, device="cuda")
with pytest.raises(RuntimeError, match="capture"):
    cuda_capture()(lambda: ones + 1)
print(torch.cuda.current_stream() == torch.cuda.default_stream())
"""
    machine = nullcuda.environment(bad_captures=True)
    done = subprocess.run([sys.executable, "-c", script], env=machine, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


@pytest.mark.real_start
def test_a_worker_whose_imports_start_cuda_starts_afresh(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 2), rows=4)
    env = nullcuda.environment("t4", 2) | with_fault("starts_cuda_on_import", pid_in=tmp_path / "pid")
    process = job.start("--devices", "1", env=env)
    (worker,) = until(lambda: job.processes("launcher.worker.main"))
    job.wait(process)
    assert (worker.pid, job.recoveries) == (int((tmp_path / "pid").read_text()), [])
