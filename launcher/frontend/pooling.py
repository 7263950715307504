"""The kinds that read a whole text and write none: `classify`, `regress`, `embed` and `rerank`."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuplan.errors import BadInput, BadPrompt, nearest
from gpuplan.job.answer_format import AnswerFormat, FieldFormat
from gpuplan.job.answers import Answer, packed_vector
from gpuplan.job.inputs import RowInput
from gpuplan.job.prompts import Prompt
from gpuplan.job.row_prompts import RowPrompts
from gpuplan.job.task import Task, Turn
from gpuplan.job.template import Template
from gpuplan.job.tokenizer import Tokenizer, any_of
from gpuplan.launcher.frontend.processor import DECIMALS, Processor, log_probability
from gpuplan.launcher.request import GenerateRequest, GenerateResult, PoolRequest, PoolResult, Request, Result
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.sentence_modules import SentenceModules, read_sentence_modules
from gpuplan.planner.model.spec import ModelShape

MakeRowPrompts = Callable[[Task, int | None], RowPrompts]  # for a task, and a context of so many tokens
CLIP_CHARS_A_TOKEN = 16  # more than twice what prose has
NO_LIMIT = 10**9  # a tokenizer that states no length has a larger one


def pooling_processor(
    task: Task,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    shape: ModelShape,
    row_prompts: MakeRowPrompts,
    extras: Sequence[str],
) -> Processor:
    modules = SentenceModules(modes=()) if task.kind in ("classify", "regress") else read_sentence_modules(checkpoint)
    is_judged_as_a_chat = not shape.encoder_only if task.kind == "rerank" else task.kind == "regress" and task.pair
    if is_judged_as_a_chat and tokenizer.chat_template:
        modules = replace(modules, uses_chat=True)
    texts = _Texts(task, tokenizer, shape, modules, row_prompts)
    if task.kind == "embed":
        return EmbedProcessor(texts, checkpoint, shape)
    config = checkpoint.json("config.json")
    labels = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    if task.kind == "classify":
        names = [str(labels[key]) for key in sorted(labels, key=int)]
        return ClassifyProcessor(texts, names, config.get("problem_type"), "probabilities" in extras)
    if task.kind == "regress":
        if len(labels) != 1:
            raise BadInput(f"{checkpoint.name} has {len(labels)} outputs, and not one. Use `kind: classify`.")
        return RegressProcessor(texts)
    if modules.score_activation not in ("Identity", "Sigmoid"):
        raise BadInput(f"{checkpoint.name} ends in {modules.score_activation}, which gpuplan cannot apply to a score.")
    if not shape.encoder_only:
        return YesNoProcessor(texts)
    if not shape.classifies:
        return ModuleRerankProcessor(texts)
    if len(labels) != 1:
        raise BadInput(f"{checkpoint.name} has {len(labels)} labels, and a reranker has one. Use `kind: classify`.")
    return RerankProcessor(texts)


class _Texts:
    """Tokenizes a task's text, or its pair of texts, as the model's own files say."""

    def __init__(
        self, task: Task, tokenizer: Tokenizer, shape: ModelShape, modules: SentenceModules, row_prompts: MakeRowPrompts
    ) -> None:
        self.task = task
        self.tokenizer = tokenizer
        self.modules = modules
        name = task.prompt_name or modules.default_prompt
        if name and name not in modules.prompts:
            offer = nearest(name, modules.prompts) if modules.prompts else "It has none; put the words in `prompt`."
            raise BadInput(f"{shape.name} has no prompt named `{name}`. {offer}")
        self.prefix = modules.prompts[name] if name else ""
        stated = modules.max_tokens or tokenizer.model_max_length
        self.max_tokens = min(stated, shape.context_tokens or NO_LIMIT, NO_LIMIT)
        if not shape.encoder_only:  # it needs a place for the token that it weighs
            self.max_tokens = min(self.max_tokens, (shape.context_tokens or NO_LIMIT) - 2)
        self._templates = [Template.literal(self.prefix) + task.turns[-1].content]
        self._templates += [Template.parse(task.pair)] if task.pair else []
        self._special = any_of(filter(str.strip, tokenizer.all_special_tokens))
        # A plain text's special tokens count, as in transformers. In a chat that is written out, a cell's must not.
        spells_special = any(self._special.search(text) for t in self._templates for text in t.texts)
        self._is_written_out_chat = spells_special and bool(tokenizer.chat_template) and not task.raw
        is_chat = (
            task.chat or task.messages or task.system or (modules.uses_chat and task.chat is None and not task.raw)
        )
        self._chat = self._chat_prompts(row_prompts) if is_chat else None

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        if self._chat:
            return [p if isinstance(p, BadPrompt) else replace(p, max_new_tokens=0) for p in self._chat.prompts(rows)]
        texts = [[self._prepared(template.render(row.cells)) for template in self._templates] for row in rows]
        prompts = self._encode(texts) if rows else []
        return [self._checked(prompt, pair, row) for prompt, pair, row in zip(prompts, texts, rows, strict=True)]

    @property
    def num_prefix_tokens(self) -> int:
        """How many of a text's first tokens are the model's own prompt, and what opens it."""
        if not self.prefix:
            return 0
        tokens = self.tokenizer.encode(self._prepared(self.prefix))
        return len(tokens) - (tokens[-1] in self.tokenizer.all_special_ids)

    def _chat_prompts(self, row_prompts: MakeRowPrompts) -> RowPrompts:
        task = self.task
        if not self.modules.pools_prompt and self.prefix:
            raise BadInput("this model leaves its prompt out of the pooling, which cannot be done in a chat template.")
        plain = {"chat": True, "max_new_tokens": 1, "system": task.system or self.prefix or None}
        if not task.pair:
            return row_prompts(task.model_copy(update=plain), self.max_tokens + 1)
        if task.messages:
            raise BadInput("a classifier reads `messages` or a `pair`, not both. Put the answer in the last message.")
        empty = task.model_copy(update=plain | {"system": None, "prompt": None})
        prompts = row_prompts(empty, self.max_tokens + 1)
        roles = ("query", "document") if task.kind == "rerank" else ("user", "assistant")
        turns = [Turn("system", Template.literal(str(plain["system"])))] if plain["system"] else []
        turns += [Turn(roles[0], task.turns[-1].content), Turn(roles[1], Template.parse(task.pair))]
        prompts.prompter = prompts.prompter.with_turns(turns, {})
        return prompts

    def _prepared(self, text: str) -> str:
        """The text as the tokenizer gets it. A huge one is cut to a part that is still too long."""
        from_left = self.tokenizer.truncation_side == "left"
        length = CLIP_CHARS_A_TOKEN * self.max_tokens
        while length < len(text):
            part = text[-length:] if from_left else text[:length]
            if len(self.tokenizer.encode(part, verbose=False)) > 2 * self.max_tokens:
                text = part
            length *= 2
        return text.lower() if self.modules.lowercase else text

    def _encode(self, texts: Sequence[Sequence[str]], **options: object) -> list[Prompt]:
        encoded = self.tokenizer(
            *map(list, zip(*texts, strict=True)),
            add_special_tokens=not self.task.raw,
            split_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
            **options,
        )
        types = encoded.get("token_type_ids") or [()] * len(texts)
        pairs = zip(encoded["input_ids"], types, strict=True)
        return [Prompt(tuple(ids), 0, token_types=tuple(kinds) if any(kinds) else ()) for ids, kinds in pairs]

    def _checked(self, prompt: Prompt, texts: Sequence[str], row: RowInput) -> Prompt | BadPrompt:
        if self._is_written_out_chat and any(map(self._special.search, row.cells.values())):
            return BadPrompt("a cell spells a special token, which could not be told from the prompt's own")
        if not prompt.tokens:
            return BadPrompt("the prompt has no tokens")
        if len(prompt.tokens) <= self.max_tokens:
            return prompt
        if self.task.too_long == "error":
            is_clipped = max(map(len, texts)) >= CLIP_CHARS_A_TOKEN * self.max_tokens
            return BadPrompt(
                f"the text has {'over ' * is_clipped}{len(prompt.tokens)} tokens, and the model reads {self.max_tokens}"
            )
        (cut,) = self._encode([texts], truncation="longest_first", max_length=self.max_tokens)
        return replace(cut, truncated=True)


class _PoolingProcessor(Processor):
    def __init__(self, texts: _Texts) -> None:
        super().__init__(texts.task, texts.tokenizer)
        self._texts = texts

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return self._texts.prompts(rows)

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> Request:
        return PoolRequest(id, (prompt.tokens,), "logits", prompt.token_types)


class EmbedProcessor(_PoolingProcessor):
    def __init__(self, texts: _Texts, checkpoint: Checkpoint, shape: ModelShape) -> None:
        super().__init__(texts)
        self.max_tokens = texts.max_tokens
        modules = texts.modules
        self.own_dimensions = modules.output_dimensions(shape.hidden_size)
        self.dimensions = self.task.dimensions or self.own_dimensions
        if self.dimensions > self.own_dimensions:
            raise BadInput(f"`dimensions` is {self.dimensions}, and {shape.name} gives {self.own_dimensions}.")
        self._num_unpooled = 0 if modules.pools_prompt else texts.num_prefix_tokens
        if "modules.json" not in checkpoint.sizes:
            how = "its last token's hidden state" if modules.modes == ("lasttoken",) else "the mean hidden state"
            self.notes.append(f"The model's files state no pooling, so a vector is {how}, not normalised.")
        if not texts.prefix and (named := [name for name, text in modules.prompts.items() if text]):
            self.notes.append(f"The model has prompts of its own, which `prompt_name` applies: {', '.join(named)}.")

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> PoolRequest:
        return PoolRequest(id, (prompt.tokens,), "embed", prompt.token_types, self._num_unpooled)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, PoolResult)
        return Answer(extra={"vector": packed_vector(shortened(result.vector, self.task.dimensions).tobytes())})


def shortened(vector: "array[float]", dimensions: int | None) -> "array[float]":
    """A vector's first numbers, normalised again."""
    if dimensions is None:
        return vector
    first = np.array(vector[:dimensions], dtype=np.float64)
    return array("f", first / max(float(np.linalg.norm(first)), 1e-12))


