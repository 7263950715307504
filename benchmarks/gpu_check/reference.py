"""Run the job through plain transformers: its answers, their log-probabilities, its speed and its own rounding."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.gpu_check.findings import NO_VALUES, Finding, Setting
from benchmarks.gpu_check.setup import Setup, claim_device
from benchmarks.gpu_check.sizes import SCORED_TOKENS
from gpuplan.errors import GpuplanError

# In nats. On a narrow random model of 32 layers, bfloat16 is 0.12 from float32, and one lost prompt token costs 7.
MIN_TOLERANCE = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.5}
MAX_TOLERANCE = 2.0  # beyond this, a wrong path could pass
NOISE_FACTOR = 3


class _LastStep(Exception):
    """Leaves `generate`, whose own stop flag is computed on the device, and so never comes from a faulty one."""


@dataclass(frozen=True)
class Reference:
    prompts: list[list[int]]
    tokens: list[list[int]]  # the start of each greedy answer
    log_probabilities: list[list[float]]  # of those tokens
    noise: float  # the error of transformers' own unbatched forward against these
    tokens_per_second: float

    @classmethod
    def read(cls, setting: Setting, quantize: str) -> "Reference":
        if not setting.reference_file(quantize).exists():
            raise GpuplanError("it needs transformers' answers, which their section did not write.")
        return cls(**json.loads(setting.reference_file(quantize).read_text()))

    def tolerance(self, dtype: str) -> float:
        return max(MIN_TOLERANCE[dtype], NOISE_FACTOR * self.noise)


def score_error(scores: Sequence[float], log_probabilities: Sequence[Sequence[float]], n_tokens: int) -> float:
    """The RMS error of the rows' summed log-probabilities, scaled to one token as independent errors would be."""
    squares = [(score - sum(row[:n_tokens])) ** 2 for score, row in zip(scores, log_probabilities, strict=True)]
    return math.sqrt(sum(squares) / len(squares) / n_tokens)


def run(setting: Setting, quantize: str) -> Iterator[Finding]:
    setup = Setup.read(setting)
    place = claim_device(setup.hardware(setting).devices[0])
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in a worker: it builds a plan for every new shape
    model = _load(setting, setup, quantize, place)
    prompts = setup.size.prompts(seed=0)
    tokens, log_probabilities = _greedy(model, prompts, SCORED_TOKENS)  # which also warms it up
    started = time.perf_counter()
    _greedy(model, prompts, setup.size.new_tokens)
    tokens_per_second = len(prompts) * setup.size.new_tokens / (time.perf_counter() - started)
    alone = [_score(model, prompt, answer) for prompt, answer in zip(prompts, tokens, strict=True)]
    noise = score_error(alone, log_probabilities, SCORED_TOKENS)
    if setup.computes and not math.isfinite(noise):
        raise GpuplanError(f"transformers' own logits are not finite in {setup.dtype}.")
    reference = Reference(prompts, tokens, log_probabilities, noise, tokens_per_second)
    setting.reference_file(quantize).write_text(json.dumps(asdict(reference)))
    if not setup.computes:
        yield Finding("generate", "untested", NO_VALUES)
        return
    detail = f"{tokens_per_second:,.0f} tokens/s; batched and unbatched differ by {noise:.1e} nats"
    yield Finding("generate", "ok", detail, {"tokens_per_second": tokens_per_second, "noise": noise})


def _load(setting: Setting, setup: Setup, quantize: str, place: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    dtype = getattr(torch, setup.dtype)
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": place}, "use_kernels": False}
    if quantize != "never":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=quantize == "int8",
            load_in_4bit=quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    return transformers.AutoModelForCausalLM.from_pretrained(setting.model_folder, **options)


def _greedy(model: Any, prompts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], list[list[float]]]:
    """Generate for all the rows in one batch. Returns their first tokens, and those tokens' log-probabilities."""
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    steps = []

    def keep(ids: Tensor, logits: Tensor) -> Tensor:
        if len(steps) < SCORED_TOKENS:
            steps.append(logits)
        if ids.shape[1] == width + new_tokens - 1:
            raise _LastStep
        return logits

    with suppress(_LastStep):
        model.generate(
            input_ids=torch.tensor(tokens, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=0,
            logits_processor=transformers.LogitsProcessorList([keep]),
        )
    logits = torch.stack(steps, dim=1).float()
    return logits.argmax(-1).tolist(), logits.log_softmax(-1).amax(-1).tolist()


@torch.inference_mode()
def _score(model: Any, prompt: list[int], answer: list[int]) -> float:
    """The answer's log-probability, from one forward pass with no cache and no padding."""
    tokens = torch.tensor([prompt + answer], device=model.device)
    logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=len(answer)).logits[0]
    return float(logits.float().log_softmax(-1).gather(1, tokens[0, -len(answer) :, None]).sum())
