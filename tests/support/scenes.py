"""Simulated machines and scripted runs, with fixed figures and times, for the real screens to draw."""

import functools
import math
import time
from dataclasses import dataclass, field, replace

from gpuplan.launcher.ipc import events
from gpuplan.launcher.monitor.gpu_monitor import ForeignRun, MachineView
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.planner.backends import NATIVE
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Host, Process
from gpuplan.planner.model.spec import Layer, ModelShape, Precision, Weight
from gpuplan.planner.plan import BatchLimits, Footprint, Placement, Plan, Replica, Workload
from gpuplan.units import GIB, MIB

START = time.mktime((2026, 3, 9, 14, 0, 0, 0, 0, -1))  # local, so that it reads the same in every time zone
HOST = "gpu-server"
LARGE, SMALL = "meta-llama/Meta-Llama-3-70B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"
ALICE = "GPU 4: pid 1068220 (alice, python train.py) took 22.2 GiB"
ANSWERS = (
    "The patient twisted an ankle playing football and can bear weight, though stairs hurt.",
    "The patient is allergic to penicillin, which caused a rash in childhood.",
    "The doctor advises no coffee after noon for a patient who wakes at three most nights.",
    "The patient gave up smoking eight years ago.",
    "The doctor renews the blood pressure tablets and asks for a visit in a month.",
    "A cough has lasted three weeks without fever, and a chest X-ray is ordered.",
    "The patient's migraines have halved since starting the new medicine.",
)
TOO_LONG = "the prompt has 9,312 tokens, and the model's context holds 8,192"


@dataclass
class StillMachine:
    view: MachineView
    wants_runs: bool = True


@dataclass
class StillFeed:
    state: RunState
    owned: bool = True
    connected: bool = True
    released: bool = False
    closed: bool = False
    asked: list = field(default_factory=list)

    def send(self, action):
        self.asked.append(action)

    def close(self):
        self.closed = True


def llama(name=LARGE):
    hidden, mlp, layers, heads = (8192, 28672, 80, 64) if name == LARGE else (4096, 14336, 32, 32)
    sizes = [(hidden, hidden)] * 2 + [(1024, hidden)] * 2 + [(mlp, hidden)] * 2 + [(hidden, mlp)]
    weights = tuple(Weight(rows * columns, rows, "linear", split=True) for rows, columns in sizes)
    vocabulary = (Weight(128256 * hidden),)
    return ModelShape(
        name,
        tuple(Layer(f"layers.{n}", weights, sum(w.numel for w in weights), 3 * mlp, 2048) for n in range(layers)),
        front={"embed": vocabulary},
        embedding="embed",
        head_name="lm_head",
        head=vocabulary,
        tied=False,
        rest=(),
        hidden_size=hidden,
        heads=heads,
        kv_heads=8,
        head_dim=128,
        vocab_size=128256,
        context_tokens=8192,
        stored_dtype="float16",
    )


