"""The seconds from `gpuplan ask` to the start of its command, and the work that the summarise job loses by it.

python -m benchmarks.asking DATA.csv [ROUNDS]
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.measure import EXAMPLES, GPUPLAN, Measured, measure, table
from gpuplan.launcher.monitor.registry import list_runs
from gpuplan.launcher.sharing.board import Board
from gpuplan.launcher.sharing.ledger import read_ledgers
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.host import cache_folder

DEVICES = "cpu:2x1500MiB"
ROWS = 240
ASK_AFTER_SECONDS = 8  # of answering
HOLD_SECONDS = 5


def ask(what: str) -> float:
    """Once the run is under way, ask for half of one replica's cache or for its whole device. Returns the wait."""
    while not any(run.phase == "running" for run in list_runs()):
        time.sleep(0.5)
    time.sleep(ASK_AFTER_SECONDS)
    ledger = read_ledgers(Board(), snapshot(DEVICES).devices)[0]
    (holding,) = ledger.holdings.values()
    left_bytes = (holding.full_bytes + holding.floor_bytes) // 2 if what == "half of a cache" else 0
    size_bytes = ledger.device.total_bytes - left_bytes
    started = time.perf_counter()
    command = [*GPUPLAN, "ask", str(size_bytes), "--devices", DEVICES, "--", "sh", "-c", f"echo; sleep {HOLD_SECONDS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as asker:
        assert asker.stdout and asker.stdout.readline(), "the ask was refused"
        return time.perf_counter() - started


def run(data: str, output: Path, what: str | None) -> tuple[Measured, list[float]]:
    waits: list[float] = []
    if what:
        threading.Thread(target=lambda: waits.append(ask(what)), daemon=True).start()
    flags = ["-o", output, "--devices", DEVICES, "--replicas", 2, "--limit", ROWS, "--fresh"]
    return measure([*GPUPLAN, "run", EXAMPLES / "summarise.yaml", data, *flags], statuses=(0, 4)), waits


def main(data: str, rounds: str = "2") -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_HUB_CACHE"] = str(cache_folder())
        os.environ |= {"GPUPLAN_CLAIMS_DIR": f"{folder}/board", "XDG_CACHE_HOME": f"{folder}/cache"}
        output = Path(folder, "out.csv")
        calm, _ = run(data, output, None)
        expected = output.read_bytes()
        for what in ["half of a cache", "a whole device"] * int(rounds):
            asked, (seconds,) = run(data, output, what)
            said = " ".join(recovery["text"] for recovery in asked.report["recoveries"])
            redone = sum(map(int, re.findall(r"redoing (\d+) row", said)))
            ratios = [asked.report[key] / calm.report[key] for key in ("computed_prompt_tokens", "generate_seconds")]
            is_equal = "yes" if output.read_bytes() == expected else "no"
            rows.append([what, f"{seconds:.1f}", redone, *(f"{ratio:.2f}" for ratio in ratios), is_equal])
    header = ["asked for", "wait, s", "rows redone", "prompt tokens computed", "generating time", "same table"]
    print(table(header, sorted(rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
