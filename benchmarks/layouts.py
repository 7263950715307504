"""What a second core gains, and what four replicas cost in disk reads and host memory. Linux, two cores or more.

python -m benchmarks.layouts DATA.csv [--only scaling|loading]
"""

import argparse
import os
import tempfile
from pathlib import Path

import psutil

from benchmarks.measure import EXAMPLES, GPUPLAN, measure, table
from gpuplan.job.spec.job import read_job
from gpuplan.planner.model.files.checkpoint import find_checkpoint

JOB = EXAMPLES / "summarise.yaml"


def scaling(run: list[object]) -> str:
    cores = sorted(os.sched_getaffinity(0))
    seconds = {}
    for name, n, flags in (
        ("one stage", 1, []),
        ("two stages", 2, ["--pipeline", 2]),
        ("two replicas", 2, ["--replicas", 2]),
    ):
        taskset = ["taskset", "-c", ",".join(map(str, cores[:n]))]
        seconds[name] = measure([*taskset, *run, "--dtype", "float32", "--devices", f"cpu:{n}", *flags]).report[
            "generate_seconds"
        ]
    rows = [[name, f"{n:.1f}", f"{seconds['one stage'] / n:.2f}"] for name, n in seconds.items()]
    return table(["a core each", "generating, s", "speed-up"], rows)


def loading(run: list[object]) -> str:
    checkpoint = find_checkpoint(read_job(JOB).model)
    weights = (checkpoint.folder / checkpoint.weight_files[0]).resolve()
    dtype = checkpoint.json("config.json")["torch_dtype"]
    measure([*run, "--limit", 1, "--devices", "cpu"])  # so that only the weights are cold below
    rows = []
    for replicas in (1, 4):
        read: dict[int, int] = {}
        held = [0]

        def watch(tree: list[psutil.Process], read: dict[int, int] = read, held: list[int] = held) -> None:
            workers = [process for process in tree if "spawn_main" in " ".join(process.cmdline())]
            read |= {worker.pid: worker.io_counters().read_bytes for worker in workers}
            # Pss divides a shared page among its users, so the sum counts it once.
            held.append(sum(m.pss for w in workers for m in w.memory_maps() if m.path == str(weights)))

        with weights.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        measure(
            [
                *run,
                "--limit",
                16,
                "--batch",
                2,
                "--dtype",
                dtype,
                "--devices",
                f"cpu:{replicas}",
                "--replicas",
                replicas,
            ],
            watch,
        )
        steady = sorted(n for n in held if n)  # one reading is not atomic across processes, so take the middle one
        rows.append(
            [replicas, *(f"{n / weights.stat().st_size:.2f}" for n in (sum(read.values()), steady[len(steady) // 2]))]
        )
    return table(["replicas", "read from disk / file size", "weights in host memory / file size"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["scaling", "loading"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = [*GPUPLAN, "run", JOB, arguments.data, "-o", f"{folder}/out.csv", "--fresh"]
        for part in (scaling, loading):
            if arguments.only in (None, part.__name__):
                print(part(run), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
