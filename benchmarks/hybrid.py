"""The summarise job on a random hybrid of about 100M parameters, against an earlier commit of gpuplan.

python -m benchmarks.hybrid DATA.csv [--baseline cdf7bd9] [--rounds 1]
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.measure import EXAMPLES, measure, table
from gpuplan.job.spec.job import read_job

JOB = EXAMPLES / "summarise.yaml"


def save_model(folder: Path) -> int:
    """A small Qwen3.5 with the summarise job's tokenizer. Returns its number of parameters."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(read_job(JOB).model)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=20,  # three of linear attention to each of full attention
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        linear_num_key_heads=4,
        linear_num_value_heads=4,
        tie_word_embeddings=True,
        initializer_range=0.06,  # so that an answer depends on its prompt
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def install(commit: str, folder: Path) -> None:
    """Put that commit's package, without its dependencies, into a folder."""
    source = f"git+file://{EXAMPLES.parent}@{commit}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, source], check=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--baseline", default="cdf7bd9")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parameters = save_model(folder / "model")
        install(arguments.baseline, folder / "baseline")
        job = folder / "job.yaml"
        job.write_text(JOB.read_text().replace(read_job(JOB).model, str(folder / "model")))

        def run(output: Path, env: dict[str, str]) -> tuple[float, float, list[str]]:
            flags = ["-o", output, "--devices", "cpu", "--dtype", "float32"]
            measured = measure([sys.executable, "-P", "-m", "gpuplan", "run", job, arguments.data, *flags], env=env)
            with output.open(newline="", encoding="utf-8-sig") as file:
                answers = [row["result"] for row in csv.DictReader(file)]
            return measured.report["generate_seconds"], measured.process_seconds, answers

        rows = []
        for number in range(arguments.rounds):
            then, then_whole, expected = run(folder / f"then-{number}.csv", {"PYTHONPATH": str(folder / "baseline")})
            now, now_whole, answers = run(folder / f"now-{number}.csv", {})
            equal = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
            ratios = (f"{then / now:.2f}", f"{then_whole / now_whole:.2f}")
            rows.append([f"{then:.1f}", f"{now:.1f}", *ratios, f"{equal}/{len(answers)}", len(set(answers))])
    print(f"{parameters / 1e6:.0f}M parameters")
    print(table([f"{arguments.baseline}, s", "now, s", "ratio", "whole process", "equal answers", "distinct"], rows))


if __name__ == "__main__":
    main()
