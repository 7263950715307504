"""A real CUDA 13 build of torch, on a driver that is too old and on a card that it has no kernels for."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.commands import TableJob, gpuplan
from tests.support.nullcuda import environment

pytestmark = pytest.mark.cuda_stand_in
VERSION = torch.__version__.partition("+")[0]
CU126 = f"pip install torch=={VERSION}+cu126 --index-url https://download.pytorch.org/whl/cu126"


def test_a_run_on_an_old_driver_stops_before_it_looks_for_the_model(tmp_path):
    job = TableJob(tmp_path, "nobody/no-such-model", ["text"])
    said = job.run("--devices", 0, status=1, env=environment(old_driver=True) | {"HF_HUB_OFFLINE": "1"})
    assert "needs NVIDIA driver 580 or later" in said
    assert CU126 in said


def test_the_doctor_prints_the_command_for_a_v100_on_one_line():
    done = gpuplan("doctor", env=os.environ | environment("v100"))
    assert done.returncode == 1
    assert "has no kernels for GPU 0" in done.stdout
    assert CU126 in done.stdout


def test_a_build_that_suits_is_let_through_with_no_context_opened():
    script = """
import json, torch
from gpuplan.launcher.pool.placement.live_hardware import live_hardware
from gpuplan.launcher.pool.placement.software import installed_torch
from gpuplan.planner.plan import Constraints
live_hardware(Constraints())
card = live_hardware(Constraints()).devices[0]
print(json.dumps([installed_torch().archs, len(card.processes), torch.cuda.is_initialized()]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment("4090"))
    archs, processes, initialized = json.loads(printed)
    assert "sm_86" in archs
    assert (processes, initialized) == (0, False)
