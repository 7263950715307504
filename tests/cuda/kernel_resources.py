"""Launch every Triton kernel at published models' sizes, and print what each compiled variant takes, as JSON.

It runs on the stand-in, where Triton really compiles for the card.
"""

import itertools
import json
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.experts import Experts
from gpuplan.launcher.engine.forward_batch import StepInputs
from gpuplan.launcher.engine.kernels import (
    attention,
    candidates,
    convolution,
    experts,
    fp8,
    packed,
    pointwise,
    sampling,
    scan,
)
from gpuplan.launcher.engine.packed.matrix import PackedMatrix
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.request import Sampling
from gpuplan.planner.model.hf.recurrent_ops import Convolution, Scan

CAPABILITY = torch.cuda.get_device_capability()
HAS_TENSOR_CORES = CAPABILITY >= (8, 0)
DTYPE = torch.bfloat16 if HAS_TENSOR_CORES else torch.float16
# The encoding, its bits, the columns with one scale, the scales' dtype, the rows with one, and if it has zero points.
FORMATS = {
    "int8": ("integer", 8, 0, torch.float32, 1, False),
    "AWQ": ("integer", 4, 128, torch.float16, 1, True),
    "FP8": ("e4m3", 8, 128, torch.float32, 128, False),
    "MXFP4": ("e2m1", 4, 32, torch.uint8, 1, False),
}


def empty(*size, dtype=DTYPE):
    return torch.empty(size, dtype=dtype, device="cuda")


def launch_attention(heads, kv_heads, head_dim, dtype=DTYPE, latent_dim=0, is_fp8=False, **params):
    cache = empty(64, 1 if latent_dim else 2, kv_heads, head_dim, dtype=torch.uint8 if is_fp8 else dtype)
    table = empty(4, 64, dtype=torch.int32)
    group, value_dim = heads // kv_heads, latent_dim or head_dim
    steps = [(tokens, attention.plain_decode_blocks(group, value_dim), True) for tokens in (2, 512)]
    if HAS_TENSOR_CORES:
        steps = [(tokens, attention.decode_blocks(group, value_dim), True) for tokens in (2, 512)]
        steps.append((2, attention.prefill_blocks(value_dim), False))
    for tokens, blocks, is_decode in steps:
        query, key = empty(tokens, heads, head_dim, dtype=dtype), empty(tokens, kv_heads, head_dim, dtype=cache.dtype)
        inputs = StepInputs(*empty(4, tokens, dtype=torch.int64))
        tiles = empty(tokens, 2, dtype=torch.int32)
        attention.store(cache, key, key, inputs.new_slots)
        tensors = (query, cache, empty(tokens, heads, value_dim, dtype=dtype), table)
        attention.attend(*tensors, inputs, tiles, AttentionParams(0.1, **params), blocks, is_decode=is_decode)


