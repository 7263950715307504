"""Checkpoints of real sizes whose weights are a hole in the file, so that they take no disk.

python -m tests.support.nullcuda.hollow MODEL FOLDER [--layers N] [--tokenizer NAME]
"""

import argparse
import json
import struct
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer

# The sizes of published models. Hidden size, MLP width, layers, heads, KV heads and vocabulary.
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def _config(model_type, *sizes, **others):
    settings = dict(zip(_KEYS, sizes, strict=True))
    return {"model_type": model_type, "max_position_embeddings": 131072, **settings, **others}


MODELS = {
    "llama-3.2-3b": _config("llama", 3072, 8192, 28, 24, 8, 128256, tie_word_embeddings=True),
    "llama-3.1-8b": _config("llama", 4096, 14336, 32, 32, 8, 128256),
    "llama-3.1-70b": _config("llama", 8192, 28672, 80, 64, 8, 128256),
    "gemma-2-9b": _config("gemma2", 3584, 14336, 42, 16, 8, 256000, head_dim=256),
    "qwen3-30b-a3b": _config(
        "qwen3_moe",
        *(2048, 6144, 48, 32, 4, 151936),
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "gpt-oss-20b": _config("gpt_oss", 2880, 2880, 24, 64, 8, 201088, num_local_experts=32),
}


def hollow(folder, model, layers=None, tokenizer=None):
    """Write one of `MODELS` in bfloat16, whole or with fewer layers. The default tokenizer has a token a byte."""
    settings = MODELS[model] | {"dtype": "bfloat16", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if layers:
        settings["num_hidden_layers"] = layers
    config = transformers.AutoConfig.for_model(**settings)
    config.save_pretrained(folder)
    (transformers.AutoTokenizer.from_pretrained(tokenizer) if tokenizer else byte_tokenizer()).save_pretrained(folder)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config)
    # As on the Hub: experts are stored one by one, and fused while they load.
    _write_holes(Path(folder) / "model.safetensors", revert_weight_conversion(module, dict(module.named_parameters())))
    return folder


def _write_holes(path, weights):
    header, end = {}, 0
    for name, weight in weights.items():
        start, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.support.nullcuda.hollow")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokenizer", help="a model whose tokenizer to take")
    hollow(**vars(parser.parse_args()))
