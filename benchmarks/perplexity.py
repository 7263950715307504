"""Compare the perplexity of `--quantize int8` with that of the plain model, and of bitsandbytes' int8.

python -m benchmarks.perplexity TABLE.csv [--model NAME] [--column dialogue] [--dtype float32]
"""

import argparse
import csv
import math
from pathlib import Path

import torch
import transformers

from benchmarks.measure import table
from tests.support.engines import Local

MAX_TOKENS = 256


@torch.inference_mode()
def perplexity(model: torch.nn.Module, texts: list[list[int]]) -> float:
    losses = [model(tokens, labels=tokens).loss * (tokens.numel() - 1) for tokens in (torch.tensor([t]) for t in texts)]
    return math.exp(sum(losses) / sum(len(text) - 1 for text in texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--column", default="dialogue")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    ours = Local(arguments.model, engine="generate", quantize="int8", dtype=arguments.dtype)
    with arguments.table.open(newline="", encoding="utf-8-sig") as file:
        texts = [ours.model.tokenizer.encode(row[arguments.column])[:MAX_TOKENS] for row in csv.DictReader(file)]

    def plain(**options: object) -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, **options)

    models = {
        "unquantized": plain(),
        "gpuplan's int8": ours.module,
        "bitsandbytes' int8": plain(
            quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True), device_map="cpu"
        ),
    }
    print(f"{sum(map(len, texts)):,} tokens\n")
    print(table(["", "perplexity"], [[name, f"{perplexity(model, texts):.3f}"] for name, model in models.items()]))


if __name__ == "__main__":
    main()
