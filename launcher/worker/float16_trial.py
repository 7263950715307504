"""Try a float32 encoder in float16, which is several times as quick on a card, against its own results in float32."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.launcher.request import EncodeRequest, EncodeResult, Pooler
from gpuplan.launcher.worker.engine_factory import pooling_engine
from gpuplan.launcher.worker.model_loader import EncoderLoader
from gpuplan.planner.model.spec import Precision

MIN_COSINE = 0.9999
# For a server, which has no rows yet.
FIXED_TEXTS = (
    "Yes.",
    "How long does a passport renewal take?",
    "The soup was cold, the waiter was rude, and we will not be back.",
    "What a delightful little film: funny, warm and beautifully shot.",
    "Invoice 2291-B: 14 units at $1,249.50, due on 3 March.",
    "def mean(values): return sum(values) / len(values)",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
    "The patient reports three days of fever and a dry cough, and takes no medication. " * 12,
)


class Float16Disagrees(Exception):
    """The model must run in float32."""


class Float16Trial:
    """Loads the model in float32, keeps its results, and frees it again. Make it before the float16 model is loaded."""

    def __init__(
        self,
        assignment: Assignment,
        tokenizer: Tokenizer,
        devices: Sequence[torch.device],
        progress: Callable[[int, int], None],
    ) -> None:
        self.assignment = assignment
        self.tokenizer = tokenizer
        self.requests = assignment.sample or self._fixed_requests()
        exact = replace(assignment, precision=Precision("float32"))
        self.expected = self._vectors(EncoderLoader(exact, 0).load(devices, progress))
        gc.collect()
        torch.cuda.empty_cache()

    def check(self, model: Any) -> None:
        """Raise `Float16Disagrees` unless this float16 model gives the same vectors, labels and ranking."""
        labels_apart = getattr(model.config, "problem_type", None) == "multi_label_classification"
        is_classifier = self.assignment.shape.output == "labels"
        if difference := find_difference(self._vectors(model), self.expected, is_classifier, labels_apart):
            raise Float16Disagrees(f"In float16 {difference}")

    def _fixed_requests(self) -> list[EncodeRequest]:
        pooler: Pooler = "logits" if self.assignment.shape.output == "labels" else "embed"
        longest = min(self.assignment.workload.longest_prompt_tokens, self.assignment.shape.context_tokens or 2**30)
        texts = (self.tokenizer.encode(text, truncation=True, max_length=longest) for text in FIXED_TEXTS)
        return [EncodeRequest(index, (tuple(tokens),), pooler) for index, tokens in enumerate(texts)]

    def _vectors(self, model: Any) -> Tensor | None:
        """None if any is not finite. The plan has room for only one text at a time in float32."""
        engine = pooling_engine(self.assignment, model, self.tokenizer, lambda _: None)
        vectors = []
        for request in self.requests:
            engine.add_request(request)
            (result,) = engine.step()
            if not isinstance(result, EncodeResult):
                return None
            vectors.append(result.vector)
        return torch.tensor(vectors, dtype=torch.float64)


def find_difference(ours: Tensor | None, exact: Tensor | None, is_classifier: bool, labels_apart: bool) -> str | None:
    """Say how two sets of [rows, outputs] differ, if they do. With `labels_apart`, each logit decides a label."""
    if ours is None or exact is None:
        return "some results are not finite"
    if exact.shape[1] == 1:  # a score: the rows together make the vector
        ours, exact = ours.T, exact.T
        if ((ours - ours.T) * (exact - exact.T) < 0).any():
            return "some rows are ranked differently"
    elif is_classifier and not torch.equal(*(x > 0 if labels_apart else x.argmax(1) for x in (ours, exact))):
        return "some rows get other labels"
    cosine = 1 - float((F.normalize(ours) - F.normalize(exact)).square().sum(1).max()) / 2
    return None if cosine >= MIN_COSINE else f"the results have a cosine of only {cosine:.5f} with float32's"
