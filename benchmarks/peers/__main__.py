"""gpuplan and its peers in turn, with the same model, dtype, cores and rows, on the CPU or on the first GPU.

python -m benchmarks.peers FOLDER [--rounds 3] [--vllm PYTHON] [--dtype float32] [--only summarise] [--peers sorted]

FOLDER holds MTS-Dialog's validation.csv and summaries.csv. `--baseline CHECKOUT` races another commit of gpuplan too.
"""

import argparse
import atexit
import csv
import importlib.util
import json
import random
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gpuplan
from benchmarks.measure import EXAMPLES, GPUPLAN, Measured, measure, table
from benchmarks.peers.limit import distinct_prefix_tokens, rates, work
from benchmarks.peers.others import ON_GPU, PEERS
from benchmarks.peers.resident import ResidentVllm
from gpuplan.errors import ROWS_FAILED
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.frontend.processor import ProcessorArgs

DISTANT = 1.25  # a peer that is this many times slower than the best of transformers' gets one round
# As gpuplan's workers do: glibc otherwise returns freed activations to the system, and faults them in again.
KEEP_FREED = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


@dataclass(frozen=True)
class Workload:
    job: str
    data: str
    rows: int
    script_batch: int
    sorted_batch: int  # on a CPU; a GPU takes all the rows at once
    batch: int | None = None  # forced on gpuplan; vLLM then gets a KV cache of the same size


WORKLOADS = {
    "summarise": Workload("summarise.yaml", "validation.csv", 100, 32, 10),
    "judge": Workload("judge.yaml", "summaries.csv", 40, 10, 10),
    "long": Workload("converse.yaml", "validation.csv", 48, 32, 24),
    "questions": Workload("questions.yaml", "validation.csv", 240, 32, 10, batch=8),
}
QUESTIONS = (
    "What is the main complaint?",
    "Which medicines are named?",
    "How old is the patient?",
    "What does the doctor advise?",
    "Is any allergy mentioned?",
    "Since when has the patient been unwell?",
)


