"""How to sample from one row of logits."""

import hashlib
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpuplan.launcher.request import Sampling

NOT_FINITE = -1  # in place of a token: argmax would turn NaN into token 0, and so into text
MIN_TEMPERATURE = 1e-6


@dataclass(slots=True)  # not frozen: that is three times as slow to make, and every row of every step makes one
class SamplingMetadata:
    sampling: Sampling
    seen: Sequence[int]  # for the penalties
    position: int  # in the answer
    candidates: Sequence[int] = ()  # tokens whose log-probabilities are wanted too
    banned: Collection[int] = ()
    allowed: bytes | None = None  # a bit for each token, the lowest first; None allows all
    top_logprobs: int | None = None  # with a number, the sampled token's log-probability is wanted, and so many others'
    num_prompt_tokens: int = 0  # of `seen`

    @property
    def noise_key(self) -> tuple[int, int]:
        """Two int32 from which this draw's noise is hashed, so that it does not depend on the batch."""
        digest = hashlib.blake2b(struct.pack("<QQ", self.sampling.seed, self.position), digest_size=8).digest()
        return struct.unpack("<ii", digest)
