"""Checkpoints of real sizes whose weights are a hole in the file, so that they take no disk.

python -m tests.support.nullcuda.hollow MODEL FOLDER [--layers N] [--packing NAME] [--tokenizer NAME]
"""

import argparse
import copy
import json
import math
import struct
from pathlib import Path

import transformers
from transformers.core_model_loading import revert_weight_conversion

from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.hf.meta_model import build_meta_model, read_config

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
        norm_topk_prob=True,
    ),
    "gpt-oss-20b": _config("gpt_oss", 2880, 2880, 24, 64, 8, 201088, num_local_experts=32),
    "qwen3-32b": _config("qwen3", 5120, 25600, 64, 64, 8, 151936, head_dim=128),
    "qwen3.5-9b": _config(
        "qwen3_5_text", 4096, 12288, 32, 16, 4, 248320, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32
    ),
    "glm-4.7-flash": _config(
        "glm4_moe_lite",
        *(2048, 10240, 47, 20, 20, 154880),
        q_lora_rank=768,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_routed_experts=64,
        moe_intermediate_size=1536,
    ),
}
_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128}}
PACKINGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "w4a16": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": _W4A16}},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    "mxfp4": {"quant_method": "mxfp4"},
}
_ITEMSIZE = {"BF16": 2, "F16": 2, "I32": 4}


def hollow(folder, model, layers=None, tokenizer=None, packing=None, **changes):
    """Write one of `MODELS`, or the model of a folder's config.json, whole or with fewer layers.

    It is in bfloat16, or packed as its config or `packing` says. The default tokenizer has a token a byte.
    """
    settings = copy.deepcopy(MODELS.get(model)) or json.loads(Path(model, "config.json").read_text())
    settings |= changes | ({"quantization_config": PACKINGS[packing]} if packing else {})
    text = settings.get("text_config", settings)
    for part in (settings, text):
        part |= {"dtype": "bfloat16", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(settings))
    (transformers.AutoTokenizer.from_pretrained(tokenizer) if tokenizer else byte_tokenizer()).save_pretrained(folder)
    checkpoint = find_checkpoint(str(folder))
    module = build_meta_model(checkpoint, read_config(checkpoint))
    # As on the Hub: experts are stored one by one, and fused while they load.
    weights = {name: tensor for name, tensor in module.state_dict().items() if name not in module.all_tied_weights_keys}
    method = settings.get("quantization_config", {}).get("quant_method")
    stored = {}
    for name, weight in revert_weight_conversion(module, weights).items():
        stored |= _stored(name, list(weight.shape), method)
    _write_holes(Path(folder) / "model.safetensors", stored)
    return folder


def _stored(name, shape, method):
    """The dtype and shape of each tensor that holds this weight."""
    if method == "fp8" and name.endswith("_proj.weight"):
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("BF16", [math.ceil(n / 128) for n in shape])}
    if method in ("awq", "gptq", "compressed-tensors") and name.endswith("_proj.weight"):
        (rows, columns), module = shape, name.removesuffix("weight")
        if method == "compressed-tensors":
            return {f"{name}_packed": ("I32", [rows, columns // 8]), f"{name}_scale": ("BF16", [rows, columns // 128])}
        return {
            f"{module}qweight": ("I32", [columns, rows // 8] if method == "awq" else [columns // 8, rows]),
            f"{module}qzeros": ("I32", [columns // 128, rows // 8]),
            f"{module}scales": ("F16", [columns // 128, rows]),
        }
    if method == "mxfp4" and len(shape) == 3:
        experts, inputs, outputs = shape
        groups = [experts, outputs, inputs // 32]
        return {f"{name}_blocks": ("U8", [*groups, 16]), f"{name}_scales": ("U8", groups)}
    return {name: ("BF16", shape)}


def _write_holes(path, stored):
    header, end = {}, 0
    for name, (dtype, shape) in stored.items():
        start, end = end, end + math.prod(shape) * _ITEMSIZE.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.support.nullcuda.hollow")
    parser.add_argument("model", help=f"a folder with a config.json, or one of {', '.join(MODELS)}")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--packing", choices=PACKINGS)
    parser.add_argument("--tokenizer", help="a model whose tokenizer to take")
    hollow(**vars(parser.parse_args()))
