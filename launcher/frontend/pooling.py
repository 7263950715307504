"""What the kinds that read a whole text have in common."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpuplan.errors import BadInput, BadPrompt, nearest
from gpuplan.job.output.answers import OutputColumn, extra_column, value_name
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.prompt.row_prompts import RowPrompts
from gpuplan.job.prompt.tokenizer import any_of, plain_backend
from gpuplan.job.spec.task import Task, Turn
from gpuplan.job.spec.template import Template
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.request import EncodeRequest, EncodeResult, Pooler, Request, Result
from gpuplan.planner.model.files.sentence_modules import SentenceModules

CLIP_CHARS_A_TOKEN = 16  # more than twice what prose has
NO_LIMIT = 10**9  # a tokenizer that states no length has a larger one
NO_MODULES = SentenceModules(modes=())


class PooledTexts:
    """Tokenizes a task's text, or its pair of texts, as the model's own files say."""

    def __init__(
        self,
        args: ProcessorArgs,
        modules: SentenceModules = NO_MODULES,
        *,
        prefers_chat: bool = False,
        pair_roles: tuple[str, str] = ("user", "assistant"),
    ) -> None:
        """`prefers_chat`: the model's chat template is applied unasked, if it has one."""
        self.task = task = args.task
        self.tokenizer = tokenizer = args.model.tokenizer
        shape = args.model.shape
        self.modules = modules
        name = task.prompt_name or modules.default_prompt
        if name and name not in modules.prompts:
            offer = nearest(name, modules.prompts) if modules.prompts else "It has none; put the words in `prompt`."
            raise BadInput(f"{shape.name} has no prompt named `{name}`. {offer}")
        self.prefix = modules.prompts[name] if name else ""
        stated = modules.max_tokens or tokenizer.model_max_length
        self.max_tokens = min(stated, shape.context_tokens or NO_LIMIT, NO_LIMIT)
        if shape.generates:  # it needs a place for the token that it weighs
            self.max_tokens = min(self.max_tokens, (shape.context_tokens or NO_LIMIT) - 2)
        self._templates = [Template.literal(self.prefix) + task.turns[-1].content]
        self._templates += [Template.parse(task.pair)] if task.pair else []
        self._special = any_of(filter(str.strip, tokenizer.all_special_tokens))
        # A plain text's special tokens count, as in transformers. In a chat that is written out, a cell's must not.
        spells_special = any(self._special.search(text) for t in self._templates for text in t.texts)
        self._is_written_out_chat = spells_special and bool(tokenizer.chat_template) and not task.raw
        prefers_chat = modules.uses_chat or (prefers_chat and bool(tokenizer.chat_template))
        is_chat = task.chat or task.messages or task.system or (prefers_chat and task.chat is None and not task.raw)
        self._chat = self._chat_prompts(args, pair_roles) if is_chat else None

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

    def _chat_prompts(self, args: ProcessorArgs, roles: tuple[str, str]) -> RowPrompts:
        task = self.task
        row_prompts = partial(
            args.model.row_prompts, context_tokens=self.max_tokens + 1, date=args.date, is_pooled=True
        )
        if not self.modules.pools_prompt and self.prefix:
            raise BadInput("this model leaves its prompt out of the pooling, which cannot be done in a chat template.")
        plain = {"chat": True, "max_new_tokens": 1, "system": task.system or self.prefix or None}
        if not task.pair:
            return row_prompts(task.model_copy(update=plain))
        if task.messages:
            raise BadInput("a classifier reads `messages` or a `pair`, not both. Put the answer in the last message.")
        empty = task.model_copy(update=plain | {"system": None, "prompt": None})
        prompts = row_prompts(empty)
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
        backend = None if options else plain_backend(self.tokenizer, split_special_tokens=False)
        if backend and not hasattr(self.tokenizer, "_switch_to_input_mode"):  # a translator's sets its language first
            inputs = [tuple(pair) if len(pair) > 1 else pair[0] for pair in texts]
            has_types = "token_type_ids" in self.tokenizer.model_input_names
            encodings = backend.encode_batch_fast(inputs, add_special_tokens=not self.task.raw)
            return [_prompt(one.ids, one.type_ids if has_types else ()) for one in encodings]
        encoded = self.tokenizer(
            *map(list, zip(*texts, strict=True)),
            add_special_tokens=not self.task.raw,
            split_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
            **options,
        )
        types = encoded.get("token_type_ids") or [()] * len(texts)
        return list(map(_prompt, encoded["input_ids"], types))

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


def _prompt(tokens: Sequence[int], token_types: Sequence[int]) -> Prompt:
    return Prompt(tuple(tokens), 0, token_types=tuple(token_types) if any(token_types) else ())


class PoolingProcessor(Processor):
    pooler: Pooler = "logits"
    num_unpooled = 0  # of a text's first tokens

    def __init__(self, texts: PooledTexts) -> None:
        super().__init__(texts.task, texts.tokenizer)
        self.texts = texts

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return self.texts.prompts(rows)

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> Request:
        return EncodeRequest(id, (prompt.tokens,), self.pooler, prompt.token_types, self.num_unpooled)


def score_columns(task: Task) -> list[OutputColumn]:
    return [
        replace(
            extra_column("score", float),
            name=value_name(task, "score"),
            binning="range",
            is_value=True,
            likeness="pearson",
        )
    ]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def vectors_of(results: Sequence[Result]) -> np.ndarray:
    """An encoder's results, a line each."""
    return np.array([result.vector for result in results if isinstance(result, EncodeResult)], dtype=np.float64)
