"""A job of one row, from the command's start to its end, beside a bare transformers script.

python -m benchmarks.start [ROUNDS]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import GPUPLAN, table

MODEL, QUESTION, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", 8
SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
model = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype="float32")
chat = [{{"role": "user", "content": {QUESTION!r}}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens={NEW_TOKENS}, do_sample=False)[0]))
"""
FLAGS = ["--prompt", "{text}", "--max-new-tokens", str(NEW_TOKENS), "--dtype", "float32", "--devices", "cpu", "--fresh"]


def seconds(command: list[str], folder: str) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main(rounds: int = 5) -> None:
    commands = [sys.executable, "-c", SCRIPT], [*GPUPLAN, "run", MODEL, "one.csv", *FLAGS]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.csv").write_text(f"text\n{QUESTION}\n")
        _warm_up, *times = ([seconds(command, folder) for command in commands] for _ in range(rounds + 1))
    columns = [script for script, _ in times], [ours for _, ours in times], [ours / script for script, ours in times]
    print(table(["script, s", "gpuplan, s", "ratio in a round"], [list(map(spread, columns))]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
