"""Keep vLLM loaded from round to round, since on a CPU it takes minutes to start. It is suspended between its turns."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import Measured
from benchmarks.peers.others import ON_GPU


class ResidentVllm:
    def __init__(self, python: str) -> None:
        self.python = python
        self._process: psutil.Popen | None = None
        self._limits: object = None
        self._start_seconds = 0.0

    def run(self, spec: Path) -> Measured:
        """Take one turn, with an empty prefix cache. Its whole process is counted as its one start, and this turn."""
        limits = json.loads(spec.read_text())["vllm_limits"]
        started = time.perf_counter()
        is_new = self._process is None or limits != self._limits
        if is_new:
            self._start(limits)
        report = spec.with_name("vllm.json")
        report.unlink(missing_ok=True)
        tree = self._tree()
        for member in tree:
            member.resume()
        print(json.dumps([str(spec), str(report)]), file=self._process.stdin, flush=True)
        while not (report.exists() and report.read_text().endswith("}")):
            if self._process.poll() is not None:
                self._log.seek(0)
                raise subprocess.SubprocessError(f"vLLM failed:\n{self._log.read()}")
            time.sleep(0.25)
        figures = json.loads(report.read_text())
        if is_new:
            self._start_seconds = time.perf_counter() - started - figures["generate_seconds"]
        statuses = [Path(f"/proc/{member.pid}/status").read_text() for member in self._tree()]
        peak_kib = sum(int(found[1]) for text in statuses if (found := re.search(r"VmHWM:\s*(\d+)", text)))
        if ON_GPU:  # it holds most of the card
            self.close()
        for member in self._tree():
            member.suspend()
        return Measured(figures, self._start_seconds + figures["generate_seconds"], 1024 * peak_kib)

    def close(self) -> None:
        for member in self._tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self._process = None

    def _start(self, limits: object) -> None:
        self.close()
        self._limits = limits
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [self.python, Path(__file__).with_name("others.py"), "vllm", "--resident"]
        environment = os.environ | _settings(self.python)
        self._process = psutil.Popen(
            command, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, env=environment, text=True
        )

    def _tree(self) -> list[psutil.Process]:
        if self._process is None or self._process.poll() is not None:
            return []
        return [self._process, *self._process.children(recursive=True)]


def _settings(python: str) -> dict[str, str]:
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if not ON_GPU:
        settings["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        if (openmp := Path(python).parents[1] / "lib" / "libiomp5.so").exists():
            settings["LD_PRELOAD"] = str(openmp)
    return settings
