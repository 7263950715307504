"""Launch every Triton kernel at published models' sizes, and print what each compiled variant takes, as JSON.

It runs on the stand-in, where Triton really compiles for the card.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.forward_batch import StepInputs
from gpuplan.launcher.engine.kernels import attention, experts, pointwise, sampling
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.request import Sampling


def empty(*size, dtype=torch.bfloat16):
    return torch.empty(size, dtype=dtype, device="cuda")


def launch_attention(heads, kv_heads, head_dim, dtype=torch.bfloat16, **params):
    cache = empty(64, 2, kv_heads, head_dim, dtype=dtype)
    table = empty(4, 64, dtype=torch.int32)
    for tokens, is_decode in ((2, False), (2, True), (512, True)):
        query, key = empty(tokens, heads, head_dim, dtype=dtype), empty(tokens, kv_heads, head_dim, dtype=dtype)
        inputs = StepInputs(*empty(4, tokens, dtype=torch.int64))
        tiles = empty(tokens, 2, dtype=torch.int32)
        attention.store(cache, key, key, inputs.new_slots)
        attention.attend(query, cache, query, table, inputs, tiles, AttentionParams(0.1, **params), is_decode=is_decode)


def launch_all():
    launch_attention(32, 8, 128)  # Llama 3
    launch_attention(28, 4, 128, torch.float16)  # Qwen2.5
    launch_attention(16, 8, 256, softcap=50.0, window=4096)  # Gemma 2
    launch_attention(64, 8, 64, sinks=empty(64), window=128)  # gpt-oss
    launch_attention(32, 32, 80, slopes=empty(32, dtype=torch.float32))  # BLOOM
    for width in (128, 4096, 5376, 16384):
        pointwise.rms_norm(empty(1, 5, width), empty(width), 1e-5, 0.0)
    pointwise.rope(empty(1, 32, 5, 128), empty(1, 8, 5, 128), empty(1, 5, 96), empty(1, 5, 96))
    pointwise.gated_activation(empty(5, 14336), empty(5, 14336), "gelu_tanh")
    for tokens in (4, 1024):  # Qwen3-30B-A3B
        routing = (empty(tokens, 8, dtype=torch.int64), empty(tokens, 8))
        experts.mixture(empty(tokens, 2048), *routing, empty(128, 1536, 2048), empty(128, 2048, 768), "silu")
    for logits in (empty(2, 128256), empty(2, 50257, dtype=torch.float32)):
        sampling.FUSED_DRAW.tokens(logits, [SamplingMetadata(Sampling(1.0), (), 0)] * 2)


def resources(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    figures = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": compiled.name,
        "sm": compiled.metadata.target.arch,
        "constants": str(list(compiled.src.constants.values())),
        "registers": figures["REG"],
        "spilled_bytes": figures["STACK"] + figures["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
    }


if __name__ == "__main__":
    launch_all()
    members = [item for module in (attention, experts, pointwise, sampling) for item in vars(module).items()]
    kernels = {name: member for name, member in members if name.endswith("_kernel")}
    variants = {name: list(map(resources, kernel.device_caches[0][0].values())) for name, kernel in kernels.items()}
    print(json.dumps(variants))
