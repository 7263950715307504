"""Run the job through plain transformers: its answers, their log-probabilities, its speed and its own rounding."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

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
WORST_ROW_FACTOR = 2  # the least by which the worst row may pass the tolerance of the mean


class _LastStep(Exception):
    """Leaves `generate`, whose own stop flag is computed on the device, and so never comes from a faulty one."""


@dataclass(frozen=True)
class Reference:
    prompts: list[list[int]]
    tokens: list[list[int]]  # the start of each greedy answer
    log_probabilities: list[list[float]]  # of those tokens
    noise: float  # how far transformers differs from itself by rounding, as an RMS
    worst_noise: float
    min_tolerance: float
    tokens_per_second: float | None = None

    @classmethod
    def read(cls, setting: Setting, name: str) -> "Reference":
        if not setting.reference_file(name).exists():
            raise GpuplanError("it needs transformers' answers, which their section did not write.")
        return cls(**json.loads(setting.reference_file(name).read_text()))

    def write(self, setting: Setting, name: str) -> None:
        setting.reference_file(name).write_text(json.dumps(asdict(self)))

    @property
    def tolerance(self) -> "Errors":
        return Errors(
            rms=max(self.min_tolerance, NOISE_FACTOR * self.noise),
            worst=max(WORST_ROW_FACTOR * self.min_tolerance, NOISE_FACTOR * self.worst_noise),
        )


class Errors(NamedTuple):
    """In nats, over the rows."""

    rms: float
    worst: float


def score_errors(scores: Sequence[float], log_probabilities: Sequence[Sequence[float]], n_tokens: int) -> Errors:
    """The errors of the rows' summed log-probabilities, scaled to one token as independent errors would be."""
    differences = [score - sum(row[:n_tokens]) for score, row in zip(scores, log_probabilities, strict=True)]
    errors = torch.tensor(differences, dtype=torch.float64).abs() / math.sqrt(n_tokens)
    return Errors(rms=float(errors.square().mean().sqrt()), worst=float(errors.max()))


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
    alone = [sum(token_log_probabilities(model, *row)) for row in zip(prompts, tokens, strict=True)]
    noise, worst_noise = score_errors(alone, log_probabilities, SCORED_TOKENS)
    if setup.computes and not math.isfinite(noise):
        raise GpuplanError(f"transformers' own logits are not finite in {setup.dtype}.")
    Reference(
        prompts=prompts,
        tokens=tokens,
        log_probabilities=log_probabilities,
        noise=noise,
        worst_noise=worst_noise,
        min_tolerance=MIN_TOLERANCE[setup.dtype],
        tokens_per_second=tokens_per_second,
    ).write(setting, quantize)
    if not setup.computes:
        yield Finding("generate", "untested", NO_VALUES)
        return
    detail = f"{tokens_per_second:,.0f} tokens/s; batched and unbatched differ by {noise:.1e} nats"
    yield Finding("generate", "ok", detail, {"tokens_per_second": tokens_per_second, "noise": noise})


def _load(setting: Setting, setup: Setup, quantize: str, place: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    dtype = getattr(torch, setup.dtype)
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": place}, "use_kernels": False}
    if quantize == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(setting.model_folder, **options).requires_grad_(False)
    for name, weight in model.named_parameters():
        if quantize == "int8" and name.endswith("_proj.weight"):  # the plain weights that int8 stands for
            scales = weight.abs().amax(1, keepdim=True).float() / 127
            weight.copy_((weight / scales).round_().mul_(scales))
    return model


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
def token_log_probabilities(model: Any, prompt: list[int], answer: list[int]) -> list[float]:
    """Score each token of the answer, in one forward pass with no cache and no padding."""
    tokens = torch.tensor([prompt + answer], device=model.device)
    logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=len(answer)).logits[0]
    return logits.float().log_softmax(-1).gather(1, tokens[0, -len(answer) :, None]).flatten().tolist()
