"""`kind: rerank`: how well a document answers a query."""

from collections.abc import Sequence

import numpy as np

from gpuplan.errors import BadInput
from gpuplan.job.decoding.answer_format import AnswerFormat, FieldFormat
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.kinds.base import (
    KindSpec,
    can_write,
    classification_head,
    has_head,
    is_asked_to_write,
    labels_of,
)
from gpuplan.launcher.frontend.pooling import PooledTexts, PoolingProcessor, score_columns, sigmoid
from gpuplan.launcher.frontend.processor import ProcessorArgs, log_probability
from gpuplan.launcher.request import EncodeResult, GenerateRequest, GenerateResult, Pooler, Result
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.sentence_modules import read_sentence_modules, scores_by_modules, stated_kind
from gpuplan.planner.model.spec import Output

_OLD_ACTIVATION_KEY = "sbert_ce_default_activation_function"


class RerankProcessor(PoolingProcessor):
    """A cross-encoder's one logit, through the activation that its files name."""

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        logit = self._logit(result)
        is_squashed = self.texts.modules.score_activation == "Sigmoid"
        return Answer(extra={"score": float(sigmoid(np.array(logit))) if is_squashed else logit})

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        return max(map(self._answer, results, prompts), key=lambda answer: answer.extra["score"])

    def _logit(self, result: Result) -> float:
        assert isinstance(result, EncodeResult)
        return result.vector[0]


class ModuleRerankProcessor(RerankProcessor):
    """A reranker whose logit comes from sentence-transformers' pooling and dense layers, as a vector of one."""

    pooler: Pooler = "embed"


class YesNoProcessor(RerankProcessor):
    """A language model as reranker: its logit is that of "yes" less that of "no". It runs as a choice of the two."""

    max_new_tokens = 1

    def __init__(self, texts: PooledTexts) -> None:
        super().__init__(texts)
        tokens = texts.modules.score_tokens or self.tokenizer.convert_tokens_to_ids(["yes", "no"])
        if None in tokens or len(set(tokens)) < 2:
            raise BadInput('the model has no tokens for "yes" and "no". Use `fields` to have it choose.')
        self._choice = AnswerFormat(1, (FieldFormat((), tuple((token,) for token in tokens)),))

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> GenerateRequest:
        return GenerateRequest(id, prompt.tokens, 1, answer_format=self._choice)

    def _logit(self, result: Result) -> float:
        assert isinstance(result, GenerateResult)
        yes, no = map(log_probability, result.fields[0].probabilities)
        return yes - no


def _processor(args: ProcessorArgs) -> RerankProcessor:
    checkpoint, shape = args.model.checkpoint, args.model.shape
    if not args.task.pair:
        raise BadInput("a reranker compares two texts: give the query as `prompt`, and the document as `pair`.")
    modules = read_sentence_modules(checkpoint)
    texts = PooledTexts(args, modules, prefers_chat=shape.generates, pair_roles=("query", "document"))
    if modules.score_activation not in ("Identity", "Sigmoid"):
        raise BadInput(f"{checkpoint.name} ends in {modules.score_activation}, which gpuplan cannot apply to a score.")
    if shape.output == "tokens":
        return YesNoProcessor(texts)
    if shape.output == "hidden_states":
        return ModuleRerankProcessor(texts)
    if (num_labels := len(labels_of(checkpoint))) != 1:
        raise BadInput(f"{checkpoint.name} has {num_labels} labels, and a reranker has one. Use `kind: classify`.")
    return RerankProcessor(texts)


def _output(checkpoint: Checkpoint) -> Output:
    if scores_by_modules(checkpoint):
        return "hidden_states"
    return "tokens" if has_head(checkpoint, "ForCausalLM") else classification_head(checkpoint)


def _suits(task: Task, checkpoint: Checkpoint) -> bool:
    if labels := labels_of(checkpoint):
        return len(labels) == 1 and bool(task.pair) and _is_reranker(checkpoint)
    writes = is_asked_to_write(task, checkpoint) or (can_write(checkpoint) and not task.pair)
    return stated_kind(checkpoint) == "rerank" and not writes


def _is_reranker(checkpoint: Checkpoint) -> bool:
    """Tell a reranker from a reward model or a regression, which also have one output and may be given a pair."""
    config = checkpoint.json("config.json")
    name = checkpoint.name.rstrip("/").rpartition("/")[2].lower()
    is_saved_as_one = stated_kind(checkpoint) or config.keys() & {"sentence_transformers", _OLD_ACTIVATION_KEY}
    if is_saved_as_one or "rank" in name:
        return True
    return not (checkpoint.chat_template or config.get("problem_type") == "regression" or "reward" in name)


KIND = KindSpec(
    keys=("pair", "prompt_name"),
    output=_output,
    processor=_processor,
    columns=score_columns,
    suits=_suits,
    is_pooling=True,
)
