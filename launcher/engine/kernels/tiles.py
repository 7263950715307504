"""Read tiles of a `PackedMatrix` into registers, and multiply by them. The kernels of three files build on these.

No code goes through an integer conversion, which is slow. Its bits are moved into those of a 16-bit float, two at a
time, and a subtraction or a product then makes that float the code's value.
"""

from typing import Any

import triton
import triton.language as tl

from gpuplan.launcher.engine.packed.matrix import PackedMatrix, codebook

# For two 16-bit elements at once: rotate $1 right by $2, mask it with $3, and flip the bits of $4.
BIT_FIELD = tl.constexpr("{ .reg .b32 t; shf.r.wrap.b32 t, $1, $1, $2; lop3.b32 $0, t, $3, $4, 0x6a; }")


@triton.jit
def _field(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, flipped: tl.tensor) -> tl.tensor:
    """`(words >> SHIFT) & MASK ^ flipped`. A negative shift is to the left. The mask must hide what is shifted in."""
    shift = tl.full(words.shape, SHIFT & 31, tl.int16)
    mask = tl.full(words.shape, MASK - 2 * (MASK & 0x8000), tl.int16)
    flipped = (flipped + tl.zeros(words.shape, tl.int16)).to(tl.int16)
    return tl.inline_asm_elementwise(BIT_FIELD, "=r,r,r,r,r", [words, shift, mask, flipped], tl.int16, True, 2)