class Race:
    def __init__(self, workload: Workload, arguments: argparse.Namespace, folder: Path, vllm: ResidentVllm) -> None:
        self.vllm = vllm
        self.arguments, self.output, self.spec = arguments, folder / "out.csv", folder / "spec.json"
        self.job = read_job(EXAMPLES / workload.job).model_copy(update={"model": arguments.model})
        self.model = model_of(self.job)
        prompter = GenerateProcessor.of(ProcessorArgs(self.model, self.job)).prompter
        data = arguments.folder / workload.data
        if "question" in self.job.columns:
            data = _write_questions(_rows(data), workload.rows, folder / "questions.csv")
        rows = _rows(data)[: workload.rows]
        self.prompts = [prompter.prompt(row).tokens for row in rows]
        self.fields = fields = self.job.answer_fields
        self.regex = "\n".join(f"{field.name}: ({'|'.join(field.options)})" for field in fields)
        spec = {
            "model": str(self.model.checkpoint.folder),
            "dtype": arguments.dtype,
            "prompts": [prompter.text(row) for row in rows],
            "new_tokens": prompter.answer_format.max_tokens + 8 * bool(fields),
            "script_new_tokens": 100 if fields else self.job.max_new_tokens,
            "script_batch": workload.script_batch,
            "sorted_batch": len(rows) if ON_GPU else workload.sorted_batch,
            "batching": {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 256, "max_requests_per_batch": 16},
            "regex": self.regex,
            "vllm_limits": {},
        }
        self.spec.write_text(json.dumps(spec))
        keys = self.job.model_dump(exclude_unset=True) | {"keep": [], "include": ["raw", "tokens"]}
        (folder / "job.yaml").write_text(json.dumps(keys))
        self.ours = [*GPUPLAN, "run", folder / "job.yaml", data, "--limit", len(rows)]
        self.ours += ["-o", self.output, "--fresh", "--dtype", arguments.dtype, "--max-gpus", 1]
        self.same_cache = workload.batch is not None
        if workload.batch:
            self.ours += ["--batch", workload.batch]

    def run(self, who: str) -> Measured:
        if who in ("gpuplan", "baseline"):
            checkout = self.arguments.baseline.absolute() if who == "baseline" else EXAMPLES.parent
            # PYTHONSAFEPATH keeps the current folder, which may be another checkout, off the path.
            measured = measure(
                self.ours, env={"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}, statuses=(0, ROWS_FAILED)
            )
            measured.report["answers"] = [row["raw"].removeprefix("'").strip() for row in _rows(self.output)]
            if self.same_cache and who == "gpuplan":
                self._limit_vllm(measured.report["plan"])
            return measured
        if who == "vllm":
            return self.vllm.run(self.spec)
        command = [sys.executable, Path(__file__).with_name("others.py"), who, self.spec]
        return measure(command, env={} if who == "script" else KEEP_FREED)

    def _limit_vllm(self, plan: dict) -> None:
        """Give vLLM, which runs later, the KV cache of gpuplan's plan."""
        limits = {
            "kv_cache_memory_bytes": plan["batch"]["kv_tokens"] * plan["model"]["kv_bytes_per_token"],
            "max_model_len": max(map(len, self.prompts)) + self.job.max_new_tokens,
        }
        self.spec.write_text(json.dumps(json.loads(self.spec.read_text()) | {"vllm_limits": limits}))

    def results(self, runs: dict[str, list[Measured]], speeds: tuple[float, float]) -> str:
        ours, lines = runs["gpuplan"], []
        for who, measured in runs.items():
            line: list[object] = [who, len(measured)]
            for figure in (_generating, lambda run: run.process_seconds):
                seconds = list(map(figure, measured))
                spread = f" ({min(seconds):.1f}-{max(seconds):.1f})" * (len(seconds) > 1)
                ratio = statistics.median(seconds) / statistics.median(map(figure, ours))
                line += [f"{statistics.median(seconds):.1f}{spread}", f"{ratio:.2f}"]
            pairs = zip(measured[-1].report["answers"], ours[-1].report["answers"], strict=True)
            good = sum(self._parses(answer) if self.fields else answer == own for answer, own in pairs)
            lines.append([*line, max(run.peak_bytes for run in measured) >> 20, good])
        lengths = [int(row["tokens"] or 0) for row in _rows(self.output)]
        flops, n_bytes = work(self.model.shape, self.arguments.dtype, self.prompts, lengths, len(self.fields) or None)
        header = ["", "rounds", "generating, s", "ratio", "whole process, s", "ratio", "peak MiB"]
        return (
            f"{len(lengths)} rows, {sum(map(len, self.prompts)):,} tokens in, {sum(lengths):,} out "
            f"({min(lengths)} to {max(lengths)} a row). "
            f"Distinct prefix tokens: {distinct_prefix_tokens(self.prompts):,}; "
            f"gpuplan computed {ours[-1].report['computed_prompt_tokens']:,}, "
            f"in a KV cache of {ours[-1].report['plan']['batch']['kv_tokens']:,}. Limits: "
            f"{flops / 1e12:.2f} TFLOP take {flops / speeds[0]:.1f} s, "
            f"and {n_bytes / 1e9:.0f} GB take {n_bytes / speeds[1]:.1f} s.\n\n"
        ) + table([*header, "with every score" if self.fields else "same answers"], lines)

    def _parses(self, answer: str) -> bool:
        found = ((field, re.search(rf"^\W*{field.name}\W*(\d+)", answer, re.MULTILINE)) for field in self.fields)
        return all(match and match[1] in field.options for field, match in found)


def _generating(run: Measured) -> float:
    return run.report["generate_seconds"]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _write_questions(dialogues: list[dict[str, str]], rows: int, path: Path) -> Path:
    """Write a shuffled table that puts every question to each of the longest dialogues."""
    longest = sorted((row["dialogue"] for row in dialogues), key=len, reverse=True)[: rows // len(QUESTIONS)]
    pairs = [(dialogue, question) for dialogue in longest for question in QUESTIONS]
    random.Random(0).shuffle(pairs)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("dialogue", "question"), *pairs])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", help="default: what gpuplan chooses on this machine")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", metavar="PYTHON", default=importlib.util.find_spec("vllm") and sys.executable)
    parser.add_argument("--baseline", metavar="CHECKOUT", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    arguments.dtype = arguments.dtype or gpuplan.plan(arguments.model).to_json()["dtype"]
    speeds = rates(arguments.dtype)
    print(f"{arguments.dtype}: {speeds[0] / 1e9:,.0f} GFLOP/s and {speeds[1] / 1e9:.0f} GB/s", flush=True)
    vllm = ResidentVllm(arguments.vllm)
    atexit.register(vllm.close)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            race = Race(WORKLOADS[name], arguments, Path(folder), vllm)
            racing = ["gpuplan", *(peer for peer in arguments.peers if peer != "vllm" or arguments.vllm)]
            if arguments.baseline:
                racing.insert(1, "baseline")
            runs: dict[str, list[Measured]] = {who: [] for who in racing}
            for _ in range(arguments.rounds):
                for who in racing:
                    runs[who].append(run := race.run(who))
                    print(f"{name}, {who}: {_generating(run):.1f} s of {run.process_seconds:.1f}", file=sys.stderr)
                firsts = {
                    who: _generating(runs[who][0]) for who in racing if who not in ("gpuplan", "baseline", "vllm")
                }
                racing = [who for who in racing if firsts.get(who, 0) <= DISTANT * min(firsts.values(), default=0)]
                racing.reverse()  # so that a drift in the machine's speed favours none
            print(f"\n{name}: {race.results(runs, speeds)}", flush=True)


if __name__ == "__main__":
    main()
