"""`gpuplan serve` on loopback, in a real process."""

import contextlib
import os
import subprocess

import httpx
import openai
import psutil

from tests.support.commands import GPUPLAN, until


class Server:
    def __init__(self, folder, *arguments, env=None, **options):
        self.log = folder / "said.txt"
        own = {"XDG_CACHE_HOME": str(folder), "GPUPLAN_CLAIMS_DIR": str(folder / "claims")}
        with self.log.open("w") as said:
            self.process = psutil.Popen(
                [*GPUPLAN, "serve", "--port", "0", "--devices", "cpu", "--dtype", "float32", *map(str, arguments)],
                env=os.environ | own | (env or {}),
                stdout=subprocess.PIPE,
                stderr=said,
                text=True,
                **options,
            )
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.log.read_text()
        key = (env or {}).get("GPUPLAN_API_KEY", "none")
        self.http = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, headers={"Authorization": f"Bearer {key}"}
        )
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=60)
        self.http.close()
        self.openai.close()

    def ready(self):
        until(lambda: self.http.get("/health").status_code == 200)
        return self

    def post(self, path, status=200, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(f"gpuplan_{name}"))

    def processes(self, word):
        found = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * (word in " ".join(process.cmdline()))
        return found
