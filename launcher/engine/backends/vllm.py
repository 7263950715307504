"""vLLM in place of the step loop. It schedules and samples; the writers still decide what is asked, and when to end."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gpuplan.errors import GpuplanError, first_line
from gpuplan.launcher.engine.backends.vllm_limits import max_model_len, request_obstacle
from gpuplan.launcher.engine.base import Engine, is_out_of_memory
from gpuplan.launcher.engine.decoding import Decode, DecodeState
from gpuplan.launcher.engine.sampler import NOT_FINITE
from gpuplan.launcher.ipc.messages import Assignment, Resized
from gpuplan.launcher.request import DecodeRequest, FailedResult, Result
from gpuplan.planner.hardware.host import read_host

# vLLM's limits for one request.
MAX_CANDIDATES, MAX_BANNED = 128, 1024
MAX_DRAWS = 20  # of one token, where more are banned than vLLM can be told of


def engine_arguments(assignment: Assignment) -> dict[str, Any]:
    """The keywords of `vllm.EngineArgs` that hold vLLM to the plan."""
    replica, shape, checkpoint = assignment.replica, assignment.shape, assignment.checkpoint
    batch = replica.batch
    totals = [device.total_bytes if device.kind == "cuda" else read_host().total_bytes for device in replica.devices]
    # vLLM takes one share for all devices, and checks it against what is free after its CUDA context.
    shares = [
        (p.footprint.peak_bytes - p.footprint.runtime_bytes) / n
        for p, n in zip(replica.placements, totals, strict=True)
    ]
    windowed = any(layer.window for layer in shape.layers)
    recurrent = any(layer.state_width for layer in shape.layers)
    return {
        "model": str(checkpoint.folder),
        "trust_remote_code": checkpoint.trust_remote_code,
        "dtype": assignment.precision.dtype,
        "tensor_parallel_size": replica.tensor,
        "pipeline_parallel_size": replica.pipeline,
        "max_model_len": max_model_len(assignment),
        "max_num_seqs": max(1, batch.sequences >> assignment.oom_backoff),
        "max_num_batched_tokens": batch.step_tokens,
        # The stage with the most layers sets the number of blocks. vLLM shrinks the others' caches to as many.
        "kv_cache_memory_bytes": max(placement.footprint.kv_bytes for placement in replica.placements),
        # The plan counts every token in every layer. vLLM's hybrid manager pads groups of layers, and sizes otherwise.
        "disable_hybrid_kv_cache_manager": True if windowed and not recurrent else None,
        "gpu_memory_utilization": min(shares),
        "enforce_eager": assignment.oom_backoff > 0,  # its graphs take memory that the plan can only guess
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # not the model's own sampling defaults
        "skip_tokenizer_init": True,
        "language_model_only": True,  # a vision tower's processor cannot start without a tokenizer
        "max_logprobs": MAX_CANDIDATES,
        "disable_log_stats": True,
    }


@dataclass
class _Call:
    """One vLLM request. It goes on for as long as the writer takes its tokens as they come."""

    writer: DecodeState
    banned: Collection[int]
    candidates: Sequence[int]
    logs: list[float] = field(default_factory=list)  # of the candidates that earlier calls asked about
    draws: int = 0


class VllmEngine(Engine[DecodeRequest]):
    """Runs a replica's requests on one `vllm.LLMEngine`. A request that vLLM refuses fails alone."""

    can_retry = False

    def __init__(self, assignment: Assignment, decode: Decode, report: Callable[[Resized], None]) -> None:
        super().__init__(assignment.replica.batch, report)
        self.decode = decode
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
                "The run's log has its own words. Leave out --engine to use gpuplan's."
            ) from error
        self._calls: dict[str, _Call] = {}
        self._names = map(str, count())
        self._refused: list[Result] = []

    def add(self, request: DecodeRequest) -> None:
        if obstacle := request_obstacle(request, self.context_tokens, self.vocab_size):
            self._fail(request, obstacle)
            return
        self.writers[request.id] = writer = DecodeState(request, self.decode)
        self._ask(_Call(writer, writer.draw.banned, writer.draw.candidates))

    def cancel(self, ids: Collection[int]) -> None:
        for name in [name for name, call in self._calls.items() if call.writer.request.id in ids]:
            del self.writers[self._end(name).writer.request.id]

    def resized(self) -> None:
        """vLLM's sizes are fixed at its start."""

    def held(self) -> int:
        return len(self.writers) + len(self._refused)

    def wanted(self) -> int:
        return self.batch.sequences + 1 - self.held()

    def usage(self) -> tuple[int, float]:
        return len(self.writers), min(1.0, sum(len(w.tokens) for w in self.writers.values()) / self.batch.kv_tokens)

    def step(self) -> list[Result]:
        results, self._refused = self._refused, []
        for output in self.vllm.step() if self._calls else ():
            new = output.outputs[0]
            for token, logs in zip(new.token_ids, new.logprobs or (), strict=True):
                if output.request_id in self._calls and (result := self._take(output.request_id, token, logs)):
                    results.append(result)
                    del self.writers[result.id]
            if output.finished and output.request_id in self._calls:
                call = self._end(output.request_id)
                if new.token_ids:
                    self._ask(call)
                else:  # asking again would never end
                    self._fail(call.writer.request, f"vLLM ended this row with no token ({new.finish_reason})")
        return results

    def _take(self, name: str, token: int, logs: dict[int, Any]) -> Result | None:
        call = self._calls[name]
        writer, before = call.writer, len(call.writer.tokens)
        call.logs += [logs[one].logprob for one in call.candidates[len(call.logs) :][:MAX_CANDIDATES]]
        call.draws += 1
        if len(call.logs) < len(call.candidates):
            self._ask(self._end(name))
            return None
        if token in call.banned and call.draws < MAX_DRAWS:
            call.banned = [token, *call.banned]
            self._ask(self._end(name))
            return None
        result = writer.take(token if math.isfinite(logs[token].logprob) else NOT_FINITE, call.logs)
        self.new_tokens += max(0, len(writer.tokens) - before)
        if result:
            self._end(name)
            return result
        draw = writer.draw
        as_it_came = writer.unchanged == before and writer.tokens[before:] == [token]
        if not as_it_came or call.candidates or draw.candidates or set(draw.banned) != set(call.banned):
            self._end(name)
            self._ask(_Call(writer, draw.banned, draw.candidates))
        return None

    def _ask(self, call: _Call) -> None:
        from vllm.exceptions import VLLMClientError
        from vllm.inputs import tokens_input

        name = next(self._names)
        try:
            self.vllm.add_request(name, tokens_input(list(call.writer.tokens)), self._sampling_params(call))
        except (VLLMClientError, ValueError, TypeError, OverflowError) as error:
            self._fail(call.writer.request, f"vLLM refused this row: {first_line(error).rstrip('.')}")
        else:
            self._calls[name] = call

    def _sampling_params(self, call: _Call) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        writer, sampling = call.writer, call.writer.sampling
        candidates = list(call.candidates[len(call.logs) :][:MAX_CANDIDATES])
        banned = [token for token in call.banned if token < self.vocab_size]  # an end token may lie beyond it
        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            seed=(sampling.seed + writer.draw.position) % 2**63 if sampling.temperature else None,
            max_tokens=1 if candidates else max(1, writer.request.max_tokens - len(writer.tokens)),
            ignore_eos=True,
            logit_bias=dict.fromkeys(banned[:MAX_BANNED], -100.0) or None,
            logprobs=len(candidates),  # the chosen token's comes too, and shows a NaN
            logprob_token_ids=candidates or None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )

    def _fail(self, request: DecodeRequest, error: str) -> None:
        self.writers.pop(request.id, None)
        self._refused.append(FailedResult(request.id, error))

    def _end(self, name: str) -> _Call:
        self.vllm.abort_request([name])
        return self._calls.pop(name)
