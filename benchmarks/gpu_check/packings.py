"""Random matrices as each stored packing holds them, with the weights that they stand for by that format's formula."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

GROUP_SIZE = 128
MX_GROUP_SIZE = 32
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble in which each of eight outputs lies
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The tensors to store, on the host and by their names' endings, and the float32 weights on the device.
Packed = tuple[dict[str, Tensor], Tensor]


@dataclass(frozen=True)
class Packing:
    quantization_config: dict[str, Any]
    name_ending: str  # of the parameters that it packs
    draw: Callable[[Tensor, float], Packed]  # takes the parameter, and about the spread that its weights should have
    rounds_inputs: bool = False  # to FP8, on a card that multiplies in that


def _fp8(like: Tensor, spread: float) -> Packed:
    rows, columns = like.shape
    codes = torch.randn(rows, columns).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = _scales(math.ceil(rows / GROUP_SIZE), math.ceil(columns / GROUP_SIZE), mean=spread / 64)
    spread_out = scales.to(like.device).repeat_interleave(GROUP_SIZE, 0).repeat_interleave(GROUP_SIZE, 1)
    return {"weight": codes, "weight_scale_inv": scales}, codes.to(like.device).float() * spread_out[:rows, :columns]


def round_inputs(_module: object, inputs: tuple[Tensor]) -> Tensor:
    """A forward pre-hook that rounds activations as DeepSeek's FP8 does."""
    groups = inputs[0].float().unflatten(-1, (-1, GROUP_SIZE))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(inputs[0].dtype)


def _awq(like: Tensor, spread: float) -> Packed:
    rows, columns = like.shape
    codes, zeros = _words(columns, rows // 8), _words(columns // GROUP_SIZE, rows // 8)
    scales = _scales(columns // GROUP_SIZE, rows, mean=spread / 6).half()
    groups = torch.arange(columns, device=like.device) // GROUP_SIZE
    centred = _nibbles(codes, like, AWQ_ORDER) - _nibbles(zeros, like, AWQ_ORDER)[groups]
    return {"qweight": codes, "qzeros": zeros, "scales": scales}, (centred * scales.to(like.device)[groups]).T


def _gptq(like: Tensor, spread: float) -> Packed:
    """With act-order, so that a group's columns lie apart."""
    rows, columns = like.shape
    codes = _words(rows, columns // 8)
    zeros = torch.full((columns // GROUP_SIZE, rows // 8), 0x77777777, dtype=torch.int32)  # 8, stored less one
    scales = _scales(columns // GROUP_SIZE, rows, mean=spread / 5).half()
    groups = (torch.randperm(columns) // GROUP_SIZE).int()
    weights = (_nibbles(codes, like) - 8) * scales.to(like.device)[groups.to(like.device)].T
    return {"qweight": codes.T, "qzeros": zeros, "scales": scales, "g_idx": groups}, weights


def _compressed(like: Tensor, spread: float) -> Packed:
    rows, columns = like.shape
    codes = _words(rows, columns // 8)
    scales = _scales(rows, columns // GROUP_SIZE, mean=spread / 5).bfloat16()
    weights = (_nibbles(codes, like) - 8) * scales.to(like.device).repeat_interleave(GROUP_SIZE, 1)
    return {"weight_packed": codes, "weight_scale": scales, "weight_shape": torch.tensor([rows, columns])}, weights


def _mxfp4(like: Tensor, spread: float) -> Packed:
    """gpt-oss's experts, which are [experts, in, out]."""
    experts, columns, rows = like.shape
    words = _words(experts, rows, columns // 8)
    exponents = round(math.log2(spread / 3)) + torch.randint(-1, 1, (experts, rows, columns // MX_GROUP_SIZE))
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=like.device)
    weights = torch.empty((experts, rows, columns), device=like.device)
    for expert in range(experts):
        scales = exponents[expert].exp2().to(like.device).repeat_interleave(MX_GROUP_SIZE, 1)
        weights[expert] = values[_nibbles(words[expert], like).int()] * scales
    blocks = words.view(torch.uint8).unflatten(-1, (-1, MX_GROUP_SIZE // 2))
    return {"_blocks": blocks, "_scales": (exponents + 127).byte()}, weights.mT


def _scales(*size: int, mean: float) -> Tensor:
    return mean * (0.5 + torch.rand(size))


def _words(*size: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, size, dtype=torch.int32)


def _nibbles(words: Tensor, like: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Unpack the last dimension on the device of `like`, as floats."""
    shifts = 4 * torch.tensor(order, dtype=torch.int32, device=like.device)
    return (words.to(like.device)[..., None] >> shifts & 15).flatten(-2).float()


_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE}}
_LINEAR = "_proj.weight"
FP8 = Packing({"quant_method": "fp8", "weight_block_size": [GROUP_SIZE, GROUP_SIZE]}, _LINEAR, _fp8)
FP8_ACTIVATIONS = Packing(FP8.quantization_config | {"activation_scheme": "dynamic"}, _LINEAR, _fp8, rounds_inputs=True)
AWQ = Packing({"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "gemm"}, _LINEAR, _awq)
GPTQ = Packing({"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "desc_act": True}, _LINEAR, _gptq)
COMPRESSED = Packing(
    {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": _W4A16},
        "ignore": ["lm_head"],
    },
    _LINEAR,
    _compressed,
)
MXFP4 = Packing({"quant_method": "mxfp4"}, "_proj", _mxfp4)
