"""What vLLM accepts in a request. The supervisor checks these too, so neither vLLM nor torch is imported here."""

from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.launcher.request import DecodeRequest, Sampling, ScoreRequest
from gpuplan.planner.cost.backends.vllm import VllmCosts

# SamplingParams refuses a higher temperature, and raises a lower one to the minimum.
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0
# vLLM takes any positive penalty and applies it in float32, where an extreme one overflows the logits unnoticed.
MIN_PENALTY, MAX_PENALTY = 0.001, 1000.0
MIN_PROMPT_ROOM_TOKENS = 2048


def max_model_len(assignment: Assignment) -> int:
    """The most tokens, of prompt and answer together, that this replica's vLLM is started for."""
    workload = assignment.workload
    replica = assignment.replica
    prompt_tokens = max(2 * workload.longest_prompt_tokens, MIN_PROMPT_ROOM_TOKENS)  # the longest is an estimate
    wanted_tokens = prompt_tokens + workload.new_tokens
    rope = assignment.shape.scaled_rope
    if rope and workload.max_sequence_tokens <= rope.original_tokens:  # beyond them, vLLM scales every row's RoPE
        wanted_tokens = min(wanted_tokens, rope.original_tokens)
    block_tokens = VllmCosts.block_tokens[replica.devices[0].kind]
    usable_blocks = replica.batch.kv_tokens // block_tokens - 1  # vLLM holds one back
    return min(wanted_tokens, assignment.shape.context_tokens or wanted_tokens, usable_blocks * block_tokens)


def sampling_obstacle(sampling: Sampling) -> str | None:
    """Why vLLM would refuse or alter these settings, or None if it takes them as they are."""
    if sampling.temperature and not MIN_TEMPERATURE <= sampling.temperature <= MAX_TEMPERATURE:
        return (
            f"`temperature` is {sampling.temperature}, "
            f"and vLLM takes 0 (greedy) or {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}"
        )
    if not MIN_PENALTY <= sampling.repetition_penalty <= MAX_PENALTY:
        return (
            f"`repetition_penalty` is {sampling.repetition_penalty}, "
            f"and under vLLM it must be {MIN_PENALTY:g} to {MAX_PENALTY:g}"
        )
    return None


def request_obstacle(request: DecodeRequest, context_tokens: int, vocab_size: int) -> str | None:
    """Why a request must not reach vLLM, or None."""
    needed_tokens = request.max_tokens + isinstance(request, ScoreRequest)  # vLLM must sample one
    if needed_tokens > context_tokens:
        return f"this row needs {needed_tokens} tokens, and vLLM was started for {context_tokens}"
    # With no tokenizer, vLLM does not check token ids, and a bad one fails the whole step in the embedding.
    continuation = request.continuation if isinstance(request, ScoreRequest) else ()
    for token in (*request.prompt, *continuation):
        if not 0 <= token < vocab_size:
            return f"this row holds token {token}, and the model's vocabulary has {vocab_size}"
    if isinstance(request, ScoreRequest):
        return None
    return sampling_obstacle(request.sampling)