@functools.cache
def hardware(cards=5):
    """Five cards are the shared server on which alice holds half of card 4."""
    profile = load_profile("shared-a6000" if cards == 5 else f"{cards}xrtx-a6000")
    devices = [replace(device, name="NVIDIA RTX A6000", power_limit_watts=300.0) for device in profile.devices]
    devices = [replace(d, processes=tuple(replace(p, age_seconds=11520) for p in d.processes)) for d in devices]
    if cards == 16:
        for at in range(0, 16, 3):
            user = ("alice", "bob", "chen")[at // 3 % 3]
            devices[at] = holding(devices[at], Process(2000 + at, user, "python train.py", (6 + at) * GIB, 900.0 * at))
        devices[3] = holding(devices[3], Process(2100, "dora", "jupyter-lab", 7 * GIB, 200_000.0))
        devices[7] = replace(devices[7], free_bytes=devices[7].free_bytes - 9 * GIB)
    return replace(
        profile, devices=tuple(devices), host=Host(512 * GIB, 431 * GIB, "/data/hf", 880 * GIB), driver="580.65"
    )


def holding(device, process):
    return replace(device, processes=(*device.processes, process), free_bytes=device.free_bytes - process.used_bytes)


@functools.cache
def plan(cards=5):
    devices = hardware(cards).devices

    def placed(device, stage, layers, weights_gib):
        weights, kv = int(weights_gib * GIB), 3 * GIB
        peak = weights + kv + GIB
        return Placement(device, stage, layers, Footprint(weights, kv, GIB // 2, GIB // 2, 0, peak, peak, 700 * MIB))

    batch, workload = BatchLimits(32, 12288, 2048), Workload(290, 1400, 40, rows=5000)
    if cards != 5:
        replicas = tuple(Replica((placed(d, 0, range(32), 15),), 1, batch, 9.0, 20.0) for d in devices)
        return Plan(llama(SMALL), workload, Precision("float16"), NATIVE, replicas, 600.0)
    cuts = (range(17), range(17, 27), range(27, 45), range(45, 63), range(63, 80))
    stages = tuple(placed(d, at, cuts[at], 1.64 * len(cuts[at])) for at, d in enumerate(devices))
    warnings = ("GPU 4 is shared with pid 1068220 (alice, python train.py), which holds 22.2 GiB.",)
    reasons = ("The weights fit on no one card, so the layers are split by each card's free memory.",)
    replica = Replica(stages, 1, batch, 4.0, 70.0)
    return Plan(llama(), workload, Precision("float16"), NATIVE, (replica,), 1300.0, reasons, warnings)


def machine(cards=5, run=None, runs=()):
    """With a run, its workers are on the cards."""
    now = hardware(cards)
    if run and run.plan:
        peaks = {p.device.uuid: p.footprint.peak_bytes for p in run.plan.placements}
        ours = (Process(4100 + d.index, "sam", "python -c spawn_main", peaks[d.uuid], 500.0, True) for d in now.devices)
        now = replace(now, devices=tuple(map(holding, now.devices, ours)))
    view = MachineView(HOST, runs=tuple(runs))
    for tick in range(120):
        view = view.after(replace(now, devices=tuple(_at_work(device, tick) for device in now.devices)))
    foreign = (ForeignRun(2002, "bob", now.devices[3:4]),) if cards == 16 else ()
    return StillMachine(replace(view, foreign_runs=foreign))


def _at_work(device, tick):
    load = round(78 + 20 * math.sin(tick / 3 + device.index)) if device.processes else 0
    share = load // max(1, len(device.processes))
    processes = tuple(
        replace(p, gpu_percent=share, age_seconds=(p.age_seconds or 0) + tick, cpu_seconds=tick * (1 + p.pid % 7 / 10))
        for p in device.processes
    )
    device = replace(device, processes=processes)
    return replace(device, utilization_percent=load, temperature_celsius=34 + load // 2, power_watts=24 + 2.6 * load)


def started(cards=5):
    model = LARGE if cards == 5 else SMALL
    output = "/data/sam/visits.out.csv"
    return RunState(
        id="3fa9c2e1",
        pid=4099,
        host=HOST,
        model=model,
        source="visits.csv",
        output=output,
        folder=f"{output}.gpuplan",
        started_at=START,
        updated_at=START,
        waiting=False,
    )


def statuses(planned, **changes):
    def status(placement):
        device, peak, weights = placement.device, placement.footprint.peak_bytes, placement.footprint.weights_bytes
        pids = (4100 + device.index,)
        return events.WorkerStatus(
            device.label, "working", weights, weights, 31, 32, 0.72, peak, peak * 98 // 100, pids
        )

    return tuple(replace(status(placement), **changes) for placement in planned.placements)


def answered(row):
    prompt = (
        f"<|user|>Doctor: What brings you in today?\nPatient: Visit {row}.\nSummarise this conversation.<|assistant|>"
    )
    return events.Answered(row, prompt, ANSWERS[row % len(ANSWERS)], None)


def loading(cards=5):
    run = started(cards).after(events.Planned(plan(cards)), START + 4)
    replicas = statuses(run.plan, state="loading", sequences=0, kv_share=0.0, measured_peak_bytes=0)
    replicas = tuple(replace(r, loaded_bytes=r.load_bytes * (at % 3 + 2) // 5) for at, r in enumerate(replicas))
    return run.after(events.Progress(0, 5000, 0, 0.0, None, replicas), START + 30)


def running(cards=5):
    run = loading(cards)
    for tick in range(1, 101):
        rate, latest = 160 + 8 * math.sin(tick / 5), (answered(tick * 1237 % 5000),)
        run = run.after(events.Progress(18 * tick, 5000, 0, rate, 800.0, statuses(run.plan), latest), START + 5 * tick)
    return run


def judging():
    scores = {
        "Relevance": {
            "count": 1800,
            "mean": 3.72,
            "std": 0.94,
            "histogram": {"1": 40, "2": 160, "3": 420, "4": 820, "5": 360},
        },
        "Verdict": {"count": 1800, "mean": None, "std": None, "histogram": {"no": 300, "unclear": 90, "yes": 1410}},
    }
    run = running()
    return run.after(replace(run.progress, scores=scores), START + 501)


def recovering(cards=5):
    run = running(cards).after(events.Recovery("neighbour", ALICE, (4,)), START + 502)
    run = run.after(events.Recovery("out_of_memory", f"{ALICE}; batch 32 -> 12", (4,)), START + 503)
    replicas = statuses(run.plan, sequences=12, most_sequences=12, kv_share=0.31)
    failure = events.Answered(77, "<|user|>A very long conversation", None, TOO_LONG)
    for tick in range(20):
        latest = () if tick else (failure,)
        progress = events.Progress(1810 + tick, 5000, 1, 96.0 + 60 / (tick + 1), 1330.0, replicas, latest)
        run = run.after(progress, START + 505 + tick)
    return run


def failed(cards=5):
    run = recovering(cards).after(
        events.Recovery("worker_died", "GPU 6: uncorrectable ECC error; replacing it"), START + 530
    )
    message = (
        "GPU 6 failed 6 times in a row, and no other device can take over: uncorrectable ECC error\n"
        "  The rows done so far are in visits.out.csv. The same command resumes."
    )
    return run.after(events.Failed(message, 1), START + 600)


def report(**changes):
    counts = dict.fromkeys(("failed", "not_reached", "empty", "cut_off", "truncated", "resumed", "with_empty_cells"), 0)
    figures = {
        "rows": 5000,
        "errors": [],
        "scores": {},
        "prompt_tokens": 1_450_000,
        "new_tokens": 160_000,
        "load_seconds": 70.0,
        "generate_seconds": 1000.0,
        "devices": [],
        "output": None,
        "bertscore_plan": None,
    }
    return {f"rows_{name}": n for name, n in counts.items()} | figures | changes


def finished(cards=5):
    return running(cards).after(events.Finished(report()), START + 1080)
