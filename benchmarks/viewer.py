"""The viewer's own CPU time for each second of a scripted run, and what it would be with Textual's stock widgets.

python -m benchmarks.viewer [--rounds 3] [--seconds 10] [--event-seconds N] [--size 200x60] [--baseline CHECKOUT]

Each variant draws the real run screen in a pseudo-terminal, and they take turns. CPU time is measured and not wall
time, so a busy machine matters little. `--baseline` adds the dashboard of another checkout.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import table
from tests.support.terminal import Terminal

ROOT = Path(__file__).parents[1]
SCRIPT = Path(__file__).with_name("scripted_viewer.py")
STOCK_WIDGETS = ("DataTable", "Static", "Sparkline")


def cpu_ms_per_second(checkout: Path, stock_widget: str, arguments: argparse.Namespace) -> float:
    size = tuple(map(int, arguments.size.split("x")))
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, "-P", SCRIPT, stock_widget, arguments.seconds, arguments.event_seconds, result.name]
        with Terminal(command, size, env={"PYTHONPATH": str(checkout)}) as terminal:
            if terminal.wait() or b"Latest answers" not in terminal.output:
                raise SystemExit(f"the viewer failed:\n{terminal.scrollback}")
        return float(result.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--event-seconds", type=float, default=0, help="log an event this often; default: never")
    parser.add_argument("--size", default="200x60")
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    variants = {"as it is": (ROOT, "")} | {f"with {widget}": (ROOT, widget) for widget in STOCK_WIDGETS}
    if arguments.baseline:
        variants["baseline"] = arguments.baseline.resolve(), ""
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(arguments.rounds):
        for name, (checkout, widget) in variants.items():
            times[name].append(cpu_ms_per_second(checkout, widget, arguments))
            print(f"{name}: {times[name][-1]:.1f}", file=sys.stderr)
    rows = [[name, f"{statistics.median(ms):.1f} ({min(ms):.1f}-{max(ms):.1f})"] for name, ms in times.items()]
    print(table([f"median of {arguments.rounds}", "CPU ms a second"], rows))


if __name__ == "__main__":
    main()
