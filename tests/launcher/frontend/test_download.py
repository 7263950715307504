"""Fetching models, from a mock of the Hub on loopback."""

import hashlib
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.frontend.download import fetch_weights
from gpuplan.launcher.ipc.events import Downloading
from gpuplan.planner.hardware.host import cache_folder
from gpuplan.planner.model.files.checkpoint import find_model, is_downloaded
from tests.support.commands import TableJob, gpuplan
from tests.support.hub import FIRST, SECOND, STALL_BYTES
from tests.support.models import sentences


def test_a_model_is_fetched_once_to_hf_home_and_its_commit_is_pinned(hub, tmp_path):
    job = TableJob(tmp_path, "lab/tiny", sentences(6))
    assert gpuplan("plan", "lab/tiny").returncode == 0
    assert "model.safetensors" not in hub.asked

    hub.refusals = [("GET model.safetensors", 400)]
    assert "run the same command again" in job.run(status=1)
    job.run("--limit", 2)
    assert "pytorch_model.bin" not in hub.asked
    assert list((tmp_path / "mount").rglob("model.safetensors"))

    hub.commit = SECOND
    job.run("--limit", 4)
    assert job.report["rows_resumed"] == 2
    assert not list((tmp_path / "mount").rglob(SECOND))

    hub.asked.clear()
    job.run("--fresh", env={"HF_HUB_OFFLINE": "1"})
    assert (job.report["rows"], job.report["rows_resumed"], hub.asked) == (6, 0, [])


