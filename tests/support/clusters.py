"""Real Ray nodes, in a network namespace with only loopback, since Ray's head looks for a cloud provider."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial

import psutil
import pytest

from tests.support.commands import until

ADDRESS = "127.0.0.1:6379"
_HOLD = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
print(flush=True)
sys.stdin.read()
"""


def _enter(pid):
    """Join this process's user and network namespaces, as nsenter does."""
    for kind in ("user", "net"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")


class Cluster:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("needs unshare and nsenter")
        self._holder = subprocess.Popen(["unshare", "-rn", sys.executable, "-c", _HOLD], **pipes)
        if not self._holder.stdout.readline():
            pytest.skip("cannot make a network namespace")
        self.inside = ["nsenter", "-t", str(self._holder.pid), "-U", "-n", "--preserve-credentials"]
        self.enter = partial(_enter, self._holder.pid)  # as a `preexec_fn`
        self.folder = tempfile.mkdtemp()  # a socket's path must be short
        self.env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "for-a-test",
            "RAY_worker_niceness": "0",  # or the other test's processes starve its workers
            "RAY_TMPDIR": self.folder,
        }
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            self.kill(node)
        self._holder.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def add_node(self, *flags, env=None):
        role = ["--address", ADDRESS] if self.nodes else ["--head", "--include-dashboard=false"]
        sizes = ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=100000000"]
        with tempfile.NamedTemporaryFile("w+") as log:
            node = psutil.Popen(
                [*self.inside, sys.executable, "-um", "ray.scripts.scripts", "start", "--block", *role, *sizes, *flags],
                env=os.environ | self.env | (env or {}),
                stdout=log,
                stderr=log,
            )
            self.nodes.append(node)
            until(lambda: log.seek(0) or "Ray runtime started" in log.read() or node.poll() is not None)
            assert node.poll() is None, log.seek(0) or log.read()
        return node

    @staticmethod
    def kill(node):
        with contextlib.suppress(psutil.Error):
            for process in [node, *node.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        node.wait()