class ClassifyProcessor(_PoolingProcessor):
    """The likeliest label, with its probability as transformers' pipeline finds it."""

    def __init__(self, texts: _Texts, labels: Sequence[str], problem_type: str | None, keeps_all: bool) -> None:
        super().__init__(texts)
        self._labels = labels
        self._problem_type = problem_type
        self._keeps_all = keeps_all
        if problem_type == "regression":
            self.notes.append("The model is a regression, so what stands for a probability is its value.")
        if problem_type == "multi_label_classification" and not keeps_all:
            self.notes.append("Several of this model's labels may hold at once. `include: probabilities` gives each.")

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, PoolResult)
        logits = np.array(result.vector, dtype=np.float64)
        if self._problem_type == "regression":
            scores = logits
        elif self._problem_type == "multi_label_classification":
            scores = _sigmoid(logits)
        else:
            scores = np.exp(logits - np.logaddexp.reduce(logits))
        best = int(logits.argmax())
        values = (scores if self._problem_type == "regression" else scores.round(DECIMALS)).tolist()
        extra = {"probabilities": dict(zip(self._labels, values, strict=True))} if self._keeps_all else {}
        return Answer(self._labels[best], extra={"score": values[best]} | extra)


class RegressProcessor(_PoolingProcessor):
    """A reward or a regression: the head's one number, as it is."""

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, PoolResult)
        return Answer(extra={"score": result.vector[0]})


