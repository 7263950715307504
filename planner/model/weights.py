"""Bytes of a model's weights, as the loader holds them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gpuplan.planner.model.spec import ModelShape, Precision, Quantization, Weight

RUN_BYTES = 32  # in gpuplan's own layout, each row's codes are padded to a multiple of this


@dataclass(frozen=True)
class WeightBytes:
    """The bytes of a model's weights on one tensor-parallel rank, by where they go."""

    layers: tuple[int, ...]
    front: int
    head: int
    tied: int  # the embedding, which a last stage needs again as its head
    on_later_stages: int  # the embedding, where every stage needs it
    rest: int

    def outside_layers(self, first: bool, last: bool) -> int:
        """What a stage holds beside its layers, given whether it is the first stage and the last."""
        total = self.rest
        if first:
            total += self.front
        if last:
            total += self.head
        if not first:
            total += max(self.on_later_stages, self.tied if last else 0)
        return total

    @property
    def total(self) -> int:
        return sum(self.layers) + self.outside_layers(first=True, last=True)


def weight_bytes(shape: ModelShape, precision: Precision, tensor: int = 1, splits_all: bool = False) -> WeightBytes:
    """`splits_all` is vLLM's way: it divides every matrix and the embedding, and loads no vision tower."""

    def total(weights: Iterable[Weight], is_split: bool = False) -> int:
        return sum(loaded_bytes(w, precision) // (tensor if is_split or splits(w, splits_all) else 1) for w in weights)

    embedding = total(shape.front[shape.embedding], is_split=splits_all)
    stored_shards = tensor if splits_all else 1
    return WeightBytes(
        layers=tuple((layer.stored_bytes or 0) // stored_shards or total(layer.weights) for layer in shape.layers),
        front=embedding if splits_all else sum(map(total, shape.front.values())),
        head=total(shape.head),
        tied=embedding if shape.tied else 0,
        on_later_stages=embedding if shape.layers_read_embeddings else 0,
        rest=total(shape.rest),
    )


def splits(weight: Weight, splits_all: bool) -> bool:
    """True if tensor-parallel ranks divide this weight."""
    return weight.kind != "plain" if splits_all else weight.split


def loaded_bytes(weight: Weight, precision: Precision) -> int:
    if precision.quantization and is_packed(weight):
        return weight.stored_bytes or packed_bytes(weight, precision.quantization)
    return weight.numel * (4 if precision.dtype in weight.float32_under else precision.itemsize)


def is_packed(weight: Weight) -> bool:
    """True if a quantized model has this weight packed."""
    return weight.kind != "plain" and not weight.stays_wide


def padded_row_bytes(columns: int, bits: int) -> int:
    """The bytes of one row's codes, in gpuplan's own layout."""
    return math.ceil(columns * bits / 8 / RUN_BYTES) * RUN_BYTES


def packed_bytes(weight: Weight, quantization: Quantization) -> int:
    """The bytes of a quantized weight: its values, and its format's scales and zero points."""
    columns = weight.numel // weight.rows
    group_size = quantization.group_size or columns
    values = math.ceil(weight.numel * quantization.bits / 8)
    groups = weight.rows * math.ceil(columns / group_size)
    match quantization.method:
        case "int8" if quantization.loader == "gpuplan":
            return weight.rows * (padded_row_bytes(columns, 8) + 4)
        case "int8":
            return values + 4 * weight.rows
        case "nf4" if weight.kind == "experts":  # ours, whose blocks end with each row
            return weight.rows * padded_row_bytes(columns, 4) + 4 * groups
        case "mxfp4" | "nvfp4":
            return values + groups
        case "nf4" | "fp4":
            blocks = math.ceil(weight.numel / group_size)
            return values + (blocks + 4 * math.ceil(blocks / 256) if quantization.double else 4 * blocks)
        case "fp8" if quantization.group_size:
            tiles = math.ceil(weight.rows / group_size) * math.ceil(columns / group_size)
            return values + 4 * tiles
        case "gptq" | "awq":
            scales = 2 * groups
            zero_points = groups
            group_index = 4 * columns if quantization.method == "gptq" else 0
            return values + scales + zero_points + group_index
        case "fp8" | "modelopt" if quantization.bits == 8:  # one scale for a whole matrix
            return values + 4
    return values + 2 * groups