@triton.jit
def _decoded(
    words: tl.tensor,
    values: tl.tensor,
    SHIFT: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """The value of the code at this bit of each word. An integer's is too large by `_integer_offset`."""
    MANTISSA: tl.constexpr = HALF.fp_mantissa_width
    UNIT: tl.constexpr = (HALF.exponent_bias + MANTISSA) << MANTISSA  # the float whose last bit is worth 1
    if ENCODING == "nf4":
        return tl.load(values + ((words >> SHIFT) & 15))
    elif ENCODING == "integer" and BITS <= MANTISSA:
        return _field(words, SHIFT, (1 << BITS) - 1, UNIT).to(HALF, bitcast=True)
    elif ENCODING == "integer":  # bfloat16 holds seven bits. The eighth decides whether 128 or 256 is subtracted
        low = _field(words, SHIFT, 0x7F, UNIT).to(HALF, bitcast=True)
        return low - _field(words, SHIFT, 0x80, UNIT | 0x80).to(HALF, bitcast=True)
    else:
        OWN_MANTISSA: tl.constexpr = 3 if ENCODING == "e4m3" else 1
        OWN_BIAS: tl.constexpr = 7 if ENCODING == "e4m3" else 1
        LEFT: tl.constexpr = MANTISSA - OWN_MANTISSA
        sign = _field(words, SHIFT + BITS - 16, 0x8000, 0)
        small = _field(words, SHIFT - LEFT, ((1 << BITS - 1) - 1) << LEFT, sign).to(HALF, bitcast=True)
        return small * tl.full(words.shape, 2.0 ** (HALF.exponent_bias - OWN_BIAS), HALF)


@triton.jit
def _integer_offset(BITS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    return 1 << HALF.fp_mantissa_width if BITS <= HALF.fp_mantissa_width else -128


@triton.jit
def load_words(
    row_starts: tl.tensor,
    first_column: tl.tensor,
    row_words: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> tl.tensor:
    """The words of these rows that hold BLOCK_K columns. `IS_EVEN`: BLOCK_K divides the matrix's columns."""
    WORDS: tl.constexpr = BLOCK_K * BITS // 16
    places = (first_column // BLOCK_K * WORDS + tl.arange(0, WORDS))[None, :]
    if IS_EVEN:
        return tl.load(row_starts[:, None] + places)
    else:
        return tl.load(row_starts[:, None] + places, places < row_words, other=0)


@triton.jit
def load_groups(
    row_starts: tl.tensor, first_column: tl.tensor, columns: tl.tensor, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """A tile's scales or zero points, as [rows, parts], each for an equal part of its columns.

    A GROUP_SIZE of 0 is the whole row. Beyond the matrix's edge they are its last group's.
    """
    if GROUP_SIZE == 0:
        return tl.load(row_starts)[:, None]
    elif GROUP_SIZE % BLOCK_K == 0:
        return tl.load(row_starts + first_column // GROUP_SIZE)[:, None]
    else:
        PART: tl.constexpr = GROUP_SIZE & -GROUP_SIZE  # the largest power of two that no group cuts
        groups = tl.minimum(first_column + PART * tl.arange(0, BLOCK_K // PART), columns - 1) // GROUP_SIZE
        return tl.load(row_starts[:, None] + groups[None, :])


@triton.jit
def _spread(by_part: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = by_part.shape[0]
    PARTS: tl.constexpr = by_part.shape[1]
    if PARTS == 1:
        return by_part
    else:
        return by_part[:, :, None].broadcast_to(ROWS, PARTS, BLOCK_K // PARTS).reshape(ROWS, BLOCK_K)


@triton.jit
def unscaled_tile(
    words: tl.tensor,
    zeros: tl.tensor,  # as `load_groups` gives them, or None
    values: tl.tensor,  # of nf4's codes, or None
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Each code's exact value less its zero point, as [rows, columns], in the 16-bit type HALF; nf4's in float32."""
    ROWS: tl.constexpr = words.shape[0]
    BLOCK_K: tl.constexpr = words.shape[1] * 16 // BITS
    runs = words.reshape(ROWS, words.shape[1] // 16, 16)
    parts = tl.join(_decoded(runs, values, 0, ENCODING, BITS, HALF), _decoded(runs, values, 8, ENCODING, BITS, HALF))
    if BITS == 4:
        odd = tl.join(_decoded(runs, values, 4, ENCODING, BITS, HALF), _decoded(runs, values, 12, ENCODING, BITS, HALF))
        tile = tl.join(parts, odd).permute(0, 1, 3, 4, 2).reshape(ROWS, BLOCK_K)
    else:
        tile = parts.permute(0, 1, 3, 2).reshape(ROWS, BLOCK_K)
    if zeros is not None:
        tile -= _spread((zeros.to(tl.float32) + _integer_offset(BITS, HALF)).to(HALF), BLOCK_K)
    elif ENCODING == "integer" and BITS <= HALF.fp_mantissa_width:
        tile -= (1 << HALF.fp_mantissa_width) + (1 << BITS - 1)
    return tile


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:  # a float32's exponent
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def scaled(tile: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Multiply by the scales from `load_groups`, in the tile's dtype if that has their range."""
    if tile.dtype == tl.float16 and scales.dtype != tl.float16:
        return (tile.to(tl.float32) * _spread(scale_values(scales), tile.shape[1])).to(tl.float16)
    else:
        return tile * _spread(scale_values(scales).to(tile.dtype), tile.shape[1])


@triton.jit
def load_inputs(
    input_rows: tl.tensor,
    is_input: tl.tensor,
    order: tl.tensor,  # or None
    first_column: tl.tensor,
    columns: tl.tensor,
    BLOCK_K: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> tl.tensor:
    """The [BLOCK_K, tokens] by which a tile of weights is multiplied. They are 0 beyond the edges."""
    places = first_column + tl.arange(0, BLOCK_K)
    mask = is_input[:, None]
    if not IS_EVEN:
        mask &= (places < columns)[None, :]
    if order is not None:
        places = tl.load(order + places, places < columns, other=0)
    return tl.load(input_rows[:, None] + places[None, :], mask, other=0.0).T


@triton.jit
def packed_product(
    input_rows: tl.tensor,  # the start of each token's inputs
    is_input: tl.tensor,
    rows: tl.tensor,  # of the matrix, and all within it
    start: tl.tensor,  # the columns to sum over. `start` is a multiple of BLOCK_K
    stop: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,  # this and the rest are as `matrix_arguments` gives them, for one matrix of the stack
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    row_words: tl.tensor,
    row_groups: tl.tensor,
    block_rows: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> tl.tensor:
    """The float32 product, as [rows, tokens]. Tensor cores take their left operand from registers: the weights."""
    DTYPE: tl.constexpr = input_rows.dtype.element_ty
    HALF: tl.constexpr = tl.bfloat16 if DTYPE == tl.bfloat16 else tl.float16
    row_starts = words + rows.to(tl.int64) * row_words
    first_groups = rows // block_rows * row_groups
    product = tl.zeros([rows.shape[0], input_rows.shape[0]], tl.float32)
    # A tile must come from this pass's loads alone. With a value carried over, Triton sends it through shared memory.
    for block in range(start // BLOCK_K, tl.cdiv(stop, BLOCK_K)):
        first = block * BLOCK_K
        tile = load_words(row_starts, first, row_words, BITS, BLOCK_K, IS_EVEN)
        points = None if zeros is None else load_groups(zeros + first_groups, first, columns, GROUP_SIZE, BLOCK_K)
        tile = unscaled_tile(tile, points, values, ENCODING, BITS, HALF).to(DTYPE)
        if GROUP_SIZE > 0:
            tile = scaled(tile, load_groups(scales + first_groups, first, columns, GROUP_SIZE, BLOCK_K))
        inputs = load_inputs(input_rows, is_input, order, first, columns, BLOCK_K, IS_EVEN)
        product = tl.dot(tile, inputs, product, input_precision="ieee")
    if GROUP_SIZE == 0:
        product *= scale_values(tl.load(scales + first_groups))[:, None]
    return product


def matrix_arguments(matrix: PackedMatrix) -> dict[str, Any]:
    """The arguments by which a kernel takes a packed matrix."""
    return {
        "words": matrix.words,
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "order": matrix.order,
        "values": codebook("nf4", matrix.words.device) if matrix.encoding == "nf4" else None,
        "row_words": matrix.words.shape[2],
        "row_groups": matrix.scales.shape[2],
        "block_rows": matrix.block_rows,
        "ENCODING": matrix.encoding,
        "BITS": matrix.bits,
        "GROUP_SIZE": matrix.group_size if matrix.scales.shape[2] > 1 else 0,
    }
