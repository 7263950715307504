"""The constants of the time models. docs/times.md says where each comes from."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What `python -m benchmarks.published_speeds --fit` finds, from the round figures that are the defaults."""

    # Shares of a data sheet's rates that kernels reach.
    weight_bandwidth: float = 0.85
    cache_bandwidth: float = 0.75
    matmul_flops: float = 0.65
    attention_flops: float = 0.4
    expert_flops: float = 0.4  # small matrices, and the sorting of tokens round them
    fp8_gain: float = 1.6  # over 16 bits, on a card with FP8 tensor cores
    overlap: float = 3.0  # reading and arithmetic combine as this p-norm: 1 is their sum, and infinity the longer
    activation_passes: float = 3.0  # over a token's activations, by a layer's norms and pointwise kernels
    routing_spread: float = 0.6  # routers favour some experts, so a batch touches as many as this share of it would
    kernel_seconds: float = 4e-6  # the least that a kernel takes in a graph, with the gap after it
    expert_kernels: float = 8.0  # that routing adds to a layer

    # An all-reduce over NVLink.
    reduce_seconds: float = 8e-6
    reduce_bytes_per_second: float = 200e9

    # vLLM's host.
    vllm_step_seconds: float = 0.5e-3
    vllm_sequence_seconds: float = 20e-6

    # transformers' `generate`, on a server of about 2022.
    generate_layer_seconds: float = 0.75e-3  # Python's time to launch a layer
    generate_cache_passes: float = 5.0  # the cache is copied to grow it, and then read
    desktop_host: float = 0.6  # of that time, on the machines that GeForce cards are in
    older_host: float = 1.4  # and on those with cards from before Ampere

    # bitsandbytes.
    nf4_layer_seconds: float = 0.4e-3  # of Python's time, on top
    nf4_bandwidth: float = 0.5  # of its kernels that widen a matrix, or multiply it by one row
    int8_layer_seconds: float = 1.5e-3  # it looks for outliers on the host, which stalls the card
    int8_bandwidth: float = 0.6

    def overlapped(self, one: float, other: float) -> float:
        """The time of two things that partly go on at once."""
        return float((one**self.overlap + other**self.overlap) ** (1 / self.overlap))


FITTED = Rates(
    weight_bandwidth=0.896,
    cache_bandwidth=0.787,
    matmul_flops=0.664,
    attention_flops=0.447,
    expert_flops=0.315,
    fp8_gain=2,
    overlap=2.41,
    activation_passes=2.36,
    routing_spread=0.529,
    kernel_seconds=1.73e-06,
    expert_kernels=4.85,
    reduce_seconds=6.52e-06,
    reduce_bytes_per_second=4.5e11,
    vllm_step_seconds=0.00281,
    vllm_sequence_seconds=5.33e-05,
    generate_layer_seconds=0.000777,
    generate_cache_passes=6.96,
    desktop_host=0.499,
    older_host=1.7,
    nf4_layer_seconds=0.000625,
    nf4_bandwidth=0.642,
    int8_layer_seconds=0.00185,
    int8_bandwidth=0.577,
)

# The native engine, as counted on the CUDA stand-in and timed on a host.
NATIVE_KERNELS_PER_LAYER = 13
NATIVE_LAYER_SECONDS = 0.4e-3  # of Python's time, for an eager layer's 15 launches
NATIVE_STEP_SECONDS = 0.6e-3
NATIVE_SEQUENCE_SECONDS = 8e-6
LOOPED_EXPERT_SECONDS = 0.1e-3  # for each that is used, where no fused kernel runs them

# Its kernels, as judged from the counts of their loops. docs/times.md has the reasoning. None has been timed.
PACKED_BANDWIDTH = {4: 0.55, 8: 0.7}  # by a weight's bits: the share of the data sheet's that the fused products reach
# These are over the rates of vLLM's kernels in 16 bits.
PACKED_GAIN = 0.8
FP8_GAIN = 1.5
EXPERTS_GAIN = 0.85
PREFILL_ATTENTION_GAIN = 0.8
ABSORBED_MLA_GAIN = 0.35  # a tile holds one token
NCCL_LATENCY = 3.0  # over that of vLLM's own all-reduce
# What an element of a state costs for each token of a prompt, in the data sheet's FLOPs.
CHUNKED_SCAN_FLOPS = 200
SCAN_FLOPS = 850

PAGEABLE_SHARE = 0.4  # of the rate from pinned memory. The driver stages such a copy, and the host waits for it

VLLM_KERNELS_PER_LAYER = 10

# A CPU. Its bandwidth and arithmetic rate are in the device's `speed`.
CPU_EFFICIENCY = 0.7
CPU_LAYER_SECONDS = 0.3e-3
CPU_SEQUENCE_SECONDS = 30e-6
