"""What the dashboard costs a run: the same job in two pseudo-terminals at once, with it and with --no-tui.

python -m benchmarks.dashboard DATA.csv [--limit N] [--rounds 4] [--size 200x60]

A shared machine's speed drifts by far more than the cost, so the two run side by side. Each has half of the cores for
all of its processes, the viewer included, and they change halves every second.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.measure import EXAMPLES, GPUPLAN, table
from tests.support.terminal import ALTERNATE_SCREEN, Terminal

SAMPLE_SECONDS = 0.1
SAMPLES_A_TURN = 10


class TerminalRun:
    def __init__(self, command: Sequence[object], cores: set[int], size: tuple[int, ...], folder: Path) -> None:
        self.plain = "--no-tui" in command
        self.report = folder / "report.json"
        self.used: dict[int, float] = {}  # CPU seconds, by pid
        self.started = self.ended = time.perf_counter()
        pinned = ["taskset", "-c", ",".join(map(str, cores))]
        self.terminal = Terminal([*pinned, *command, "-o", folder / "out.csv", "--report", self.report], size)

    def going(self) -> bool:
        if going := self.terminal.process.poll() is None:
            self.ended = time.perf_counter()
        return going

    def move_to(self, cores: set[int]) -> None:
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            for process in (self.terminal.process, *self.terminal.process.children(recursive=True)):
                self.used[process.pid] = sum(process.cpu_times()[:2])
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cores)

    def figures(self) -> tuple[float, float, float]:
        """Seconds generating, seconds in all, and the viewer's percentage of the run's CPU time."""
        viewer = self.terminal.process
        if viewer.returncode or (ALTERNATE_SCREEN in self.terminal.output) == self.plain:
            raise SystemExit(f"the run failed:\n{self.terminal.scrollback}")
        share = 100 * self.used[viewer.pid] / sum(self.used.values())
        return json.loads(self.report.read_text())["generate_seconds"], self.ended - self.started, share


def side_by_side(commands: Sequence[Sequence[object]], size: tuple[int, ...]) -> list[tuple[float, float, float]]:
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    if not half:
        raise SystemExit("this benchmark needs two cores")
    halves = [set(cores[:half]), set(cores[half : 2 * half])]
    with contextlib.ExitStack() as stack:
        runs = []
        for command, own in zip(commands, halves, strict=True):
            runs.append(TerminalRun(command, own, size, Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            stack.enter_context(runs[-1].terminal)
        samples = 0
        while any([run.going() for run in runs]):  # noqa: C419
            time.sleep(SAMPLE_SECONDS)
            samples += 1
            if samples % SAMPLES_A_TURN == 0:
                halves.reverse()
                for run, own in zip(runs, halves, strict=True):
                    run.move_to(own)
        return [run.figures() for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--job", type=Path, default=EXAMPLES / "summarise.yaml")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--size", default="200x60")
    arguments = parser.parse_args()
    command = [*GPUPLAN, "run", arguments.job, arguments.data, "--limit", arguments.limit, "--devices", "cpu"]
    size = tuple(map(int, arguments.size.split("x")))
    rounds = []
    for _ in range(arguments.rounds):
        rounds.append(side_by_side([[*command, "--no-tui"], command], size))
        print(*(f"{n:.2f}" for figures in rounds[-1] for n in figures), file=sys.stderr)

    rows = [
        [way, *(f"{statistics.median(column):.1f}" for column in zip(*figures, strict=True))]
        for way, figures in zip(("--no-tui", "dashboard"), zip(*rounds, strict=True), strict=True)
    ]
    ratios = ([live[column] / plain[column] for plain, live in rounds] for column in (0, 1))
    rows.append(["ratio in a round", *(f"{statistics.median(r):.3f} ({min(r):.3f}-{max(r):.3f})" for r in ratios), ""])
    print(table([f"median of {len(rounds)}", "generating, s", "whole process, s", "viewer's share of CPU, %"], rows))


if __name__ == "__main__":
    main()
