"""The sizes of the random model and of its job."""

import random
from dataclasses import dataclass

from gpuplan.errors import DoesNotFit
from gpuplan.units import GIB, size

SCORED_TOKENS = 16  # of each answer, compared with transformers


@dataclass(frozen=True)
class Size:
    min_free_bytes: int  # for the weights, and `generate` on all the rows at once
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    vocab_size: int = 128256
    tied: bool = False
    rows: int = 64
    max_prompt_tokens: int = 512
    new_tokens: int = 64

    def prompts(self, seed: int) -> list[list[int]]:
        """Random tokens of uneven lengths. Every other row starts with the same prefix."""
        rng, vocabulary = random.Random(seed), range(8, self.vocab_size)
        prefix = rng.choices(vocabulary, k=self.max_prompt_tokens // 8)
        prompts = []
        for row in range(self.rows):
            length = rng.randint(self.max_prompt_tokens // 2, self.max_prompt_tokens)
            start = prefix if row % 2 else []
            prompts.append(start + rng.choices(vocabulary, k=length - len(start)))
        return prompts


# Largest first. `small` is for trying the command itself.
SIZES = {
    "llama-3.1-8b": Size(30 * GIB, 4096, 14336, layers=32, heads=32, kv_heads=8),
    "llama-3.2-3b": Size(16 * GIB, 3072, 8192, layers=28, heads=24, kv_heads=8, tied=True),
    "llama-3.2-1b": Size(9 * GIB, 2048, 8192, layers=16, heads=32, kv_heads=8, tied=True),
    "small": Size(
        0, 256, 512, layers=6, heads=4, kv_heads=2, vocab_size=512, rows=12, max_prompt_tokens=64, new_tokens=16
    ),
}


def largest_fitting(free_bytes: int) -> str:
    real_sizes = {name: entry for name, entry in SIZES.items() if name != "small"}
    for name, entry in real_sizes.items():
        if entry.min_free_bytes <= free_bytes:
            return name
    least = min(entry.min_free_bytes for entry in real_sizes.values())
    raise DoesNotFit(
        f"a model of a real size needs {size(least)}, and the device has {size(free_bytes)} free. "
        "Name another with --devices, or pass `--size small`."
    )
