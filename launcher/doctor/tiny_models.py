"""Write the doctor's models, which have random weights. Between them they have a use for every fast path."""

import json
from pathlib import Path
from typing import Any

from gpuplan.launcher.doctor.tiny_tokenizer import VOCAB_SIZE, byte_tokenizer

LAYERS = 16  # a stage on each card of the largest servers
LARGEST_CODE = 127
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "initializer_range": 0.05,
}


def write_dense(folder: Path, layers: int = LAYERS) -> Path:
    return _write(folder, "llama", num_hidden_layers=layers)


def write_hybrid(folder: Path) -> Path:
    """Write a model with experts, and with a recurrent layer."""
    return _write(
        folder,
        "qwen3_next",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
    )


def write_latent(folder: Path) -> Path:
    """Write a model with MLA, and no experts."""
    latents = {"q_lora_rank": 64, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    return _write(folder, "deepseek_v3", num_hidden_layers=2, first_k_dense_replace=2, num_key_value_heads=8, **latents)


def write_fp8_activations(folder: Path) -> Path:
    return write_packed(folder, activation_scheme="dynamic")


def write_packed(folder: Path, **settings: str) -> Path:
    """Write a dense model whose linear layers are stored in FP8."""
    return _write_rounded(folder, "float8_e4m3fn", {"quant_method": "fp8"} | settings)


def write_integers(folder: Path) -> Path:
    """Write a dense model whose linear layers are stored in int8, as compressed-tensors does it."""
    weights = {"num_bits": 8, "type": "int", "strategy": "tensor"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": {"weights": weights}},
    }
    return _write_rounded(folder, "int8", settings)


def _write_rounded(folder: Path, dtype_name: str, quantization_config: dict[str, Any]) -> Path:
    import torch
    from safetensors.torch import load_file, save_file

    write_dense(folder, layers=2)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / LARGEST_CODE
        tensors[name] = (tensors[name] / scale).to(getattr(torch, dtype_name))
        tensors[f"{name}_scale_inv"] = scale
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return folder


def _write(folder: Path, model_type: str, **sizes: Any) -> Path:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
