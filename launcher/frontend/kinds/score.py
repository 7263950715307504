"""`kind: score`: how likely a text is, alone or after a prompt."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.decoding.answer_format import encode_after, shared_length
from gpuplan.job.output.answers import TOKENS_COLUMN, Answer, OutputColumn, extra_column, value_name
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Cells, Prompt, Prompter
from gpuplan.job.prompt.tokenizer import Tokens, decode
from gpuplan.job.spec.task import Task
from gpuplan.job.spec.template import Template
from gpuplan.launcher.frontend.kinds.base import CHAT_KEYS, KindSpec
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.request import Result, ScoreRequest, ScoreResult

MAX_EXPONENT = 700  # beyond it, a float overflows
JOIN_TOKENS = 32  # of a prompt's end, which are tokenized again with the pair


class ScoreProcessor(Processor):
    """Scores the `pair`; without one, a last assistant's turn; and without that, the prompt from its second token."""

    max_new_tokens = 1  # the planner counts the scored text with the prompt

    def __init__(self, args: ProcessorArgs) -> None:
        task, shape = args.task, args.model.shape
        if shape.encoder_decoder and not task.pair:
            raise BadInput(f"{shape.name} is an encoder-decoder, so it scores a `pair` after the prompt. Give one.")
        is_bare_text = not (task.pair or task.messages or task.system or task.chat)
        changes = {"max_new_tokens": 1} | ({"chat": False} if is_bare_text else {})
        self._rows = args.model.row_prompts(task.model_copy(update=changes), shape.context_tokens, args.date)
        super().__init__(task, args.model.tokenizer, self._rows.prompter.notes, self._rows.prompter.warnings)
        self._pair = Template.parse(task.pair) if task.pair else None
        self._shape = shape

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        prompts: list[Prompt | BadPrompt] = []
        for row in rows:
            try:
                prompts.append(self._prompt(*self._rows.for_row(row)))
            except (BadPrompt, BadInput) as error:
                prompts.append(BadPrompt(str(error)))
        return prompts

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> ScoreRequest:
        return ScoreRequest(id, prompt.tokens, prompt.continuation)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, ScoreResult)
        return Answer(new_tokens=len(prompt.continuation), extra={"logprob": result.logprob})

    def _prompt(self, prompter: Prompter, cells: Cells) -> Prompt:
        scored = self._pair_tokens(self._pair.render(cells)) if self._pair else ()
        context = self._shape.context_tokens
        if context and len(scored) >= context:
            raise BadPrompt(f"`pair` has {len(scored)} tokens, and the model's context holds {context}")
        if context and not self._shape.encoder_decoder:  # a prompter leaves room for one token
            prompter = prompter.with_context(context - len(scored) + 1)
        prompt = prompter.prompt(cells)
        if prompt.images:
            raise BadPrompt("a prompt with an image cannot be scored")
        tokens = prompt.tokens
        if not self._pair:
            start = 1
            if prompt.continues:
                if prompt.truncated:
                    raise BadPrompt("the messages do not fit the model's context, and a shortened answer is not scored")
                (before,) = prompter.with_turns(prompter.turns[:-1], cells).encode([cells])
                start = shared_length([tokens, tuple(before)])
            tokens, scored = tokens[:start], tokens[start:]
        elif not (prompter.chat or self.task.raw or self._shape.encoder_decoder):
            tokens = tokens[: len(tokens) - len(prompter.closing_tokens)]  # the text goes on
        if self._pair and scored and not self._shape.encoder_decoder:
            tokens, scored = self._across_the_join(prompter, tokens, self._pair.render(cells)) or (tokens, scored)
        if not (tokens and scored):
            raise BadPrompt(
                "`pair` is empty" if self._pair and tokens else "there is no token to score after the first"
            )
        if max(scored) >= self._shape.vocab_size:
            raise BadPrompt(f"the tokenizer gives token {max(scored)}, but the model has only {self._shape.vocab_size}")
        return replace(prompt, tokens=tokens, continuation=scored)

    def _across_the_join(self, prompter: Prompter, tokens: Tokens, pair: str) -> tuple[Tokens, Tokens] | None:
        """The prompt and the pair as their joined text is tokenized. A token that spans the join is scored.

        None if none spans it. So "is " and "Paris" score " Paris", and not a word that follows a stray space.
        """
        last_text = decode(self.tokenizer, tokens[-JOIN_TOKENS:])
        if not self.task.raw:
            last_text = prompter.after_special_tokens(last_text)
        before, joined = (
            tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not self.task.raw))
            for text in (last_text, last_text + pair)
        )
        num_shared = shared_length([before, joined])
        kept = tokens[: len(tokens) - len(before[num_shared:])]
        fits = len(kept) + len(joined) - num_shared <= (self._shape.context_tokens or math.inf)
        if kept and kept != tokens and kept + before[num_shared:] == tokens and fits:
            return kept, joined[num_shared:]
        return None

    def _pair_tokens(self, text: str) -> Tokens:
        if self._shape.encoder_decoder:  # as its `labels`, with the closing token
            return tuple(self.tokenizer(text_target=text, split_special_tokens=not self.task.raw)["input_ids"])
        if self.task.raw:
            return tuple(self.tokenizer.encode(text, add_special_tokens=False))
        return encode_after(self.tokenizer, "\n", text)


def _perplexity(answer: Answer) -> float:
    return math.exp(min(MAX_EXPONENT, -answer.extra["logprob"] / answer.new_tokens))


def _columns(task: Task) -> list[OutputColumn]:
    return [
        replace(
            extra_column("logprob", float),
            name=value_name(task, "logprob"),
            binning="range",
            is_value=True,
            likeness="pearson",
        ),
        OutputColumn(name="perplexity", type=float, getter=_perplexity, binning="range"),
    ]


KIND = KindSpec(
    keys=(*CHAT_KEYS, "pair"),
    can_chunk=False,
    output=lambda _: "tokens",
    processor=ScoreProcessor,
    columns=_columns,
    included=lambda _: {"tokens": [TOKENS_COLUMN]},
    scored_tokens=512,  # enough to keep the matrix units busy, and few logits
)
