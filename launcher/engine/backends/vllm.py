"""vLLM as the engine. It schedules and samples; each `DecodeState` still decides what is asked, and when to end."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gpuplan.errors import GpuplanError, first_line
from gpuplan.job.decoding.grammar import with_end_tokens
from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.engine.backends.vllm_limits import max_model_len, request_obstacle
from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.decoding.decode_state import DecodeState
from gpuplan.launcher.engine.decoding.states import ScoreState, new_decode_state
from gpuplan.launcher.engine.faults import is_out_of_memory
from gpuplan.launcher.engine.sampling.metadata import NOT_FINITE
from gpuplan.launcher.ipc.messages import Assignment, Resized
from gpuplan.launcher.request import DecodeRequest, FailedResult, Result, ScoreRequest, TokenLogprob
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.fast_paths import GRAPHS
from gpuplan.planner.hardware.host import read_host
from gpuplan.planner.search.options import cuts_a_group

# vLLM's limits for one request.
MAX_CANDIDATES, MAX_BANNED = 128, 1024
MAX_SAMPLES = 20  # of one token, where more are banned than vLLM can be told of


def engine_arguments(assignment: Assignment) -> dict[str, Any]:
    """The keywords of `vllm.EngineArgs` that hold vLLM to the plan."""
    replica = assignment.replica
    shape = assignment.shape
    checkpoint = assignment.checkpoint
    batch = replica.batch
    totals = [device.total_bytes if device.kind == "cuda" else read_host().total_bytes for device in replica.devices]
    # vLLM takes one share for all devices, and checks it against what is free after its CUDA context.
    shares = [
        (p.footprint.peak_bytes - p.footprint.runtime_bytes) / n
        for p, n in zip(replica.placements, totals, strict=True)
    ]
    # vLLM divides each expert's matrices if it can, and otherwise gives each rank whole experts.
    whole_experts = replica.tensor > 1 and cuts_a_group(shape, assignment.precision, replica.tensor, "experts")
    return {
        "model": str(checkpoint.folder),
        "trust_remote_code": checkpoint.trust_remote_code,
        "dtype": assignment.precision.dtype,
        "kv_cache_dtype": "fp8" if assignment.precision.fp8_cache else "auto",
        "tensor_parallel_size": replica.tensor,
        "pipeline_parallel_size": replica.pipeline,
        "max_model_len": max_model_len(assignment),
        "max_num_seqs": max(1, batch.sequences >> assignment.oom_backoff),
        "max_num_batched_tokens": batch.step_tokens,
        # The stage with the most layers sets the number of blocks. vLLM shrinks the others' caches to as many.
        "kv_cache_memory_bytes": max(placement.footprint.kv_bytes for placement in replica.placements),
        "enable_expert_parallel": whole_experts,
        "gpu_memory_utilization": min(shares),
        # Its graphs take memory that the plan can only guess.
        "enforce_eager": assignment.oom_backoff > 0 or GRAPHS in assignment.constraints.without,
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # not the model's own sampling defaults
        "skip_tokenizer_init": not assignment.workload.has_grammar,
        "structured_outputs_config": {"backend": "guidance"},  # llguidance, which our own states follow too
        "language_model_only": True,  # a vision tower's processor cannot start without a tokenizer
        "max_logprobs": MAX_CANDIDATES,
        "disable_log_stats": True,
    }


@dataclass
class _Call:
    """One vLLM request. It goes on for as long as the state takes its tokens as they come."""

    state: DecodeState
    banned: Collection[int]
    candidates: Sequence[int]
    grammar: str  # that vLLM enforces, from the call's first token
    logprobs: list[float] = field(default_factory=list)  # of the candidates that earlier calls asked about
    num_samples: int = 0
    prefilled: bool = False

    @classmethod
    def of(cls, state: DecodeState) -> "_Call":
        candidates = () if isinstance(state, ScoreState) else state.query.candidates  # its text is all prompt
        return cls(state, state.query.banned, candidates, state.query.grammar)

    def next_candidates(self) -> Sequence[int]:
        """Those not yet asked about, as many as one request may name."""
        return self.candidates[len(self.logprobs) :][:MAX_CANDIDATES]


class VllmEngine(Engine[DecodeRequest]):
    """Runs a replica's requests on one `vllm.LLMEngine`. A request that vLLM refuses fails alone."""

    can_retry = False

    def __init__(self, assignment: Assignment, tokenizer: Tokenizer, report: Callable[[Resized], None]) -> None:
        super().__init__(assignment.replica.batch, report)
        self.tokenizer = tokenizer
        stages = assignment.replica.placements[:: assignment.replica.tensor]
        os.environ["VLLM_PP_LAYER_PARTITION"] = ",".join(str(len(stage.layers)) for stage in stages)
        arguments = engine_arguments(assignment)
        self.context_tokens = arguments["max_model_len"]
        self.vocab_size = assignment.shape.vocab_size
        try:
            import vllm

            self.vllm = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**arguments))
        except Exception as error:
            if is_out_of_memory(error) or "Free memory on device" in str(error):
                raise MemoryError(first_line(error)) from error
            raise GpuplanError(
                f"vLLM cannot start {assignment.checkpoint.name}: {first_line(error)} "
                "The run's log has its own words. --engine tuned uses gpuplan's."
            ) from error
        self._calls: dict[str, _Call] = {}
        self._names = map(str, count())
        self._refused: list[Result] = []

    def add_request(self, request: DecodeRequest) -> None:
        if obstacle := request_obstacle(request, self.context_tokens, self.vocab_size):
            self._fail(request, obstacle)
            return
        self.states[request.id] = state = new_decode_state(request, self.tokenizer, feeds_forced_text=False)
        self._submit(_Call.of(state))

    def abort(self, ids: Collection[int]) -> None:
        for name in [name for name, call in self._calls.items() if call.state.request.id in ids]:
            del self.states[self._end_call(name).state.request.id]

    def reset_cache(self) -> None:
        """vLLM's sizes are fixed at its start."""

    def num_unfinished(self) -> int:
        return len(self.states) + len(self._refused)

    def num_wanted(self) -> int:
        return self.limits.sequences + 1 - self.num_unfinished()

    def usage(self) -> tuple[int, float]:
        num_tokens = sum(len(state.tokens) for state in self.states.values())
        return len(self.states), min(1.0, num_tokens / self.limits.kv_tokens)

    def step(self) -> list[Result]:
        results = self._refused
        self._refused = []
        outputs = self.vllm.step() if self._calls else []
        if outputs:  # a step that finishes no prefill gives none, and counts with the next
            num_prefilled = sum(self._count_prefill(o.request_id, o.num_cached_tokens or 0) for o in outputs)
            context = sum(len(state.tokens) for state in self.states.values()) / len(self.states)
            self.step_log.record(StepShape(len(outputs) + num_prefilled, len(outputs), context, not num_prefilled))
        for output in outputs:
            new = output.outputs[0]
            call = self._calls.get(output.request_id)
            if call and isinstance(call.state, ScoreState) and output.prompt_logprobs:
                results.append(_scored(call.state, output.prompt_logprobs))
                del self.states[self._end_call(output.request_id).state.request.id]
            for token, logprobs in zip(new.token_ids, new.logprobs or (), strict=True):
                if output.request_id in self._calls and (
                    result := self._handle_token(output.request_id, token, logprobs)
                ):
                    results.append(result)
                    del self.states[result.id]
            if output.finished and output.request_id in self._calls:
                call = self._end_call(output.request_id)
                if new.token_ids:
                    self._submit(call)
                else:  # asking again would never end
                    self._fail(call.state.request, f"vLLM ended this row with no token ({new.finish_reason})")
        return results

    def _count_prefill(self, name: str, num_cached_tokens: int) -> int:
        """At a call's first output, count what it computed of the prompt. vLLM does not tell of preemptions."""
        call = self._calls.get(name)
        if not call or call.prefilled:
            return 0
        call.prefilled = True
        num_computed = max(0, len(call.state.request.prompt) - num_cached_tokens)
        call.state.computed_prompt_tokens += num_computed
        return num_computed

    def _handle_token(self, name: str, token: int, logprobs: dict[int, Any]) -> Result | None:
        """Pass a token to its state, and start a new call if the running one no longer asks the right thing."""
        call = self._calls[name]
        state = call.state
        before = len(state.tokens)
        call.logprobs += [logprobs[candidate].logprob for candidate in call.next_candidates()]
        call.num_samples += 1
        if len(call.logprobs) < len(call.candidates):
            self._submit(self._end_call(name))
            return None
        if token in call.banned and call.num_samples < MAX_SAMPLES:
            call.banned = [token, *call.banned]
            self._submit(self._end_call(name))
            return None
        is_finite = math.isfinite(logprobs[token].logprob)
        result = state.advance(token if is_finite else NOT_FINITE, call.logprobs, _detail(state, token, logprobs))
        self.num_generated_tokens += max(0, len(state.tokens) - before)
        if result:
            self._end_call(name)
            return result
        query = state.query
        only_appended = state.num_unchanged_tokens == before and state.tokens[before:] == [token]
        asks_the_same = set(query.banned) == set(call.banned) and query.grammar == call.grammar
        if not only_appended or call.candidates or query.candidates or not asks_the_same:
            self._end_call(name)
            self._submit(_Call.of(state))
        return None

    def _submit(self, call: _Call) -> None:
        from vllm.exceptions import VLLMClientError
        from vllm.inputs import tokens_input

        name = next(self._names)
        request = call.state.request
        tokens = (*request.prompt, *request.continuation) if isinstance(request, ScoreRequest) else call.state.tokens
        try:
            self.vllm.add_request(name, tokens_input(list(tokens)), self._sampling_params(call))
        except (VLLMClientError, ValueError, TypeError, OverflowError) as error:
            self._fail(call.state.request, f"vLLM refused this row: {first_line(error).rstrip('.')}")
        else:
            call.prefilled = False
            self._calls[name] = call

    def _sampling_params(self, call: _Call) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        state = call.state
        sampling = state.sampling
        candidates = list(call.next_candidates())
        num_top = state.request.top_logprobs or 0
        is_scored = isinstance(state, ScoreState)
        banned = [token for token in call.banned if token < self.vocab_size]  # an end token may lie beyond it
        ends = () if isinstance(state.request, ScoreRequest) else state.request.stop_token_ids
        own_ends = [end for end in ends if end != self.tokenizer.eos_token_id and end < len(self.tokenizer)]
        grammar = call.grammar and with_end_tokens(call.grammar, own_ends)
        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            min_p=sampling.min_p,
            seed=(sampling.seed + state.sampling_metadata.position) % 2**63 if sampling.temperature else None,
            structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            prompt_logprobs=num_top if is_scored else None,
            max_tokens=1 if candidates or is_scored else max(1, state.request.max_tokens - len(state.tokens)),
            ignore_eos=True,
            logit_bias=dict(sampling.logit_bias)
            | dict.fromkeys(banned[: MAX_BANNED - len(sampling.logit_bias)], -100.0)
            or None,
            logprobs=len(candidates) or num_top,  # the chosen token's comes too, and shows a NaN
            logprob_token_ids=candidates or None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )

    def _fail(self, request: DecodeRequest, error: str) -> None:
        self.states.pop(request.id, None)
        self._refused.append(FailedResult(request.id, error))

    def _end_call(self, name: str) -> _Call:
        self.vllm.abort_request([name])
        return self._calls.pop(name)


def _detail(state: DecodeState, token: int, logprobs: dict[int, Any]) -> TokenLogprob | None:
    count = state.request.top_logprobs
    if count is None:
        return None
    likeliest = sorted(((other, entry.logprob) for other, entry in logprobs.items()), key=lambda pair: -pair[1])
    return TokenLogprob(token, logprobs[token].logprob, tuple(likeliest[:count]))


def _scored(state: ScoreState, prompt_logprobs: Sequence[dict[int, Any]]) -> Result:
    *first, last = state.request.continuation
    for position, token in enumerate(first, len(state.request.prompt)):
        logprobs = prompt_logprobs[position]
        state.record(position, logprobs[token].logprob, _detail(state, token, logprobs))
    result = state.advance(last, [prompt_logprobs[-1][last].logprob], _detail(state, last, prompt_logprobs[-1]))
    assert result is not None
    return result
