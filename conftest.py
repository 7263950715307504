import ctypes
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from gpuplan.planner.hardware.host import cache_folder
from tests.support import forking
from tests.support.nvml import Scenario

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Tests run side by side, and threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# `pytest &` in a script starts with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["HF_HUB_CACHE"] = str(cache_folder())  # models stay shared, though each test has a cache of its own
os.environ["GPUPLAN_CONFIG"] = os.devnull  # no test sees the site's defaults, or the user's
forking.install()


def pytest_runtest_setup(item):
    forking.enabled = not item.get_closest_marker("real_start")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("cuda_stand_in"):
        import torch

        if not (torch.version.cuda or "").startswith("13."):
            pytest.skip("needs a CUDA 13 build of torch, though no GPU")


def pytest_collection_finish():
    """Give this process one thread, as its forks have, and keep the garbage collector off all that it has imported."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """No test sees the user's calibration, or another test's claims. Models and compiled kernels stay shared."""
    folder = tmp_path_factory.mktemp("home")
    kernels = tmp_path_factory.getbasetemp() / "kernels"
    kernels.mkdir(exist_ok=True)
    (folder / "gpuplan").mkdir()
    (folder / "gpuplan" / "kernels").symlink_to(kernels)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setenv("GPUPLAN_CLAIMS_DIR", str(folder / "claims"))


@pytest.fixture(autouse=True)
def own_rope():
    """A worker replaces RoPE in transformers' own files for good, where the next test's engine would find it."""
    yield
    for name, file in list(sys.modules.items()):
        while ".modeling_" in name and isinstance(rope := vars(file).get("apply_rotary_pos_emb"), functools.partial):
            _, file.apply_rotary_pos_emb = rope.args


@pytest.fixture
def two_threads():
    """For the tests of code that divides its work among threads."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of a family. Tests that change it must copy it."""
    import transformers

    from tests.support.models import save_tiny

    transformers.logging.disable_progress_bar()
    folders = {}

    def folder_of(family, **changes):
        key = repr((family, changes))
        if key not in folders:
            folders[key] = save_tiny(tmp_path_factory.mktemp(family), family, **changes)
        return folders[key]

    return folder_of


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).parent / "tests" / "support" / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    return library


@pytest.fixture
def nvml(nvml_library, tmp_path, monkeypatch):
    """The real pynvml over the stand-in, in this process and in those that it starts."""
    import pynvml

    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(nvml_library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent), prepend=os.pathsep)
    monkeypatch.setenv("NVML_SCENARIO", str(tmp_path / "scenario"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Scenario(tmp_path / "scenario")


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A mock of the Hub, for this process and for those that it starts."""
    from huggingface_hub import constants

    from tests.support.hub import Hub

    server = Hub(shutil.copytree(tiny("llama"), tmp_path / "repo"))
    (server.folder / "pytorch_model.bin").write_text("the same weights in another format")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")] + ["HF_HUB_CACHE", "HF_HUB_OFFLINE"]:
        monkeypatch.delenv(name, raising=False)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "mount"))
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    yield server
    server.go_on.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def fault(monkeypatch):
    """Put a fault into the workers that this process starts."""
    from tests.support.commands import with_fault

    def inject(name, **settings):
        for variable, value in with_fault(name, **settings).items():
            monkeypatch.setenv(variable, value)

    return inject