@pytest.mark.parametrize(
    ("model", "env", "status", "words"),
    [
        ("lab/tinny", {}, 2, "Check the spelling"),
        ("lab/gated", {}, 2, "hf auth login"),
        ("./no/such/folder", {}, 2, "is not a folder"),
        ("lab/tiny", {"HF_HUB_OFFLINE": "1"}, 1, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_clear_message(hub, tmp_path, model, env, status, words):
    assert words in TableJob(tmp_path, model, ["x"]).run(status=status, env=env)


def test_no_network_gets_a_clear_message(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    assert "Check the network" in TableJob(tmp_path, "lab/tiny", ["x"]).run(status=1)


@pytest.mark.real_start
def test_disk_space_is_checked_before_the_download(hub, tmp_path):
    hub.claimed = 2**55
    assert "Point HF_HOME at a larger disk" in TableJob(tmp_path, "lab/tiny", ["x"]).run(status=1)
    assert "model.safetensors" not in hub.asked


def test_download_keeps_no_damaged_or_unfinished_file(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path / "scratch"))
    whole = (hub.folder / "model.safetensors").read_bytes()
    hub.alter = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    assert "arrived damaged" in gpuplan("download", "lab/tiny").stderr
    hub.alter = lambda data: data[:50_000]
    assert "run the same command again" in gpuplan("download", "lab/tiny").stderr
    hub.alter = lambda data: data
    done = gpuplan("download", "lab/tiny")
    assert (done.returncode, len(hub.starts)) == (0, 3)
    assert re.search(r"Downloading: (\d+ KiB) of \1", done.stderr)
    assert done.stdout.startswith(str(tmp_path / "scratch"))
    assert Path(done.stdout.strip(), "model.safetensors").read_bytes() == whole
    assert not list(tmp_path.rglob("*.incomplete"))
    assert "pytorch_model.bin" not in hub.asked
    assert gpuplan("download", "lab/tiny", "--cache-dir", tmp_path / "other").stdout.startswith(str(tmp_path / "other"))


def test_progress_is_reported_within_a_file_and_an_interrupt_does_not_wait_for_it(hub):
    weights = hub.folder / "model.safetensors"
    save_file({"weight": np.zeros(2 * STALL_BYTES, np.uint8)}, weights)
    code = (
        "from gpuplan.launcher.frontend.download import fetch_weights\n"
        "from gpuplan.planner.model.files.checkpoint import find_model\n"
        "fetch_weights(find_model('lab/tiny', 'main', False, None), lambda event: print(repr(event), flush=True))"
    )
    halfway = f"{Downloading(STALL_BYTES, weights.stat().st_size)!r}\n"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert halfway in process.stdout
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == -signal.SIGINT
        finally:
            process.kill()


def test_a_deepspeed_checkpoint_is_refused_with_the_model_to_use(tmp_path):
    folder = tmp_path / "bloom-deepspeed-inference-int8"
    folder.mkdir()
    (folder / "ds_inference_config.json").write_text("{}")
    assert "Use bigscience/bloom instead" in gpuplan("download", folder).stderr


def find(revision="main"):
    return find_model("lab/tiny", revision, False, None)


def download(revision="main"):
    """The warnings."""
    events = []
    fetch_weights(find(revision), events.append)
    return [event.text for event in events if getattr(event, "warning", False)]


def offline_weights():
    return Path(
        huggingface_hub.hf_hub_download(
            "lab/tiny", "model.safetensors", cache_dir=cache_folder(), local_files_only=True
        )
    )


def test_planning_never_takes_a_downloaded_model_from_those_who_are_offline(hub):
    find()
    assert not is_downloaded("lab/tiny", "main")
    download()
    hub.commit = SECOND
    assert find().commit == SECOND
    assert (offline_weights().parent.name, is_downloaded("lab/tiny", "main")) == (FIRST, True)
    download()
    assert (offline_weights().parent.name, len(hub.starts)) == (SECOND, 1)


def test_a_model_fetched_by_commit_and_then_by_branch_is_found_offline(hub):
    download(FIRST)
    download()
    assert offline_weights().exists()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("request_", ["/api/", "config.json", "HEAD model.safetensors", "GET model.safetensors"])
def test_a_busy_hub_is_waited_for(hub, request_, status):
    if request_ == "/api/":
        find()  # so the cache has a snapshot, though with no weights
    hub.lists_hashes = False
    hub.refusals = [(request_, status, {"Retry-After": 0})]
    download()
    assert (hub.refusals, offline_weights().exists()) == ([], True)


@pytest.mark.parametrize(
    ("request_", "status", "words", "said"),
    [
        ("GET model.safetensors", 403, "", r"127.0.0.1:\d+ answered 403. A firewall"),
        ("/api/", 401, "User Access Token is expired", "Token is expired.*hf auth login"),
        ("HEAD config.json", 403, "Enable access in your fine-grained token settings", "fine-grained.*permissions"),
    ],
)
def test_a_refusal_is_shown_with_its_host_and_its_words(hub, request_, status, words, said):
    hub.refusals = [(request_, status, {"X-Error-Message": words})] * 9
    with pytest.raises(GpuplanError, match=said):
        download()


def test_a_mirror_with_no_tree_and_hashes_of_its_own_works(hub):
    hub.hash, hub.lists_sizes = hashlib.blake2s, False
    assert download() == []
    shutil.rmtree(cache_folder())
    hub.lists_hashes = False
    assert "no SHA-256 that confirms it" in download()[0]


def test_the_advice_for_damaged_weights_works(hub):
    download()
    offline_weights().write_bytes(b"short")
    with pytest.raises(BadInput, match="is damaged") as caught:
        download()
    Path(re.search(r"links to, (\S+),", str(caught.value))[1]).unlink()
    download()
    assert offline_weights().read_bytes() == (hub.folder / "model.safetensors").read_bytes()


def test_only_the_files_that_a_model_needs_are_fetched(hub):
    for name in ("additional_chat_templates/rag.jinja", "bpe.codes", "original/params.json", "trainer_state.json"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(" " * 2**21 if "trainer" in name else "x")
    folder = find().folder
    assert (folder / "additional_chat_templates/rag.jinja").exists()
    assert (folder / "bpe.codes").exists()
    assert not {"original/params.json", "trainer_state.json"} & set(hub.asked)
