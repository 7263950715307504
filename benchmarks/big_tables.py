"""The supervisor's own time and memory on large tables, with workers that answer at once.

python -m benchmarks.big_tables [ROWS ...]

Reading, spooling, planning, the chat template, tokenizing, decoding, the journal and the output are all real.
Only the pool is a stand-in, which still pickles each request as a pipe would.
"""

import csv
import gc
import json
import os
import pickle
import pty
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.measure import EXAMPLES, GPUPLAN, measure, table
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.ipc.commands import Data, RunConfig, folder_for
from gpuplan.launcher.offline import runner
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.pool import executor
from gpuplan.launcher.request import GenerateResult, Request, Result
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl
from gpuplan.launcher.supervisor import GC_THRESHOLD
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.plan import Constraints

WORDS = ("the", "patient", "has", "had", "a", "mild", "fever", "and", "cough", "since", "Tuesday", "no", "pain")


class InstantPool:
    ready, new_tokens = True, 0

    def __init__(self, _checkpoint: object, plan: object, *_: object) -> None:
        self.plan, self.peaks = plan, {}
        self.requests: list[Request] = []

    def room(self) -> int:
        return 256

    def set_demand(self, _demand: object) -> None:
        pass

    def submit(self, requests: list[Request]) -> None:
        self.requests = pickle.loads(pickle.dumps(requests))

    def poll(self, seconds: float) -> list[Result]:
        time.sleep(0 if self.requests else seconds)
        return [GenerateResult(request.id, request.prompt[-24:-8], "length") for request in self.requests]

    def statuses(self) -> tuple[()]:
        return ()

    def close(self) -> list[Result]:
        return []


def supervise(data: str, report: Path) -> None:
    gc.set_threshold(GC_THRESHOLD)  # as the supervisor's process does
    output = Path(data).with_name("out.csv")
    order = RunConfig(read_job(EXAMPLES / "summarise.yaml"), Data(data), Constraints(), folder_for(output), output)
    started = time.perf_counter()
    row_store = RowStore(order.job, order.data)
    reading = time.perf_counter() - started
    here = executor.LocalExecutor(partial(snapshot, "cpu"))
    run = runner.OfflineRunner(order, row_store, RunDir(order.folder), here, RunControl(), lambda _: None)
    started = time.perf_counter()  # the imports, in between, do not depend on the table
    with mock.patch.object(executor, "Pool", InstantPool):
        figures = run.run().report
    report.write_text(json.dumps(figures | {"reading": reading, "seconds": reading + time.perf_counter() - started}))


def seconds_to_show(output: str) -> float:
    """From the start of `gpuplan show` on a terminal until its rows are drawn."""
    screen, terminal = pty.openpty()
    started = time.perf_counter()
    viewer = subprocess.Popen(
        [*GPUPLAN, "show", output],
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=partial(os.login_tty, terminal),
    )
    drawn = b""
    while b"patient" not in drawn:
        drawn += os.read(screen, 65536)
    seconds = time.perf_counter() - started
    viewer.kill()
    viewer.wait()
    return seconds


def main() -> None:
    lines = []
    for rows in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        rng = random.Random(0)
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/in.csv", "w", newline="") as file:
                csv.writer(file).writerow(["id", "dialogue"])
                csv.writer(file).writerows([n, " ".join(rng.choices(WORDS, k=rng.randint(8, 32)))] for n in range(rows))
            run = measure([sys.executable, "-m", "benchmarks.big_tables", "--supervise", f"{folder}/in.csv"])
            showing = max(seconds_to_show(f"{folder}/out.csv") for _ in range(3))
        report = run.report
        rates = (f"{rows / report[key]:,.0f}" for key in ("generate_seconds", "seconds"))
        lines.append(
            [
                f"{rows:,}",
                f"{report['reading']:.1f}",
                f"{report['seconds']:.1f}",
                *rates,
                run.peak_bytes >> 20,
                f"{showing:.1f}",
            ]
        )
    print(
        table(
            ["rows", "reading, s", "in all, s", "fed, rows/s", "in all, rows/s", "peak memory, MiB", "show opens, s"],
            lines,
        )
    )


if __name__ == "__main__":
    supervise(sys.argv[2], Path(sys.argv[4])) if "--supervise" in sys.argv else main()
