"""The time to plan a model over 16 unequal cards, once its config is read.

python -m benchmarks.planning MODEL_FOLDER
"""

import random
import sys
import time
from dataclasses import replace

from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan


def main() -> None:
    shape = read_shape(find_checkpoint(sys.argv[1]))
    whole = load_profile("4xa100-80gb+4xrtx-a6000+4xa100-40gb+2xl40s+2xv100-32gb")
    seconds = []
    for seed in range(20):
        rng = random.Random(seed)
        max_share = rng.uniform(0.1, 1)
        devices = tuple(
            replace(d, free_bytes=int(d.free_bytes * rng.uniform(0.3, 1) * max_share)) for d in whole.devices
        )
        if seed % 2:  # the cards are idle, and that is their size; otherwise the rest is other users'
            devices = tuple(replace(d, total_bytes=d.free_bytes + d.reserved_bytes) for d in devices)
        started = time.perf_counter()
        make_plan(
            shape,
            replace(whole, devices=devices),
            Workload(500, 2000, 100, rows=rng.choice([None, 5000])),
            Constraints(),
        )
        seconds.append(time.perf_counter() - started)
    print(f"over 20 machines: median {sorted(seconds)[10]:.2f} s, slowest {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
