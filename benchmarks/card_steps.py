"""Time the native engine's decode and prefill steps on a real card, for each packing and each kind of layer.

python -m benchmarks.card_steps [CASE ...] [--without PATHS] [--profile]

A case is a published model's widths, with a quarter of its layers and of its vocabulary, and random weights. It needs
no network and no disk.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from typing import NamedTuple

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # as in a worker

import torch

from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.fast_paths import paths_named
from gpuplan.planner.plan import Workload
from tests.support.card_engine import CardEngine
from tests.support.nullcuda.hollow import MODELS, hollow

BATCHES = (1, 16, 64, 256)
CONTEXT_TOKENS = 200
TIMED_STEPS = 20
ROUNDS = 3
PROMPTS, PROMPT_TOKENS = 32, 1000


class Case(NamedTuple):
    model: str
    packing: str | None = None
    quantize: str = "never"


CASES = {
    "bfloat16": Case("qwen3-32b"),
    "int8": Case("qwen3-32b", quantize="int8"),
    **{packing: Case("qwen3-32b", packing) for packing in ("awq", "gptq", "w4a16", "fp8")},
    "mxfp4": Case("gpt-oss-20b", "mxfp4"),
    "experts": Case("qwen3-30b-a3b"),
    "hybrid": Case("qwen3.5-9b"),
    "mla": Case("glm-4.7-flash"),
}


@torch.no_grad()
def randomize(model):
    """A card is quicker on zeros, and they would send every token to the same experts."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("norm.weight")
        parameter.normal_(*((1, 0.1) if is_scale else (0, 1 if "embed" in name else 0.02)))
    matrices = [module.matrix for module in model.modules() if isinstance(module, PackedLinear)]
    matrices += [one for module in model.modules() for both in vars(module).get("packed", {}).values() for one in both]
    for matrix in matrices:
        matrix.words.random_(-(2**15), 2**15)
        if matrix.encoding == "e4m3":
            matrix.words.bitwise_and_(~0x0808)  # no NaN
        matrix.scales.fill_(120 if matrix.scales.dtype == torch.uint8 else 0.04 / 2**matrix.bits)
        if matrix.zeros is not None:
            matrix.zeros.random_(7, 9)


def add_rows(engine, rows, prompt_tokens, new_tokens):
    for row in range(rows):
        prompt = tuple(random.choices(range(10, 9999), k=prompt_tokens))
        engine.add_request(GenerateRequest(row, prompt, new_tokens))


def seconds_of(action):
    torch.cuda.synchronize()
    started = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def slowest_kernels(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_of(action)
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:14]
    return [(event.key[:60], event.count, round(event.device_time_total)) for event in events]


def decode(card, rows, profiles):
    """The step's time, and for a dense model its share of the limit: reading the weights and the keys once."""
    engine = card.new_engine()
    add_rows(engine, rows, CONTEXT_TOKENS, (ROUNDS + 1) * TIMED_STEPS + 50)
    for _ in range(math.ceil(rows * CONTEXT_TOKENS / card.plan.batch.step_tokens) + 6):
        engine.step()

    def steps():
        for _ in range(TIMED_STEPS):
            engine.step()

    seconds = statistics.median(seconds_of(steps) for _ in range(ROUNDS)) / TIMED_STEPS
    assert len(engine.scheduler.running) == rows
    figures = {"ms": round(1000 * seconds, 2)}
    shape, (placement,) = card.plan.shape, card.plan.placements
    if not (shape.has_experts or shape.is_recurrent):
        n_bytes = placement.footprint.weights_bytes - 2 * shape.vocab_size * shape.hidden_size
        n_bytes += rows * (CONTEXT_TOKENS + ROUNDS * TIMED_STEPS // 2) * shape.kv_bytes_per_token("bfloat16")
        figures["share"] = round(n_bytes / placement.device.speed.bytes_per_second / seconds, 3)
    return figures | ({"kernels": slowest_kernels(steps)} if profiles else {})


def prefill(card, profiles):
    engine = card.new_engine()

    def job():
        while engine.num_unfinished():
            engine.step()

    times = []
    for _ in range(ROUNDS):
        add_rows(engine, PROMPTS, PROMPT_TOKENS, 1)
        times.append(seconds_of(job))
    figures = {"tokens_per_second": round(PROMPTS * PROMPT_TOKENS / statistics.median(times))}
    if profiles:
        add_rows(engine, PROMPTS, PROMPT_TOKENS, 1)
        figures["kernels"] = slowest_kernels(job)
    return figures


def measure(name, without, profiles):
    case, sizes = CASES[name], MODELS[CASES[name].model]
    started = time.monotonic()
    assert "NULL_MACHINE" not in os.environ, "the stand-in computes nothing, so its times would mean nothing"
    with tempfile.TemporaryDirectory() as folder:
        layers = math.ceil(sizes["num_hidden_layers"] / 4)
        hollow(folder, case.model, layers, packing=case.packing, vocab_size=sizes["vocab_size"] // 512 * 128)
        workload = Workload(PROMPT_TOKENS, PROMPT_TOKENS, 100, rows=max(BATCHES))
        card = CardEngine(folder, workload, randomize, quantize=case.quantize, without=paths_named(without.split(",")))
    report = {
        "case": name,
        "card": card.plan.placements[0].device.name,
        "without": without,
        "dropped": {status.name: status.detail for status in card.statuses if not status.used},
        "start_seconds": round(time.monotonic() - started, 1),
        "racing_seconds": round(card.racer.seconds, 1),
        "decode": {rows: decode(card, rows, profiles and rows == BATCHES[1]) for rows in BATCHES},
        "prefill": prefill(card, profiles),
    }
    print(json.dumps(report), flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card_steps", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--without", default="", help="as for `gpuplan run`")
    parser.add_argument(
        "--profile", action="store_true", help="add the slowest kernels: their launches and microseconds"
    )
    arguments = parser.parse_args()
    failed = []
    for name in arguments.cases:  # this process never starts CUDA, so each case can have a fork of it
        process = multiprocessing.get_context("fork").Process(
            target=measure, args=(name, arguments.without, arguments.profile)
        )
        process.start()
        process.join()
        failed += [name] if process.exitcode else []
    raise SystemExit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
