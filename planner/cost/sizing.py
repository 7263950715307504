"""Sizes that the planner and the engine must agree on."""

from dataclasses import dataclass

from gpuplan.units import MIB


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What differs between a GPU and a CPU. The engine reads the same figures."""

    sequences: int  # for each stage: the batch grows from here while that pays
    step_tokens: int  # enough to keep the matrix units busy
    scratch_bytes: int  # attention and sampling work in pieces of this size
    slack_bytes: int  # what the allocator holds but cannot reuse, and cuBLAS's workspaces
    slack_share: float  # more of that, as a share of the activations
    link_bytes: int  # communication buffers
    margin_bytes: int
    margin_share: float  # of the peak

    def with_slack(self, activation_bytes: int) -> int:
        """What the allocator reserves to hold these activations."""
        return activation_bytes + self.slack_bytes + int(activation_bytes * self.slack_share)


SIZING = {
    # The slack is that of torch's allocator with expandable segments. tests/cuda/test_peaks.py holds it to that.
    "cuda": Sizing(
        sequences=256,
        step_tokens=2048,
        scratch_bytes=128 * MIB,
        slack_bytes=128 * MIB,
        slack_share=0.1,
        link_bytes=640 * MIB,
        margin_bytes=256 * MIB,
        margin_share=0.02,
    ),
    "cpu": Sizing(
        sequences=64,
        step_tokens=512,
        scratch_bytes=4 * MIB,  # it stays in the processor's cache
        slack_bytes=0,
        slack_share=1.0,
        link_bytes=8 * MIB,
        margin_bytes=32 * MIB,
        margin_share=0.05,
    ),
}
LOAD_CHUNK_BYTES = 8 * MIB  # the loader converts weights in pieces of this size
WIDEN_ELEMENTS = {"cuda": 8 * 2**20, "cpu": 2**18}  # without a kernel, a packed matrix is widened in such pieces
WIDEN_BYTES_PER_ELEMENT = 12  # of a piece: its codes, their values and their scales
EXPERT_STEP_TOKENS = 8192  # on a card, so that each expert gets enough of a step's tokens to fill large tiles
MAX_SEQUENCES = 4096  # for each stage, unless `--batch` asks for more
MAX_GRAPH_ROWS = 512  # a larger step takes so long that the host keeps ahead of it
MAX_UNWIDENED_TOKENS = 256  # up to here, the fused products never widen a matrix
ENCODER_PASS_TOKENS = {"cuda": 16384, "cpu": 512}  # on a CPU, more would leave the cache
MEDIA_PASS_TOKENS = {"cuda": 16384, "cpu": 1024}
FLOAT32_BYTES = 4
INT32_BYTES = 4


def encoder_pass_tokens(kind: str, step_tokens: int) -> int:
    """The most padded tokens in one forward pass of an encoder. A step's texts are divided into several such."""
    return min(step_tokens, ENCODER_PASS_TOKENS[kind])


def media_pass_items(kind: str, step_tokens: int, item_tokens: int, output: str) -> int:
    """The most images or windows in one pass. Whisper's steps of decoding pay for a large batch; padding spoils CTC."""
    if output == "ctc":
        return 1
    tokens = step_tokens if output == "whisper" else min(step_tokens, MEDIA_PASS_TOKENS[kind])
    return max(1, tokens // item_tokens)
