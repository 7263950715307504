"""A request's state, driven by a fixed reply in place of a model."""

import math

from gpuplan.job.prompt.prompts import Prompter
from gpuplan.job.prompt.row_prompts import RowPrompts
from gpuplan.job.spec.task import Task
from gpuplan.launcher.engine.decoding.states import new_decode_state
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.generation_settings import GenerationSettings


def processor_of(tokenizer, ends=None, **keys):
    prompter = Prompter(Task(**{"prompt": "{text}"} | keys), tokenizer, None, len(tokenizer))
    ends = ends or (tokenizer.eos_token_id,)
    return GenerateProcessor(
        RowPrompts(prompter, None), ends=ends, settings=GenerationSettings(), image_token=-1, extras=()
    )


def follow(request, tokenizer, reply):
    """The outputs, and all the tokens, when the sampler gives the tokens of `reply` and then ends."""
    state = new_decode_state(request, tokenizer)
    tokens = iter(reply)
    outputs = []
    while True:
        token = next((token for token in tokens if token not in state.query.banned), tokenizer.eos_token_id)
        result = state.advance(token, [-2.0 - n for n, _ in enumerate(state.query.candidates)])
        assert len(state.tokens) <= request.max_tokens
        if result:
            return [*outputs, result], state.tokens
        outputs += filter(None, [state.partial()])


def answer_of(processor, reply, certainty=0.99, feeds_forced_text=True):
    """The answer of a model that writes `reply` wherever it may. Where a mask forbids that, it prefers digits."""
    tokenizer = processor.tokenizer
    prompt = processor.prompter.prompt({"text": "x"})
    wanted = [*prompt.tokens, *tokenizer.encode(reply, add_special_tokens=False)]
    preferred = [*tokenizer.convert_tokens_to_ids(list("0123456789")), *range(len(tokenizer))]
    state = new_decode_state(processor.request(0, prompt, b"", 0), tokenizer, feeds_forced_text)
    while True:
        query, length = state.query, len(state.tokens)
        own = wanted[length] if state.tokens == wanted[:length] and length < len(wanted) else processor.ends[-1]
        allowed = int.from_bytes(query.allowed, "little") if query.allowed else -1
        token = next(one for one in (own, *preferred) if allowed >> one & 1 and one not in query.banned)
        logprobs = [math.log(certainty if one == own else 1e-4) for one in query.candidates]
        if result := state.advance(token, logprobs):
            return processor.answer(result, prompt)
