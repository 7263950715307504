"""Turn each format in which checkpoints pack a matrix into a `PackedMatrix`. No weight's value changes."""

import math
from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.errors import BadInput
from gpuplan.launcher.engine.packed.matrix import Encoding, PackedMatrix, as_words, row_pieces
from gpuplan.planner.model.files.safetensors_index import StoredTensor
from gpuplan.planner.model.quantization.config import QuantizationConfig
from gpuplan.planner.model.quantization.stored_matrices import StoredMatrix
from gpuplan.planner.model.weights import padded_row_bytes

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in an int32 AWQ puts each of eight outputs


def read_packed(
    stored: StoredMatrix,
    read: Callable[[StoredTensor], Tensor],
    config: QuantizationConfig,
    columns: int | None,
    transposed: bool = False,
) -> PackedMatrix:
    """Read one matrix, or a stack of them. `columns` is its number of inputs, if the model tells that.

    `transposed`: a stack of 8-bit matrices is stored as [stack, in, out].
    """
    assert stored.scales is not None
    values, scales = read(stored.values), read(stored.scales)
    zeros = read(stored.zeros) if stored.zeros else None
    encoding: Encoding = "integer"
    bits = 8
    match stored.format:
        case "fp8" | "int8":
            if transposed:
                values = values.mT
                scales = scales.mT if scales.ndim == 3 else scales
            codes = values.contiguous().view(torch.uint8)
            if stored.format == "fp8":
                encoding = "e4m3"
                scales = scales.float().reciprocal() if config.scales_divide else scales
            else:
                codes = _unsigned(values, bits)
                zeros = None if zeros is None else _unsigned(zeros, bits)
        case "mxfp4":
            encoding, bits = "e2m1", 4
            codes = values.flatten(-2) if values.ndim == 4 else values  # gpt-oss has a dimension for the groups
        case "compressed":  # int32 [out, in * bits / 32]
            bits = _bits(values.shape[-1], columns, config)
            codes = values.view(torch.uint8)
            if zeros is not None and zeros.dtype == torch.int32:  # packed along the outputs
                zeros = _unpacked(zeros.mT, bits).mT[..., : values.shape[-2], :]
            elif zeros is not None:
                zeros = _unsigned(zeros, bits)
        case "gptq":  # int32 [in * bits / 32, out], with scales and zero points of [groups, out]
            bits = _bits(len(values), columns, config)
            codes = values.T.contiguous().view(torch.uint8)
            scales = scales.T
            if zeros is not None:
                if not config.has_known_zeros and _unpacked(zeros, bits).max() == 2**bits - 1:
                    raise BadInput(
                        "the checkpoint is asymmetric GPTQ in the first format, with a zero point that writers store "
                        "in different ways. Use a symmetric one, or one that GPTQModel wrote."
                    )
                ones = sum(1 << shift for shift in range(0, 32, bits))
                zeros = _unpacked(zeros + ones if config.zeros_are_less_one else zeros, bits).T[: len(codes)]
        case "awq":  # int32 [in, out / 8], with scales and zero points as GPTQ's
            bits = 4
            codes = _join_nibbles(_unpacked_awq(values).T)
            scales = scales.T
            zeros = None if zeros is None else _unpacked_awq(zeros).T

    columns = columns or codes.shape[-1] * 8 // bits
    if codes.shape[-1] * 8 < columns * bits:
        raise ValueError(f"{stored.values.name} is not of the size that its config states")
    codes = codes.reshape(-1, *codes.shape[-2:]).contiguous()
    scales = _by_block(scales, codes)
    group_size = _block_size(columns, scales.shape[2], config)
    order = None
    if stored.group_index is not None:
        order = _order(read(stored.group_index).view(-1, columns), group_size, config)
    return PackedMatrix(
        encoding=encoding,
        bits=bits,
        columns=columns,
        words=_laid_out(codes, bits, columns, order),
        scales=scales,
        block_rows=_block_size(codes.shape[1], scales.shape[1], config),
        group_size=group_size,
        zeros=None if zeros is None else _by_block(zeros, codes),
        order=order,
    )


def _order(groups: Tensor, group_size: int, config: QuantizationConfig) -> Tensor | None:
    """The columns, sorted by their groups. None if the checkpoint keeps each group's together."""
    in_order = (torch.arange(groups.shape[1], device=groups.device) // group_size).expand_as(groups).to(groups.dtype)
    if not config.has_act_order and torch.equal(groups, in_order):
        return None
    sorted_groups, order = groups.sort(stable=True)
    if not torch.equal(sorted_groups, in_order):
        raise ValueError(f"a matrix's g_idx does not give each group {group_size} columns")
    return order.int()


def _laid_out(codes: Tensor, bits: int, columns: int, order: Tensor | None) -> Tensor:
    """Turn rows of bytes into words. It is done in place where the size stays, since a stack can take gigabytes."""
    stack, num_rows, _ = codes.shape
    size = (stack, num_rows, padded_row_bytes(columns, bits))
    words = (codes if codes.shape == size else codes.new_empty(size)).view(torch.int16)
    for index, rows in product(range(stack), row_pieces(num_rows, columns, codes.device)):
        piece = (_split_nibbles(codes[index, rows]) if bits == 4 else codes[index, rows])[:, :columns]
        words[index, rows] = as_words(piece if order is None else piece.index_select(1, order[index]), bits)
    return words


def _split_nibbles(codes: Tensor) -> Tensor:
    """A byte for each 4-bit code, along the last dimension."""
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)


def _join_nibbles(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4


def _unsigned(integers: Tensor, bits: int) -> Tensor:
    return (integers.to(torch.uint8) + 2 ** (bits - 1)).contiguous()  # it wraps round, as two's complement needs


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each code in int32 words, along the last dimension."""
    codes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return _split_nibbles(codes) if bits == 4 else codes


def _unpacked_awq(words: Tensor) -> Tensor:
    return _unpacked(words, 4).unflatten(-1, (-1, len(AWQ_PLACES)))[..., AWQ_PLACES].flatten(-2)


def _bits(num_words: int, columns: int | None, config: QuantizationConfig) -> int:
    """The width of a row's codes. A checkpoint may mix widths, so the row's own size decides where it can."""
    if columns is None:
        return config.quantization.bits
    for bits in (4, 8):
        if num_words == math.ceil(columns * bits / 32):
            return bits
    raise ValueError("a matrix has neither 4 nor 8 bits for each weight; try --engine vllm")


def _by_block(scales: Tensor, codes: Tensor) -> Tensor:
    """Scales or zero points as [stack, row blocks, groups]. One a matrix or a row is stored with fewer dimensions."""
    stack, rows, _ = codes.shape
    if scales.numel() in (stack, stack * rows) and scales.ndim < (3 if stack > 1 else 2):
        return scales.reshape(stack, -1, 1).contiguous()
    return scales.reshape(stack, *scales.shape[-2:]).contiguous()


def _block_size(length: int, num_blocks: int, config: QuantizationConfig) -> int:
    """How many rows or columns share a scale. The last block may be short, so the size that is stated comes first."""
    stated = (size for size in config.group_sizes if math.ceil(length / size) == num_blocks)
    size = next(stated, length // num_blocks)
    if math.ceil(length / size) != num_blocks:
        raise ValueError(f"{num_blocks} scales do not divide {length} weights as its quantization_config says")
    return size
