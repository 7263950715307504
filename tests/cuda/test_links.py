"""Link tests between the stand-in's cards. Its NCCL delivers zeros, and its plain copies deliver their bytes."""

import pytest

from tests.cuda.jobs import CudaJob
from tests.support import nullcuda
from tests.support.commands import with_fault

pytestmark = pytest.mark.cuda_stand_in


@pytest.fixture
def job(hollow, tmp_path):
    return CudaJob(tmp_path, hollow("llama-3.2-3b", 2), rows=8, max_new_tokens=8)


def test_a_model_spread_over_a_corrupting_link_copies_through_host_memory(job):
    machine = nullcuda.environment("t4", cards=2, bad_peer_copies=True)
    job.run_on("t4", "--engine", "generate", "--pipeline", 2, cards=2, fault={}, machine=machine)
    assert job.recoveries == ["link"]
    assert "corrupted (1,024 of 1,024 numbers in a copy between cards); routing through host memory" in job.said
    assert len(job.rows) == 8
    assert job.counts.peer_copies == 1  # the pattern that found the fault


def test_a_bad_nccl_link_is_tried_without_p2p_and_then_through_host_memory(job, tmp_path):
    job.run_on("3090", "--pipeline", 2, cards=2, fault=with_fault("nccl_setting", log=tmp_path / "settings"))
    assert job.recoveries == ["link", "link"]
    assert job.said.index("NCCL_P2P_DISABLE=1") < job.said.index("routing through host memory")
    assert (tmp_path / "settings").read_text().split() == ["None", "None", "1", "1"]
    assert len(job.rows) == 8


def test_a_rank_that_starts_late_is_not_taken_for_a_hung_link(job, tmp_path):
    fault = with_fault("slow_start", seconds=15, once_in=tmp_path / "late")
    job.run_on("a100", "--tensor", 2, "--hang-seconds", 12, cards=2, fault=fault)
    assert job.recoveries == []
    assert len(job.rows) == 8
