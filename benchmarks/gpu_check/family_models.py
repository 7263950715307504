"""Write two layers of each family at a published model's sizes, and score some rows through transformers in float32."""

import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.gpu_check import packings
from benchmarks.gpu_check.findings import NO_VALUES, Finding, Setting
from benchmarks.gpu_check.reference import MIN_TOLERANCE, Reference, token_log_probabilities
from benchmarks.gpu_check.setup import Setup, check_disk, claim_device
from benchmarks.gpu_check.sizes import SCORED_TOKENS
from gpuplan.errors import GpuplanError, first_line
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.planner.fast_paths import has_fp8_cores

ROWS = 16
VOCAB_SIZE = 8192  # the head is no part of a layer, and a real one would double the time and the disk
LONG_ROW_FACTOR = 4  # the first row is so many times as long as the others can be
TOLERANCE_SHARE = 0.2  # of a whole model's least tolerance: two layers round far less


@dataclass(frozen=True)
class Family:
    model_type: str
    sizes: dict[str, Any]
    small_sizes: dict[str, Any] = field(default_factory=dict)  # beyond `_SMALL`, under `--size small`
    packing: packings.Packing | None = None


def _sizes(hidden: int, intermediate: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (hidden, intermediate, heads, kv_heads), strict=True)) | others


_SMALL = _sizes(128, 256, 4, 2)
_LLAMA_8B = _sizes(4096, 14336, 32, 8)
_QWEN3_30B = _sizes(2048, 6144, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
_QWEN3_5_9B = _sizes(4096, 12288, 16, 4, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32)
_GLM_FLASH = _sizes(2048, 10240, 20, 20, q_lora_rank=768, kv_lora_rank=512, qk_nope_head_dim=192, v_head_dim=256)
_GPT_OSS_20B = _sizes(2880, 2880, 64, 8, head_dim=64, num_local_experts=32, num_experts_per_tok=4)
FAMILIES = {
    "dense": Family("llama", _LLAMA_8B),
    "experts": Family("qwen3_moe", _QWEN3_30B, {"num_experts": 16, "moe_intermediate_size": 32}),
    "hybrid": Family(
        "qwen3_5_text",
        _QWEN3_5_9B | {"layer_types": ["linear_attention", "full_attention"]},
        {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    ),
    "MLA": Family(
        "glm4_moe_lite",
        _GLM_FLASH | {"n_routed_experts": 64, "moe_intermediate_size": 1536},
        {"num_key_value_heads": 4, "n_routed_experts": 8, "moe_intermediate_size": 32},
    ),
    "FP8": Family("llama", _LLAMA_8B, packing=packings.FP8),
    "FP8 activations": Family("llama", _LLAMA_8B, packing=packings.FP8_ACTIVATIONS),
    "AWQ": Family("llama", _LLAMA_8B, packing=packings.AWQ),
    "GPTQ": Family("llama", _LLAMA_8B, packing=packings.GPTQ),
    "compressed-tensors": Family("llama", _LLAMA_8B, packing=packings.COMPRESSED),
    "MXFP4": Family("gpt_oss", _GPT_OSS_20B, {"num_local_experts": 8}, packings.MXFP4),
}


def run(setting: Setting) -> Iterator[Finding]:
    setup = Setup.read(setting)
    device = setup.hardware(setting).devices[0]
    place = claim_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in a worker: it builds a plan for every new shape
    torch.backends.cudnn.enabled = False  # its float32 convolutions are TF32
    transformers.logging.disable_progress_bar()
    for name, family in FAMILIES.items():
        try:
            model = _write_model(family, setup, place, setting.family_folder(name))
            if family.packing and family.packing.rounds_inputs and has_fp8_cores(device):
                for path, module in model.named_modules():
                    if path.endswith("_proj"):
                        module.register_forward_pre_hook(packings.round_inputs)
            reference = _reference(model, setup)
        except (GpuplanError, torch.OutOfMemoryError) as error:
            yield Finding(name, "FAILED", first_line(error))
            continue
        reference.write(setting, name)
        if setup.computes:
            detail = (
                f"{setup.dtype} is {reference.noise:.1e} nats from float32, and {reference.worst_noise:.1e} at worst"
            )
            yield Finding(name, "ok", detail, {"noise": reference.noise, "worst_noise": reference.worst_noise})
        else:
            yield Finding(name, "untested", NO_VALUES)
        del model


@torch.no_grad()
def _write_model(family: Family, setup: Setup, place: torch.device, folder: Path) -> Any:
    """Save the checkpoint, and return a plain model with the weights that it stands for."""
    sizes = family.sizes | (_SMALL | family.small_sizes if setup.size_name == "small" else {})
    spread = (2 / sizes["hidden_size"]) ** 0.5  # as in the whole model
    no_tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(
        family.model_type, num_hidden_layers=2, vocab_size=VOCAB_SIZE, initializer_range=spread, **sizes, **no_tokens
    )
    torch.manual_seed(0)
    with place:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, setup.dtype), experts_implementation="eager"
        )
    check_disk(folder.parent, model.get_memory_footprint())
    byte_tokenizer().save_pretrained(folder)
    if family.packing is None:
        model.save_pretrained(folder)
    else:
        save_file(_packed_tensors(model, family.packing, spread), folder / "model.safetensors")
        settings = json.loads(model.config.to_json_string()) | {
            "quantization_config": family.packing.quantization_config
        }
        (folder / "config.json").write_text(json.dumps(settings))
    return model.eval()


def _packed_tensors(model: Any, packing: packings.Packing, spread: float) -> dict[str, Tensor]:
    """Draw the tensors to store, and give the model their weights."""
    tensors = {}
    for name, parameter in model.state_dict().items():
        if name.endswith(packing.name_ending):
            stored, weights = packing.draw(parameter, spread)
            parameter.copy_(weights)
            tensors |= {name.removesuffix("weight") + ending: part.contiguous() for ending, part in stored.items()}
        else:
            tensors[name] = parameter.cpu()
    return tensors


def _reference(model: Any, setup: Setup) -> Reference:
    """Score random answers in the device's dtype and then in float32. The first shows how far rounding alone goes."""
    rng = random.Random(0)
    vocabulary = range(8, VOCAB_SIZE)
    longest = setup.size.max_prompt_tokens
    lengths = [LONG_ROW_FACTOR * longest, *(rng.randint(1, longest) for _ in range(ROWS - 1))]
    prompts = [rng.choices(vocabulary, k=length) for length in lengths]
    answers = [rng.choices(vocabulary, k=SCORED_TOKENS) for _ in prompts]

    def scored() -> list[list[float]]:
        return [token_log_probabilities(model, *row) for row in zip(prompts, answers, strict=True)]

    rounded = scored()
    model.float()
    exact = scored()
    errors = (torch.tensor(rounded) - torch.tensor(exact)).abs()
    if setup.computes and not math.isfinite(errors.sum()):
        raise GpuplanError(f"transformers' own logits are not finite in {setup.dtype}.")
    return Reference(
        prompts=prompts,
        tokens=answers,
        log_probabilities=exact,
        noise=float(errors.square().mean().sqrt()),
        worst_noise=float(errors.max()),
        min_tolerance=TOLERANCE_SHARE * MIN_TOLERANCE[setup.dtype],
    )
