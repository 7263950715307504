"""What the planner needs to know of a model: sizes, with no tensors."""

from dataclasses import dataclass, field, replace
from typing import Literal

DType = Literal["float32", "bfloat16", "float16"]
WeightLoader = Literal["gpuplan", "transformers", "vllm"]
Output = Literal[
    "tokens", "labels", "token_labels", "hidden_states", "image_labels", "image_states", "image_text", "ctc", "whisper"
]
# What a model is loaded to give, and the class of transformers that builds it so.
AUTO_CLASSES: dict[Output, str] = {
    "tokens": "AutoModelForCausalLM",
    "labels": "AutoModelForSequenceClassification",
    "token_labels": "AutoModelForTokenClassification",
    "hidden_states": "AutoModel",
    "image_labels": "AutoModelForImageClassification",
    "image_states": "AutoModel",
    "image_text": "AutoModel",  # as CLIP
    "ctc": "AutoModelForCTC",
    "whisper": "AutoModelForSpeechSeq2Seq",
}
IMAGE_OUTPUTS = ("image_labels", "image_states", "image_text")
SPEECH_OUTPUTS = ("ctc", "whisper")
CacheKind = tuple[int, int | None, int]  # a layer's KV width, window and state width
ITEMSIZE: dict[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Quantization:
    """How linear layers are packed, at load or in the checkpoint."""

    method: str  # int8, nf4, fp4, gptq, awq, fp8, or whatever the checkpoint calls it
    bits: int
    group_size: int = 0  # weights that share a scale; 0 for a whole row
    double: bool = False  # the scales are quantized too
    loader: WeightLoader = "transformers"  # what reads or packs the weights. vLLM reads the others' checkpoints too
    fp8_activations: bool = False  # linear layers round their inputs to FP8, or a checkpoint declares that they may


INT8 = Quantization("int8", 8, loader="gpuplan")
BITSANDBYTES_INT8 = Quantization("int8", 8)
NF4 = Quantization("nf4", 4, 64)


@dataclass(frozen=True)
class Precision:
    """The compute dtype, and how the weights are quantized, if they are."""

    dtype: DType
    quantization: Quantization | None = None
    on_trial: bool = False  # a float32 encoder's float16, which stands only if a worker finds that the two agree
    fp8_cache: bool = False  # keys and values are cached in FP8

    @property
    def weight_bits(self) -> int:
        """What precisions are ranked by. Unquantized ones all count as 16."""
        return self.quantization.bits if self.quantization else 16

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def cache_itemsize(self) -> int:
        return 1 if self.fp8_cache else self.itemsize

    @property
    def method(self) -> str | None:
        """The quantization's name, or None for plain weights."""
        return self.quantization.method if self.quantization else None

    @property
    def has_own_layout(self) -> bool:
        """True if its linear layers are packed in gpuplan's own layout."""
        return self.quantization is not None and self.quantization.loader == "gpuplan"

    @property
    def uses_bitsandbytes(self) -> bool:
        return self.method in ("int8", "nf4", "fp4") and not self.has_own_layout

    @property
    def fp8_activations(self) -> bool:
        return self.quantization is not None and self.quantization.fp8_activations

    def __str__(self) -> str:
        return precision_name(self.dtype, self.method, self.fp8_activations, self.fp8_cache)


def precision_name(dtype: str, method: str | None, fp8_activations: bool, fp8_cache: bool) -> str:
    name = f"{method} with {'FP8 products and ' if fp8_activations else ''}{dtype} compute" if method else dtype
    return f"{name} and an FP8 cache" if fp8_cache else name


@dataclass(frozen=True)
class Weight:
    """One parameter tensor."""

    numel: int
    rows: int = 1  # outputs, of a linear layer or of all experts together
    kind: Literal["plain", "linear", "experts"] = "plain"  # only the last two are ever quantized
    split: bool = False  # over tensor-parallel ranks
    float32_under: tuple[str, ...] = ()  # dtypes in which transformers keeps it in float32
    stays_wide: bool = False  # though of a kind that can be quantized
    stored_bytes: int | None = None  # where the checkpoint has it packed


@dataclass(frozen=True)
class AttentionShape:
    """One layer's attention, as the native engine runs it."""

    heads: int
    kv_heads: int
    head_dim: int
    latent_dim: int = 0  # MLA: all heads share one cached key, whose first this many elements are the value too
    chunked: bool = False  # its window does not slide, but starts again at each multiple of its size
    shares_kv_of: int | None = None  # the earlier layer whose cache it reads

    @property
    def kv_width(self) -> int:
        """The elements that it caches for each token."""
        if self.shares_kv_of is not None:
            return 0
        if self.latent_dim:
            return self.head_dim
        return 2 * self.kv_heads * self.head_dim  # key and value


@dataclass(frozen=True)
class Layer:
    """One transformer block. Widths count elements, not bytes."""

    name: str
    weights: tuple[Weight, ...] = ()
    active_parameters: int = 0  # that one token passes through
    mlp_width: int = 0  # elements alive for each token at the widest point
    fused_width: int = 0  # the same, with the fused experts
    kv_width: int = 0  # elements cached for each token
    window: int | None = None
    state_width: int = 0  # elements cached for each sequence, by a recurrent layer
    stored_bytes: int | None = None  # from the headers, for a packing that gpuplan does not read itself
    # The rest is known only for a model that the native engine can run.
    attention: AttentionShape | None = None  # None: the layer has none
    states: tuple[tuple[int, ...], ...] = ()  # the shape of each of a sequence's recurrent states, in order of use
    absorbed_numel: int = 0  # MLA: the engine's own copy of the matrix that expands the latent

    @property
    def cache_kind(self) -> CacheKind:
        return self.kv_width, self.window, self.state_width


@dataclass(frozen=True)
class Tower:
    """A vision-language model's image encoder."""

    image_token: int  # that stands for a piece of an image in the prompt
    patch_values: int  # the processor's numbers that make one of its own tokens
    width: int  # elements alive for each of those at the widest point
    active_parameters: int
    is_spliced: bool  # the native engine puts the images' features in the place of their tokens' embeddings
    has_grids: bool = False  # M-RoPE: an image's tokens have rows and columns for positions
    deep_layers: int = 0  # so many of the first layers have further features added to their results
    block_tokens: int = 0  # if an image's tokens all attend to each other: how many those are


@dataclass(frozen=True)
class Media:
    """What one image, or one whole window of a recording, is to a model that reads no text."""

    tokens: int  # that the plan counts it as
    activation_elements: int  # alive at the widest point, with its input


@dataclass(frozen=True)
class ScaledRope:
    """RoPE whose frequencies depend on the sequence's length, once that is beyond `original_tokens`."""

    kind: Literal["longrope", "dynamic"]  # one further set of frequencies, or one for each length
    original_tokens: int
    recomputes: bool = False  # a sequence that grows beyond them has its KV cache computed again

    def scale_tokens(self, num_tokens: int) -> int:
        """The shortest length that has the frequencies of this one. 0 for those that are not scaled."""
        if num_tokens <= self.original_tokens:
            return 0
        return num_tokens if self.kind == "dynamic" else self.original_tokens + 1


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
    output: Output = "tokens"
    native_obstacle: str | None = None  # why the native engine cannot run it
    explicit_scores: bool = False  # attention is computed without a fused kernel
    splits: dict[str, str] = field(default_factory=dict)  # module -> its tensor-parallel style
    split_divisor: int = 1  # a tensor-parallel size must divide this
    splits_heads: bool = False  # so each rank caches only its own
    traced: bool = False  # the layers' attention and states are from a forward pass, not from the config
    needs_proof: bool = False  # untested on this transformers, so warm-up compares it with its plain forward
    layers_read_embeddings: bool = False  # as Gemma 4's per-layer inputs do, so every stage holds the embedding
    experts: int = 0  # routed, in a layer
    has_adapter: bool = False
    remote_code: bool = False
    layer_results: int = 0  # the length of the tuple that a layer returns; 0 if it returns the hidden states bare
    cut_layers: int | None = None  # after which a metric's encoder is cut
    tower: Tower | None = None
    reads_images: bool = False  # in this job
    scaled_rope: ScaledRope | None = None
    media: Media | None = None

    @property
    def parameters(self) -> int:
        groups = [*self.front.values(), self.head, self.rest, *(layer.weights for layer in self.layers)]
        return sum(weight.numel for group in groups for weight in group)

    @property
    def generates(self) -> bool:
        """False for a model that reads a whole text at once, and keeps no cache."""
        return self.output == "tokens"

    @property
    def needs_vllm(self) -> bool:
        """True if it is stored in a packing that only vLLM loads."""
        return self.stored_quantization is not None and self.stored_quantization.loader == "vllm"

    @property
    def has_experts(self) -> bool:
        return any(weight.kind == "experts" for layer in self.layers for weight in layer.weights)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.state_width for layer in self.layers)

    @property
    def max_window(self) -> int | None:
        return max((layer.window for layer in self.layers if layer.window and layer.kv_width), default=None)

    @property
    def last_cut(self) -> int:
        """The last layer at which a pipeline stage may begin. Layers that share a KV cache must share a stage."""
        sources = (layer.attention.shares_kv_of for layer in self.layers if layer.attention)
        return min((source for source in sources if source is not None), default=len(self.layers) - 1)

    @property
    def spliced_tower(self) -> Tower | None:
        """Its tower, in a job with images that the native engine takes."""
        return self.tower if self.reads_images and self.tower and self.tower.is_spliced else None

    @property
    def first_cut(self) -> int:
        """The first layer at which a later stage may begin. Layers that read the tower must share its stage."""
        return max(1, self.spliced_tower.deep_layers) if self.spliced_tower else 1

    def with_images(self) -> "ModelShape":
        """The model as it runs a job that has images."""
        obstacle = None if self.tower and self.tower.is_spliced else "the way its images enter it is not known"
        return replace(self, reads_images=True, native_obstacle=self.native_obstacle or obstacle)

    def kv_bytes_per_token(self, dtype: DType) -> int:
        return sum(layer.kv_width for layer in self.layers) * ITEMSIZE[dtype]
