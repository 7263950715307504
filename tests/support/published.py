"""The shapes of real models, built from their published sizes."""

import csv
import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.introspect import read_shape
from gpuplan.planner.model.spec import ModelShape


def tsv(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def shape_from(config: dict) -> ModelShape:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_shape(find_checkpoint(folder))


def published_shape(folder: Path, model: str) -> ModelShape:
    config = folder / "configs" / model.replace("/", "--") / "config.json"
    if config.exists():
        return read_shape(find_checkpoint(str(config.parent)))
    row = next(row for row in tsv(folder / "weights.tsv") if row["model"] == model)
    return shape_from(json.loads(row["shape_without_config"]))


def decoder(model_type, *, layers, hidden, mlp, heads, kv_heads, vocab, context, tied=False, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "dtype": "bfloat16",
    } | others


# Only what bears on a plan. test_introspect.py holds them to the whole configs, where those are at hand.
# fmt: off
CONFIGS = {
    "meta-llama/Llama-2-7b-hf": decoder(
        "llama", layers=32, hidden=4096, mlp=11008, heads=32, kv_heads=32, vocab=32000, context=4096, dtype="float16"
    ),
    "meta-llama/Llama-3.2-3B-Instruct": decoder(
        "llama", layers=28, hidden=3072, mlp=8192, heads=24, kv_heads=8, vocab=128256, context=131072, tied=True
    ),
    "meta-llama/Llama-3.1-8B-Instruct": decoder(
        "llama", layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, vocab=128256, context=131072
    ),
    "meta-llama/Meta-Llama-3-70B": decoder(
        "llama", layers=80, hidden=8192, mlp=28672, heads=64, kv_heads=8, vocab=128256, context=8192
    ),
    "mistralai/Mistral-7B-v0.1": decoder(
        "mistral", layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, vocab=32000, context=32768,
        sliding_window=4096,
    ),
    "google/gemma-2-9b": decoder(
        "gemma2", layers=42, hidden=3584, mlp=14336, heads=16, kv_heads=8, vocab=256000, context=8192, tied=True,
        head_dim=256, sliding_window=4096,
    ),
    "google/gemma-3-1b-it": decoder(
        "gemma3_text", layers=26, hidden=1152, mlp=6912, heads=4, kv_heads=1, vocab=262144, context=32768, tied=True,
        head_dim=256, sliding_window=512, sliding_window_pattern=6,
    ),
    "Qwen/Qwen2.5-7B-Instruct": decoder(
        "qwen2", layers=28, hidden=3584, mlp=18944, heads=28, kv_heads=4, vocab=152064, context=32768,
        sliding_window=131072, use_sliding_window=False,
    ),
    "Qwen/Qwen3-30B-A3B": decoder(
        "qwen3_moe", layers=48, hidden=2048, mlp=6144, heads=32, kv_heads=4, vocab=151936, context=40960,
        head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "deepseek-ai/DeepSeek-V3.1": decoder(
        "deepseek_v3", layers=61, hidden=7168, mlp=18432, heads=128, kv_heads=128, vocab=129280, context=163840,
        n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, kv_lora_rank=512, q_lora_rank=1536,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    ),
    "bigscience/bloom": {
        "model_type": "bloom", "n_layer": 70, "hidden_size": 14336, "n_head": 112, "vocab_size": 250880
    },
}
# fmt: on


@functools.cache
def shape_of(model: str) -> ModelShape:
    return replace(shape_from(CONFIGS[model]), name=model)
