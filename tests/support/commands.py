"""The real command, in a real process."""

import contextlib
import csv
import json
import os
import re
import sqlite3
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not beside this checkout")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPUPLAN = [sys.executable, "-m", "gpuplan"]


def gpuplan(*arguments, **options):
    done = subprocess.run([*GPUPLAN, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        started = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02 + 4 * (time.thread_time() - started))  # so that asking leaves the cores to what is awaited


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def with_fault(name, **settings):
    """The environment in which workers run a function of tests/support/faults/sitecustomize.py at start."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FAULT": json.dumps([name, {key: str(value) for key, value in settings.items()}])}


class TableJob:
    """A job file and a table in a folder, and runs of the one over the other."""

    def __init__(self, folder, model, texts, to="out.csv", **keys):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.output = folder / to
        self.keys = {"model": str(model), "prompt": "{text}", "max_new_tokens": 12, "dtype": "float32"}
        self.edit(**keys)
        self.fill(texts)

    def edit(self, **keys):
        self.keys |= keys
        (self.folder / "job.yaml").write_text(yaml.safe_dump(self.keys))

    def fill(self, texts):
        with (self.folder / "in.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])

    def start(self, *flags, env=None, launcher=GPUPLAN, **options):
        devices = [] if "--devices" in flags else ["--devices", "cpu"]
        arguments = [
            "run",
            "job.yaml",
            "in.csv",
            "-o",
            self.output.relative_to(self.folder),
            "--report",
            "report.json",
            *devices,
            *flags,
        ]
        return subprocess.Popen(
            [*launcher, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"RUN_MARK": self.mark} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def wait(self, process, status=0):
        """What it said on stderr."""
        try:
            self.stdout, said = process.communicate(timeout=300)
        finally:
            process.kill()
        assert process.returncode == status, said + self.log
        assert "Traceback" not in said
        return said

    def run(self, *flags, status=0, **options):
        return self.wait(self.start(*flags, **options), status)

    @property
    def rows(self):
        return read_csv(self.output)

    @property
    def answers(self):
        return [row["result"] for row in self.rows]

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def recoveries(self):
        """Their kinds. Each must be in the log as well."""
        for recovery in self.report["recoveries"]:
            assert recovery["text"] in self.log
        return [recovery["kind"] for recovery in self.report["recoveries"]]

    @property
    def log(self):
        path = self.journal.with_name("log.txt")
        return path.read_text() if path.exists() else ""

    @property
    def journal(self):
        return self.output.with_name(f"{self.output.name}.gpuplan") / "journal.sqlite"

    def journalled(self):
        """Read as a fixed file, so that SQLite never rolls back the writer's transaction."""
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(f"file:{self.journal}?immutable=1", uri=True)) as db,
        ):
            return db.execute("SELECT count(*) FROM answers").fetchone()[0]
        return 0

    def processes(self, word=""):
        """The live ones that this job's runs started, with `word` in their command."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RUN_MARK") == self.mark and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def workers(self):
        return self.processes("spawn_main")

    def supervisor(self):
        return next(iter(self.processes("launcher.supervisor")), None)


def as_in_csv(answer):
    """With the apostrophe that keeps a spreadsheet from reading a formula."""
    return f"'{answer}" if answer.startswith(tuple("=+-@")) and not re.fullmatch(r"[-+]\d+", answer) else answer
