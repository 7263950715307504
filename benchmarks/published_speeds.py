"""The planner's speeds against published runs of vLLM and transformers.

python -m benchmarks.published_speeds FOLDER [--fit] [--rows]    (with speeds.tsv and configs/)

--fit finds the constants of planner/cost/rates.py again, and then once more with each model left out.
"""

import functools
import math
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.published_peaks import tsv
from gpuplan.errors import BadInput
from gpuplan.planner.cost.rates import FITTED, Rates
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.model.spec import BITSANDBYTES_INT8
from gpuplan.planner.plan import Constraints, Replica, Workload
from gpuplan.planner.search.layouts import Search, best_of

TOLERANCE = 0.25
PRIOR_WEIGHT = 0.25  # how firmly a constant is held to its round figure, so that one which no run shows stays there
OUTLIER = 0.15  # beyond this error in logarithms, a run's pull on the fit stops growing
SHARES = ("bandwidth", "flops", "spread")  # which cannot pass 1
CEILINGS = {"fp8_gain": 2.0, "reduce_bytes_per_second": 450e9}  # from the H100's data sheet


@dataclass
class Run:
    """A published run, and the replica that the planner makes for it. None if it makes none."""

    row: dict[str, str]
    time: TimeModel | None = None
    replica: Replica | None = None

    @property
    def measured(self) -> float:
        return float(self.row["output_tok_s"])

    def predicted(self, rates: Rates = FITTED) -> float:
        if self.time is None or self.replica is None:
            return 0.0
        time = TimeModel(self.time.costs, self.time.hardware, False, rates)
        return time.rows_per_second(self.replica.placements, self.replica.batch) * int(self.row["output_tokens"])

    def is_close(self, rates: Rates = FITTED) -> bool:
        return abs(self.predicted(rates) / self.measured - 1) <= TOLERANCE


def planned_runs(folder: Path) -> list[Run]:
    shape_of = functools.cache(lambda name: read_shape(find_checkpoint(str(folder / "configs" / name))))
    runs = []
    for row in tsv(folder / "speeds.tsv"):
        hardware = load_profile(f"{row['gpu_count']}x{row['gpu']}")
        workload = Workload(int(row["input_tokens"]), int(row["input_tokens"]), int(row["output_tokens"]))
        constraints = Constraints(
            engine="vllm" if row["engine"] == "vllm" else "generate",
            replicas=1,
            pipeline=1,
            tensor=int(row["tensor"]),
            batch=int(row["batch"]) if row["batch"].isdigit() else None,
            dtype="float16" if row["precision"] == "fp16" else None,
            quantize=row["precision"] if row["precision"] in ("int8", "nf4") else "never",
        )
        shape = shape_of(row["config"])
        if row["engine"] != "vllm" and row["precision"] == "int8":  # those runs are in bitsandbytes' layout, not ours
            shape = replace(shape, stored_quantization=BITSANDBYTES_INT8)
        try:
            search = Search(shape, hardware, workload, constraints)
            best = best_of(search.run(hardware.devices))
        except (BadInput, ValueError):
            runs.append(Run(row))
        else:
            runs.append(Run(row, search.fitter(best.precision, int(row["tensor"])).time, best.replicas[0]))
    return runs


def fit(runs: list[Run]) -> Rates:
    """Robust least squares in logarithms, by Gauss-Newton steps from the round figures."""
    runs = [run for run in runs if run.replica]
    names = list(asdict(Rates()))
    prior = np.log(list(asdict(Rates()).values()))
    ceiling = np.log([1.0 if name.endswith(SHARES) else CEILINGS.get(name, np.inf) for name in names])

    def rates_of(logs: np.ndarray) -> Rates:
        return Rates(**{name: math.exp(log) for name, log in zip(names, logs, strict=True)})

    def errors(logs: np.ndarray) -> np.ndarray:
        rates = rates_of(logs)
        return np.log([run.predicted(rates) / run.measured for run in runs])

    logs = prior.copy()
    identity = np.eye(len(names))
    for _ in range(6):
        now = errors(logs)
        slopes = np.stack([(errors(logs + 0.01 * unit) - now) / 0.01 for unit in identity], axis=1)
        weighted = slopes.T * np.minimum(1, OUTLIER / np.maximum(np.abs(now), 1e-9))
        gradient = weighted @ now + PRIOR_WEIGHT**2 * (logs - prior)
        held = (logs >= ceiling) & (gradient < 0)  # at its ceiling, and pushed beyond it
        curvature = weighted @ slopes + np.diag(np.where(held, 1e9, PRIOR_WEIGHT**2))
        logs = np.minimum(ceiling, logs - 0.8 * np.linalg.solve(curvature, gradient))
    return rates_of(logs)


def tensor_pairs(runs: list[Run]) -> list[tuple[Run, Run]]:
    """Each two runs of one job that differ only in their tensor-parallel size."""
    jobs = defaultdict(list)
    for run in runs:
        jobs[tuple(run.row[key] for key in ("gpu", "config", "batch", "input_tokens", "output_tokens"))].append(run)
    return [
        pair
        for alike in jobs.values()
        for pair in combinations(alike, 2)
        if pair[0].row["tensor"] != pair[1].row["tensor"]
    ]


def is_ranked_rightly(one: Run, other: Run) -> bool:
    return (one.predicted() > other.predicted()) == (one.measured > other.measured)


def main() -> None:
    runs = planned_runs(Path(sys.argv[1]))
    for run in runs if "--rows" in sys.argv else ():
        keys = ("gpu", "tensor", "config", "precision", "engine", "batch", "input_tokens", "output_tokens")
        print(f"{run.predicted() / run.measured:.2f}", *(run.row[key] for key in keys))
    for engine in ("vllm", "transformers"):
        ratios = [run.predicted() / run.measured for run in runs if run.row["engine"] == engine]
        close = sum(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
        print(f"{engine}: {close} of {len(ratios)} within 25%; ratios {min(ratios):.2f} to {max(ratios):.2f}")
    pairs = tensor_pairs(runs)
    print(f"tensor sizes: {sum(is_ranked_rightly(*pair) for pair in pairs)} of {len(pairs)} pairs in the right order")
    if "--fit" in sys.argv:
        print(*(f"{name}={value:.3g}," for name, value in asdict(fit(runs)).items()), sep="\n")
        num_close = 0
        for model in sorted({run.row["config"] for run in runs}):
            rates = fit([run for run in runs if run.row["config"] != model])
            close = [run.is_close(rates) for run in runs if run.row["config"] == model]
            print(f"without {model}: {sum(close)} of its {len(close)}")
            num_close += sum(close)
        print(f"each model left out in turn: {num_close} of {len(runs)}")


if __name__ == "__main__":
    main()
