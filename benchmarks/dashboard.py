"""What the dashboard costs a run: the same job in a pseudo-terminal, with it and with --no-tui, in turns.

python -m benchmarks.dashboard DATA.csv [--limit 24] [--rounds 5] [--size 200x60]
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil

from benchmarks.measure import EXAMPLES, GPUPLAN, table
from tests.tui.terminal import ALTERNATE_SCREEN, Terminal

SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Cost:
    generate_seconds: float
    process_seconds: float
    viewer_cpu_seconds: float
    viewer_percent: float  # of the CPU time of all the run's processes
    viewer_percent_generating: float
    disturbance_percent: float  # the rest of the machine's CPU time meanwhile, beside the run's


def cost_of(command: Sequence[object], size: tuple[int, ...], folder: Path) -> Cost:
    used: dict[int, float] = {}
    samples = []  # when, and the CPU seconds of the viewer, the run and the machine
    started = time.perf_counter()
    with Terminal([*command, "-o", folder / "out.csv", "--report", folder / "report.json"], size) as terminal:
        viewer = terminal.process
        while viewer.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [viewer, *viewer.children(recursive=True)]
                used |= {process.pid: sum(process.cpu_times()[:2]) for process in tree}
                samples.append((time.perf_counter(), used[viewer.pid], sum(used.values()), _busy_seconds()))
            time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - started
    if viewer.returncode or (ALTERNATE_SCREEN in terminal.output) == ("--no-tui" in command):
        raise SystemExit(f"{command} failed:\n{terminal.scrollback}")
    generate_seconds = json.loads((folder / "report.json").read_text())["generate_seconds"]
    ended, viewer_cpu, all_cpu, busy = samples[-1]
    _, viewer_before, all_before, busy_before = next(
        sample for sample in samples if sample[0] >= ended - generate_seconds
    )
    generating = (viewer_cpu - viewer_before) / (all_cpu - all_before)
    disturbance = max(0.0, (busy - busy_before) / (all_cpu - all_before) - 1)
    return Cost(generate_seconds, seconds, viewer_cpu, 100 * viewer_cpu / all_cpu, 100 * generating, 100 * disturbance)


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--job", type=Path, default=EXAMPLES / "summarise.yaml")
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", default="200x60")
    arguments = parser.parse_args()
    command = [*GPUPLAN, "run", arguments.job, arguments.data, "--limit", arguments.limit, "--fresh"]
    size = tuple(map(int, arguments.size.split("x")))
    ways = {"--no-tui": [*command, "--no-tui"], "dashboard": command}
    costs: dict[str, list[Cost]] = {way: [] for way in ways}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(arguments.rounds):
            for way in sorted(ways, reverse=bool(number % 2)):  # so that a drift in speed favours neither
                costs[way].append(cost_of(ways[way], size, Path(folder)))
                print(way, *(f"{n:.2f}" for n in astuple(costs[way][-1])), file=sys.stderr)

    plain, live = (list(map(statistics.median, zip(*map(astuple, runs), strict=True))) for runs in costs.values())
    header = ["generating, s", "whole process, s", "viewer's CPU, s", "of all CPU, %", "while generating, %"]
    header.append("other programs' CPU, %")
    rows = [
        ["--no-tui", *(f"{n:.2f}" for n in plain)],
        ["dashboard", *(f"{n:.2f}" for n in live)],
        ["ratio", *(f"{a / b:.3f}" for a, b in zip(live[:2], plain[:2], strict=True)), *[""] * 4],
    ]
    print(table([f"median of {arguments.rounds}", *header], rows))


if __name__ == "__main__":
    main()