def packed_stack(format, stack, rows, columns):
    encoding, bits, group_size, scale_dtype, block_rows, has_zeros = FORMATS[format]
    scales = empty(stack, rows // block_rows, columns // (group_size or columns), dtype=scale_dtype)
    return PackedMatrix(
        encoding=encoding,
        bits=bits,
        columns=columns,
        words=empty(stack, rows, columns * bits // 16, dtype=torch.int16),
        scales=scales,
        block_rows=block_rows,
        group_size=group_size or columns,
        zeros=torch.empty_like(scales, dtype=torch.uint8) if has_zeros else None,
    )


def first_tiles(schedules_by_tokens):
    return dict.fromkeys(schedules[0].tile for schedules in schedules_by_tokens.values())


def launch_experts(stack_of, **others):
    """At the sizes of Qwen3-30B-A3B."""
    layer = Experts(
        up=(stack_of(128, 1536, 2048),), down=stack_of(128, 2048, 768), activate=lambda x: x[:, :768], **others
    )
    for tile, *_ in candidates.EXPERTS.values():
        experts.mixture(empty(4, 2048), empty(4, 8, dtype=torch.int64), empty(4, 8), layer, tile)


def launch_recurrent(heads, key_heads, key_dim, value_dim, is_delta_rule):
    query, gates = empty(4, key_heads, key_dim), empty(4, heads, dtype=torch.float32)
    op = Scan(
        query=query,
        key=query,
        value=empty(4, heads, value_dim, dtype=DTYPE if is_delta_rule else torch.float32),
        log_decay=gates[..., None],
        beta=empty(4, heads) if is_delta_rule else None,
        normalizes=is_delta_rule,
    )
    segments = StateSegments(empty(2, 4, dtype=torch.int64), 4, np.array([[0, 1, 0, 0], [1, 3, 1, 1]]))
    chunk = candidates.CHUNKS[0] if HAS_TENSOR_CORES else None
    scan.fused_scan(op, empty(6, *op.state_shape, dtype=torch.float32), segments, chunk)
    mixed = Convolution(inputs=empty(4, 8192), weight=empty(8192, 4), bias=None, activation="silu")
    convolution.fused_convolution(mixed, empty(6, 3, 8192, dtype=torch.float32), segments)


def launch_all():
    launch_attention(32, 8, 128)  # Llama 3
    launch_attention(32, 8, 128, is_fp8=True)
    launch_attention(28, 4, 128, torch.float16)  # Qwen2.5
    launch_attention(16, 8, 256, softcap=50.0, window=4096)  # Gemma 2
    launch_attention(64, 8, 64, sinks=empty(64), window=128)  # gpt-oss
    launch_attention(32, 32, 80, slopes=empty(32, dtype=torch.float32))  # BLOOM
    launch_attention(32, 4, 512)  # Gemma 4's full layers
    launch_attention(20, 1, 576, latent_dim=512)  # GLM-4.7-Flash
    launch_attention(20, 20, 256)  # the same, expanded
    launch_attention(40, 8, 128, window=8192, chunked=True)  # Llama 4
    launch_recurrent(32, 16, 128, 128, is_delta_rule=True)  # Qwen3.5
    launch_recurrent(48, 1, 128, 64, is_delta_rule=False)  # Granite 4
    for width, gate in ((128, None), (128, empty(1, 5, 128)), (4096, None), (5376, None), (16384, None)):
        pointwise.rms_norm(empty(1, 5, width), gate, weight=empty(width), eps=1e-5, weight_offset=0.0)
    pointwise.rope(empty(1, 32, 5, 128), empty(1, 8, 5, 128), empty(1, 5, 96), empty(1, 5, 96))
    pointwise.gated_activation(empty(5, 14336), empty(5, 14336), "gelu_tanh")
    for logits in (empty(2, 128256), empty(2, 50257, dtype=torch.float32)):
        sampling.FUSED_DRAW.tokens(logits, [SamplingMetadata(Sampling(1.0), (), 0)] * 2)
    for format in FORMATS:
        packed.fused_widen(packed_stack(format, 1, 5120, 25600), DTYPE)
    if HAS_TENSOR_CORES:
        launch_products()


def launch_products():
    pointwise.clamped_swiglu(empty(5, 5760), 1.702, 7.0)
    launch_experts(empty)
    for format in ("AWQ", "FP8", "MXFP4"):
        launch_experts(partial(packed_stack, format), down_bias=empty(128, 2048))
    for format, tile in itertools.product(FORMATS, first_tiles(candidates.PRODUCTS)):
        packed.fused_product(empty(4, 5120), packed_stack(format, 1, 5120, 5120), None, tile, splits=2)
    for tile in first_tiles(candidates.FP8_PRODUCTS) if CAPABILITY >= (8, 9) else ():
        fp8.fp8_product(empty(4, 5120), packed_stack("FP8", 1, 5120, 5120), None, tile, splits=2)


def dump(compiled, flag):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        path = {"PATH": str(Path(tools.nvdisasm.path).parent)}
        command = [tools.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True, env=path, stderr=subprocess.DEVNULL)


def resources(compiled):
    usage = dump(compiled, "-res-usage")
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
        item
        for module in (attention, convolution, experts, fp8, packed, pointwise, sampling, scan)
        for item in vars(module).items()
    ]
    kernels = {name: member for name, member in members if name.endswith("_kernel")}
    variants = {name: list(map(resources, kernel.device_caches[0][0].values())) for name, kernel in kernels.items()}
    print(json.dumps(variants))
