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
from gpuplan.launcher.request import EncodeRequest, EncodeResult, FailedResult, MediaRequest, Result
from gpuplan.launcher.worker.engine_factory import POOLERS, encoder_engine
from gpuplan.launcher.worker.model_loader import EncoderLoader
from gpuplan.planner.model.spec import SPEECH_OUTPUTS, Precision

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
        if assignment.shape.media and not assignment.sample:
            raise Float16Disagrees("Without rows, float16 cannot be tried")
        self.requests = assignment.sample or self._fixed_requests()
        exact = replace(assignment, precision=Precision("float32"))
        self.expected = self._results(EncoderLoader(exact, 0).load(devices, progress))
        gc.collect()
        torch.cuda.empty_cache()

    def check(self, model: Any) -> None:
        """Raise `Float16Disagrees` unless this float16 model gives the same vectors, labels and ranking."""
        results, output = self._results(model), self.assignment.shape.output
        if output in SPEECH_OUTPUTS:
            difference = None if results == self.expected else "some transcripts differ"
        else:
            labels_apart = getattr(model.config, "problem_type", None) == "multi_label_classification"
            width = model.config.num_labels if output == "token_labels" else None
            ours, exact = (_vectors(one, width) for one in (results, self.expected))
            difference = find_difference(ours, exact, self._gives_labels, labels_apart)
        if difference:
            raise Float16Disagrees(f"In float16 {difference}")

    @property
    def _gives_labels(self) -> bool:
        is_zero_shot = any(isinstance(request, MediaRequest) and request.texts for request in self.requests)
        return is_zero_shot or self.assignment.shape.output.endswith("labels")

    def _fixed_requests(self) -> list[EncodeRequest]:
        pooler = POOLERS[self.assignment.shape.output]
        longest = min(self.assignment.workload.longest_prompt_tokens, self.assignment.shape.context_tokens or 2**30)
        texts = (self.tokenizer.encode(text, truncation=True, max_length=longest) for text in FIXED_TEXTS)
        return [EncodeRequest(index, (tuple(tokens),), pooler) for index, tokens in enumerate(texts)]

    def _results(self, model: Any) -> list[Result]:
        """The plan has room for only one request at a time in float32."""
        engine = encoder_engine(self.assignment, model, self.tokenizer, lambda _: None)
        results = []
        for request in self.requests:
            engine.add_request(request)
            results += engine.step()
        return results


def _vectors(results: Sequence[Result], width: int | None) -> Tensor | None:
    """A line for each result, or for each `width` of its numbers. None if any is not finite, or there is none."""
    if any(isinstance(result, FailedResult) and result.finish_reason == "not_finite" for result in results):
        return None
    vectors = [
        torch.tensor(result.vector, dtype=torch.float64) for result in results if isinstance(result, EncodeResult)
    ]
    alike = [vector.view(-1, width or len(vector)) for vector in vectors if width or len(vector) == len(vectors[0])]
    return torch.cat(alike) if alike else None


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
