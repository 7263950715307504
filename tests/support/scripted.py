"""A request's state, driven by a fixed reply in place of a model."""

from gpuplan.job.prompts import Prompter
from gpuplan.job.row_prompts import RowPrompts
from gpuplan.job.task import Task
from gpuplan.launcher.engine.decoding import new_decode_state
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.generation_settings import GenerationSettings


def processor_of(tokenizer, **keys):
    prompter = Prompter(Task(**{"prompt": "{text}"} | keys), tokenizer, None, len(tokenizer))
    ends = (tokenizer.eos_token_id,)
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
        result = state.advance(token, [-1.0 - n for n, _ in enumerate(state.query.candidates)])
        assert len(state.tokens) <= request.max_tokens
        if result:
            return [*outputs, result], state.tokens
        outputs += filter(None, [state.partial()])
