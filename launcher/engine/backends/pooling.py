"""Run a model over each request's whole texts: for a classifier's logits, an embedding, or two texts' likeness."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.backends.static_batch import StaticBatchEngine, padded
from gpuplan.launcher.engine.fast_paths.compare import MODEL_TOLERANCE, row_errors
from gpuplan.launcher.engine.lanes import NUM_LANES, Lanes, suits_lanes
from gpuplan.launcher.engine.poolers import Embedder, token_f1
from gpuplan.launcher.engine.transfers import upload
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import EncodeRequest, EncodeResult, FailedResult, Pooler, Result
from gpuplan.planner.cost.sizing import encoder_pass_tokens
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.model.spec import ScaledRope
from gpuplan.planner.plan import BatchLimits

# A pass is divided where that saves more padding than this, in tokens: about what a further pass costs.
PASS_COST_TOKENS = {"cuda": 2048, "cpu": 48}


class _Text(NamedTuple):
    tokens: Tokens
    request: EncodeRequest


class PoolingEngine(StaticBatchEngine[EncodeRequest]):
    """Answers a batch of requests at each step, in forward passes over texts of like length."""

    def __init__(
        self,
        model: Any,
        embedder: Embedder | None,
        sample: Tokens,
        pooler: Pooler,
        planned: BatchLimits,
        report: Callable[[Resized], None],
        oom_backoff: int = 0,
        rope: ScaledRope | None = None,
        may_widen: bool = False,
    ) -> None:
        """`embedder` is None for a classifier. `sample` is any text's tokens, with which to try the model.

        With `may_widen`, a text that overflows float16 is run again in float32.
        """
        super().__init__(planned, report, oom_backoff)
        self.model = model
        self.embedder = embedder
        self._may_widen = may_widen
        self._scale_of = rope.scale_tokens if rope else lambda _: 0
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.warm_up_request = EncodeRequest(-1, (sample,), pooler)
        self._config = model.config.get_text_config()
        self._own_pad_token_id = getattr(self._config, "pad_token_id", None)
        if self.device.type == "cpu":
            # The table is mapped from its file. Read now, it counts at the load, and no step waits for the disk.
            model.get_input_embeddings().weight.sum()
        self._can_pad = self._ignores_padding()
        # Without a pad token of its own, each pass writes one into the model's config.
        self._lanes = Lanes() if self._own_pad_token_id is not None and suits_lanes(model) else None

    def num_wanted(self) -> int:
        """Twice a batch, so that the next is here when this one ends."""
        return 2 * self.limits.max_sequences - len(self.waiting)

    @torch.inference_mode()
    def step(self) -> list[Result]:
        requests = self.next_batch(lambda first, other: first.pooler == other.pooler)
        vectors = self._vectors(requests)
        overflowed = [index for index, vector in enumerate(vectors) if not np.isfinite(vector).all()]
        if self._may_widen and overflowed:
            with in_float32(self.model):
                for index in overflowed:  # one at a time, as in the trial for which the plan has room
                    (vectors[index],) = self._vectors([requests[index]])
        lengths = [len(tokens) for request in requests for tokens in request.texts]
        num_tokens = sum(lengths)
        self.step_log.record(StepShape(num_tokens, len(lengths), num_tokens / len(lengths) / 2, is_decode=False))
        self.num_generated_tokens += num_tokens  # the rate that is shown is then of tokens read
        for request in requests:
            del self.waiting[request.id]
        return [vector_result(request.id, vector) for request, vector in zip(requests, vectors, strict=True)]

    def _vectors(self, requests: Sequence[EncodeRequest]) -> list[np.ndarray]:
        vectors = self._outputs([_Text(tokens, request) for request in requests for tokens in request.texts])
        if requests[0].pooler == "token_f1":
            vectors = list(map(token_f1, vectors[::2], vectors[1::2]))
        ends = np.cumsum([len(vector) for vector in vectors])
        return np.split(torch.cat(vectors).float().cpu().numpy(), ends[:-1])

    def _outputs(self, texts: Sequence[_Text]) -> list[Tensor]:
        """Each text's output. The passes that run at one time have no more tokens than the plan's one pass."""

        def run(indices: list[int]) -> Sequence[Tensor]:
            return self._run([texts[index] for index in indices])

        lengths = [len(text.tokens) for text in texts]
        max_tokens = encoder_pass_tokens(self.device.type, self.limits.step_tokens)
        is_scaled = self._scale_of(max(lengths))  # then a pass changes the model's frequencies
        if self._lanes and max(lengths) * NUM_LANES <= max_tokens < sum(lengths) and not is_scaled:
            passes = list(self._passes(lengths, max_tokens // NUM_LANES))
            outputs = self._lanes.map(run, passes)
        else:
            passes = list(self._passes(lengths, max_tokens))
            outputs = list(map(run, passes))
        by_index = dict(zip(chain(*passes), chain(*outputs), strict=True))
        return [by_index[index] for index in range(len(texts))]

    def _passes(self, lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
        """The indices of the texts that share each forward pass."""
        max_saving = PASS_COST_TOKENS[self.device.type] if self._can_pad else 0
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while order:
            longest = lengths[order[0]]
            candidates = order[: max(1, max_tokens // longest)]
            candidates = [i for i in candidates if self._scale_of(lengths[i]) == self._scale_of(longest)]
            count = padding = 0
            while count < len(candidates) and (padding := padding + longest - lengths[order[count]]) <= max_saving:
                count += 1
            yield order[:count]
            order = order[count:]

    def _run(self, texts: Sequence[_Text]) -> Sequence[Tensor]:
        """Each text's logits, its tokens' logits in turn, its embedding, or for `token_f1` its hidden states."""
        output = self._forward(texts)
        if texts[0].request.pooler == "token_logits":
            return [logits[: len(text.tokens)].flatten() for logits, text in zip(output, texts, strict=True)]
        if self.embedder is None:
            return output.unbind()
        if texts[0].request.pooler == "token_f1":
            return [states[: len(text.tokens)].float() for states, text in zip(output, texts, strict=True)]
        spans = np.array([(text.request.num_unpooled, len(text.tokens)) for text in texts])
        positions = np.arange(output.shape[1])
        mask = (spans[:, :1] <= positions) & (positions < spans[:, 1:])
        return self.embedder(output, upload(mask, self.device)).unbind()

    def _forward(self, texts: Sequence[_Text]) -> Tensor:
        rows = [text.tokens for text in texts]
        pad_token_id = self._own_pad_token_id
        if pad_token_id is None:  # a decoder's head finds a text's end by the padding, so no text may end in it
            pad_token_id = self._config.pad_token_id = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        tokens, mask = padded(rows, pad_token_id, self.device, left=False)
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if any(text.request.token_types for text in texts):
            types = [text.request.token_types or (0,) * len(text.tokens) for text in texts]
            inputs["token_type_ids"], _ = padded(types, 0, self.device, left=False)
        return self.model(**inputs)[0].to(self.device)

    @torch.inference_mode()
    def _ignores_padding(self) -> bool:
        """False for a model whose results padding changes, as convolutions or a head on the last position do."""
        request = self.warm_up_request
        assert isinstance(request, EncodeRequest)
        (tokens,) = request.texts
        text, longer = _Text(tokens, request), _Text((*tokens[:-1] * 3, tokens[-1]), request)
        alone, beside = (self._run(texts)[0][None] for texts in ([text], [text, longer]))
        return float(row_errors(beside, alone).max()) <= MODEL_TOLERANCE[self.model.dtype]


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Widen the model's float16 tensors for a while. Narrowing them again gives the same values."""
    narrow = [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.dtype == torch.float16]

    @torch.inference_mode(False)
    def convert(dtype: torch.dtype) -> None:
        for tensor in narrow:
            tensor.data = tensor.data.to(dtype)

    try:
        convert(torch.float32)
        yield
    finally:
        convert(torch.float16)


def vector_result(id: int, vector: np.ndarray) -> Result:
    if np.isfinite(vector).all():
        return EncodeResult(id, array("f", vector.tobytes()))
    return FailedResult(id, "the model's output was NaN or infinite", "not_finite")
