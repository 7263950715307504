"""Launch every Triton kernel at published models' sizes, and print what each compiled variant takes, as JSON.

It runs on the stand-in, where Triton really compiles for the card.
"""

import json
import re
import subprocess
import tempfile
from functools import partial

import torch
import triton

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.experts import Experts
from gpuplan.launcher.engine.forward_batch import StepInputs
from gpuplan.launcher.engine.kernels import attention, experts, packed, pointwise, sampling, scan
from gpuplan.launcher.engine.packed.matrix import PackedMatrix
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.request import Sampling
from gpuplan.planner.model.hf.recurrent_ops import Scan


def empty(*size, dtype=torch.bfloat16):
    return torch.empty(size, dtype=dtype, device="cuda")


def launch_attention(heads, kv_heads, head_dim, dtype=torch.bfloat16, latent_dim=0, **params):
    cache = empty(64, 1 if latent_dim else 2, kv_heads, head_dim, dtype=dtype)
    table = empty(4, 64, dtype=torch.int32)
    for tokens, is_decode in ((2, False), (2, True), (512, True)):
        query, key = empty(tokens, heads, head_dim, dtype=dtype), empty(tokens, kv_heads, head_dim, dtype=dtype)
        inputs = StepInputs(*empty(4, tokens, dtype=torch.int64))
        tiles = empty(tokens, 2, dtype=torch.int32)
        attention.store(cache, key, key, inputs.new_slots)
        output = empty(tokens, heads, latent_dim or head_dim, dtype=dtype)
        attention.attend(
            query, cache, output, table, inputs, tiles, AttentionParams(0.1, **params), is_decode=is_decode
        )


def packed_stack(stack, rows, columns, encoding, bits, group_size, scale_dtype, block_rows=1, has_zeros=False):
    scales = empty(stack, rows // block_rows, columns // group_size, dtype=scale_dtype)
    return PackedMatrix(
        encoding=encoding,
        bits=bits,
        columns=columns,
        codes=empty(stack, rows, columns * bits // 8, dtype=torch.uint8),
        scales=scales,
        block_rows=block_rows,
        group_size=group_size,
        zeros=torch.empty_like(scales, dtype=torch.uint8) if has_zeros else None,
    )


def launch_experts(stack_of, **others):
    """At the sizes of Qwen3-30B-A3B."""
    layer = Experts(
        up=(stack_of(128, 1536, 2048),), down=stack_of(128, 2048, 768), activate=lambda x: x[:, :768], **others
    )
    for tokens in (4, 1024):
        experts.mixture(empty(tokens, 2048), empty(tokens, 8, dtype=torch.int64), empty(tokens, 8), layer)


def launch_scan(heads, key_heads, key_dim, value_dim, has_beta):
    query, gates = empty(4, key_heads, key_dim, dtype=torch.float32), empty(4, heads, dtype=torch.float32)
    op = Scan(
        query=query,
        key=query,
        value=empty(4, heads, value_dim),
        log_decay=gates[..., None],
        beta=gates if has_beta else None,
    )
    segments = StateSegments(empty(4, 4, dtype=torch.int64), 4)
    scan.fused_scan(op, empty(6, *op.state_shape, dtype=torch.float32), segments)


def launch_all():
    launch_attention(32, 8, 128)  # Llama 3
    launch_attention(28, 4, 128, torch.float16)  # Qwen2.5
    launch_attention(16, 8, 256, softcap=50.0, window=4096)  # Gemma 2
    launch_attention(64, 8, 64, sinks=empty(64), window=128)  # gpt-oss
    launch_attention(32, 32, 80, slopes=empty(32, dtype=torch.float32))  # BLOOM
    launch_attention(32, 4, 512)  # Gemma 4's full layers
    launch_attention(20, 1, 576, latent_dim=512)  # GLM-4.7-Flash
    launch_attention(40, 8, 128, window=8192, chunked=True)  # Llama 4
    launch_scan(32, 16, 128, 128, has_beta=True)  # Qwen3.5
    launch_scan(48, 1, 128, 64, has_beta=False)  # Granite 4
    for width in (128, 4096, 5376, 16384):
        pointwise.rms_norm(empty(1, 5, width), empty(width), 1e-5, 0.0)
    pointwise.rope(empty(1, 32, 5, 128), empty(1, 8, 5, 128), empty(1, 5, 96), empty(1, 5, 96))
    pointwise.gated_activation(empty(5, 14336), empty(5, 14336), "gelu_tanh")
    launch_experts(empty)
    for stack_of in (
        partial(packed_stack, encoding="e4m3", bits=8, group_size=128, scale_dtype=torch.float32, block_rows=128),
        partial(packed_stack, encoding="e2m1", bits=4, group_size=32, scale_dtype=torch.uint8),
        partial(packed_stack, encoding="integer", bits=4, group_size=128, scale_dtype=torch.float16, has_zeros=True),
    ):
        launch_experts(stack_of, down_bias=empty(128, 2048))
        packed.fused_widen(stack_of(1, 5120, 25600), torch.bfloat16)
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
    members = [
        item for module in (attention, experts, packed, pointwise, sampling, scan) for item in vars(module).items()
    ]
    kernels = {name: member for name, member in members if name.endswith("_kernel")}
    variants = {name: list(map(resources, kernel.device_caches[0][0].values())) for name, kernel in kernels.items()}
    print(json.dumps(variants))