class RerankProcessor(_PoolingProcessor):
    """A cross-encoder's one logit, through the activation that its files name."""

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        logit = self._logit(result)
        is_squashed = self._texts.modules.score_activation == "Sigmoid"
        return Answer(extra={"score": float(_sigmoid(np.array(logit))) if is_squashed else logit})

    def _logit(self, result: Result) -> float:
        assert isinstance(result, PoolResult)
        return result.vector[0]


class ModuleRerankProcessor(RerankProcessor):
    """A reranker whose logit comes from sentence-transformers' pooling and dense layers, as a vector of one."""

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> PoolRequest:
        return PoolRequest(id, (prompt.tokens,), "embed", prompt.token_types)


class YesNoProcessor(RerankProcessor):
    """A language model as reranker: its logit is that of "yes" less that of "no". It runs as a choice of the two."""

    max_new_tokens = 1

    def __init__(self, texts: _Texts) -> None:
        super().__init__(texts)
        tokens = texts.modules.score_tokens or self.tokenizer.convert_tokens_to_ids(["yes", "no"])
        if None in tokens or len(set(tokens)) < 2:
            raise BadInput('the model has no tokens for "yes" and "no". Use `fields` to have it choose.')
        self._choice = AnswerFormat(1, (FieldFormat((), tuple((token,) for token in tokens)),))

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> GenerateRequest:
        return GenerateRequest(id, prompt.tokens, 1, form=self._choice)

    def _logit(self, result: Result) -> float:
        assert isinstance(result, GenerateResult)
        yes, no = map(log_probability, result.fields[0].probabilities)
        return yes - no


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
