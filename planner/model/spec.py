"""What the planner needs to know of a model: sizes, with no tensors."""

from dataclasses import dataclass, field
from typing import Literal

DType = Literal["float32", "bfloat16", "float16"]
ITEMSIZE: dict[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Quantization:
    """How linear layers are packed, at load or in the checkpoint."""

    method: str  # int8, nf4, fp4, gptq, awq, fp8, or whatever the checkpoint calls it
    bits: int
    group_size: int = 0  # weights that share a scale; 0 for a whole row
    double: bool = False  # the scales are quantized too


INT8 = Quantization("int8", 8)
NF4 = Quantization("nf4", 4, 64)


@dataclass(frozen=True)
class Precision:
    """The compute dtype, and how the weights are quantized, if they are."""

    dtype: DType
    quantization: Quantization | None = None

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def method(self) -> str | None:
        """The quantization's name, or None for plain weights."""
        return self.quantization.method if self.quantization else None

    def __str__(self) -> str:
        return f"{self.quantization.method} with {self.dtype} compute" if self.quantization else self.dtype


@dataclass(frozen=True)
class Weight:
    """One parameter tensor."""

    numel: int
    rows: int = 1  # outputs, of a linear layer or of all experts together
    kind: Literal["plain", "linear", "experts"] = "plain"  # only the last two are ever quantized
    split: bool = False  # over tensor-parallel ranks
    float32_under: tuple[str, ...] = ()  # dtypes in which transformers keeps it in float32


@dataclass(frozen=True)
class Layer:
    """One transformer block. Widths count elements, not bytes."""

    name: str
    weights: tuple[Weight, ...]
    active_parameters: int  # that one token passes through
    mlp_width: int  # elements alive for each token at the widest point
    kv_width: int = 0  # elements cached for each token
    window: int | None = None
    state_width: int = 0  # elements cached for each sequence, by a recurrent layer
    stored_bytes: int | None = None  # from the headers of a quantized checkpoint


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes and traits, as `read_shape` measures them. It is plain data, which needs no torch to read."""

    name: str
    layers: tuple[Layer, ...]
    # Modules outside the layers, by name. Front ones go on the first stage only.
    front: dict[str, tuple[Weight, ...]]
    embedding: str  # the one of `front` that the head may be tied to
    head_name: str
    head: tuple[Weight, ...]  # without the tied matrix
    tied: bool
    rest: tuple[Weight, ...]  # final norm, position embeddings: on every stage
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_tokens: int | None
    stored_dtype: DType | None
    stored_quantization: Quantization | None = None
    encoder_decoder: bool = False
    encoder_only: bool = False  # it scores texts, and generates none
    untuned_because: str | None = None  # why the native engine cannot run it
    explicit_scores: bool = False  # attention is computed without a fused kernel
    splits: dict[str, str] = field(default_factory=dict)  # module -> its tensor-parallel style
    split_divisor: int = 1  # a tensor-parallel size must divide this
    splits_heads: bool = False  # so each rank caches only its own

    @property
    def parameters(self) -> int:
        groups = [*self.front.values(), self.head, self.rest, *(layer.weights for layer in self.layers)]
        return sum(weight.numel for group in groups for weight in group)

    @property
    def has_experts(self) -> bool:
        return any(weight.kind == "experts" for weight in self.layers[-1].weights)

    def kv_bytes_per_token(self, dtype: DType) -> int:
        return sum(layer.kv_width for layer in self.layers) * ITEMSIZE[dtype]
