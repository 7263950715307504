"""The summarise job on a random hybrid of about 100M parameters, on the native engine and through `generate`.

python -m benchmarks.hybrid DATA.csv [--limit 100] [--rounds 1]
"""

import argparse
import csv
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


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parameters = save_model(folder / "model")
        job = folder / "job.yaml"
        job.write_text(JOB.read_text().replace(read_job(JOB).model, str(folder / "model")))

        def run(output: Path, engine: str) -> tuple[float, float, list[str]]:
            flags = [
                "-o",
                output,
                "--devices",
                "cpu",
                "--dtype",
                "float32",
                "--engine",
                engine,
                "--limit",
                str(arguments.limit),
            ]
            measured = measure([sys.executable, "-P", "-m", "gpuplan", "run", job, arguments.data, *flags])
            with output.open(newline="", encoding="utf-8-sig") as file:
                answers = [row["result"] for row in csv.DictReader(file)]
            return measured.report["generate_seconds"], measured.process_seconds, answers

        rows = []
        for number in range(arguments.rounds):
            plain, plain_whole, expected = run(folder / f"plain-{number}.csv", "generate")
            native, native_whole, answers = run(folder / f"native-{number}.csv", "tuned")
            equal = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
            ratios = (f"{plain / native:.2f}", f"{plain_whole / native_whole:.2f}")
            rows.append([f"{plain:.1f}", f"{native:.1f}", *ratios, f"{equal}/{len(answers)}", len(set(answers))])
    print(f"{parameters / 1e6:.0f}M parameters")
    print(table(["generate, s", "native, s", "ratio", "whole process", "equal answers", "distinct"], rows))


if __name__ == "__main__":
    main()
