"""The Hub, as a small server on loopback that the real client talks to."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpuplan.launcher.ipc.events import Downloading
from tests.support.commands import TableJob, gpuplan
from tests.support.models import sentences

FIRST, SECOND = "a" * 40, "b" * 40
STALL_BYTES = 10 * 2**20  # the client reports progress by chunks of this size


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlparse(self.path).path, self.server
        files = {file.name: file for file in hub.folder.iterdir()}
        commit = FIRST if FIRST in path else hub.commit
        if "/lab/gated" in path and "/resolve/" in path:
            return self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        if "/lab/tiny" not in path and "/lab/gated" not in path:
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": hub.claimed or f.stat().st_size, "oid": name}
                for name, f in files.items()
            ]
            return self.reply(json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.reply(json.dumps({"id": "lab/tiny", "sha": commit}).encode())
        name = path.rsplit("/", 1)[1]
        hub.asked.append(name)
        if hub.broken and name == "model.safetensors" and self.command == "GET":
            return self.reply(b"", 400)
        data = files[name].read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if name == "model.safetensors" and self.command == "GET":
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            hub.starts.append(start)
            return self.reply(hub.alter(data)[start:], 206 if start else 200, headers)
        return self.reply(data, 200, headers)

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            if len(body) > STALL_BYTES:
                self.wfile.write(body[:STALL_BYTES])
                self.server.go_on.wait(60)
                body = body[STALL_BYTES:]
            with contextlib.suppress(ConnectionError):  # the client was interrupted
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = shutil.copytree(tiny("llama"), tmp_path / "repo")
    (server.folder / "pytorch_model.bin").write_text("the same weights in another format")
    server.commit, server.asked, server.broken, server.claimed = FIRST, [], False, 0
    server.starts, server.alter = [], lambda data: data
    server.go_on = threading.Event()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")] + ["HF_HUB_CACHE", "HF_HUB_OFFLINE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "mount"))
    yield server
    server.go_on.set()
    server.shutdown()
    server.server_close()


def test_a_model_is_fetched_once_to_hf_home_and_its_commit_is_pinned(hub, tmp_path):
    job = TableJob(tmp_path, "lab/tiny", sentences(6))
    assert gpuplan("plan", "lab/tiny").returncode == 0
    assert "model.safetensors" not in hub.asked

    hub.broken = True
    assert "run the same command again" in job.run(status=1)
    hub.broken = False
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
        "from gpuplan.planner.model.checkpoint import find_model\n"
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
