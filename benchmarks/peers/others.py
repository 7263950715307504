"""One peer on one workload, in a process of its own: python others.py PEER SPEC.json --report FILE

It imports nothing of gpuplan, so that vLLM's own environment can run it. With `--resident` in place of the files, it
stays loaded, and takes a turn for each line of its input, which names a spec and a report.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

Spec = dict[str, Any]
Generate = Callable[[list[list[int]]], list[list[int]]]
ON_GPU = torch.cuda.is_available()


def _model(spec: Spec) -> Any:
    device_map = "cuda:0" if ON_GPU else None
    return transformers.AutoModelForCausalLM.from_pretrained(spec["model"], dtype=spec["dtype"], device_map=device_map)


def in_batches(spec: Spec, tokenizer: Any, tuned: bool) -> Generate:
    """As the stories' authors do it, or sorted by length with a better batch size and no more tokens than needed."""
    model = _model(spec)
    size = spec["sorted_batch"] if tuned else spec["script_batch"]
    new_tokens = spec["new_tokens"] if tuned else spec["script_new_tokens"]

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        order = sorted(range(len(prompts)), key=lambda at: len(prompts[at]) if tuned else at)
        answers = {}
        for start in range(0, len(order), size):
            chosen = order[start : start + size]
            inputs = tokenizer.pad({"input_ids": [prompts[at] for at in chosen]}, return_tensors="pt").to(model.device)
            outputs = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
            answers |= zip(chosen, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True)
        return [answers[at] for at in range(len(prompts))]

    return generate


def continuously(spec: Spec, tokenizer: Any) -> Generate:
    model = _model(spec)
    settings = transformers.GenerationConfig(
        max_new_tokens=spec["new_tokens"], do_sample=False, eos_token_id=tokenizer.eos_token_id, pad_token_id=0
    )
    # On a CPU it would take most of the memory, and its attention grows with a step's tokens times all their keys.
    batching = transformers.ContinuousBatchingConfig(**{} if ON_GPU else spec["batching"])

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        outputs = model.generate_batch(prompts, settings, batching, progress_bar=False).values()
        by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
        return [by_prompt[tuple(prompt)] for prompt in prompts]

    return generate


@functools.cache
def _vllm(model: str, dtype: str, **limits: int) -> Any:
    from vllm import LLM

    memory = {} if ON_GPU else {"kv_cache_memory_bytes": 2 << 30, "gpu_memory_utilization": 0.3}
    return LLM(model, dtype=dtype, **{"max_model_len": 2048, **memory, **limits})


def with_vllm(spec: Spec, _tokenizer: Any) -> Generate:
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    llm = _vllm(spec["model"], spec["dtype"], **spec["vllm_limits"])
    assert llm.reset_prefix_cache()
    held = StructuredOutputsParams(regex=spec["regex"]) if spec["regex"] else None
    settings = SamplingParams(temperature=0, max_tokens=spec["new_tokens"], structured_outputs=held)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    return generate


PEERS: dict[str, Callable[[Spec, Any], Generate]] = {
    "script": partial(in_batches, tuned=False),
    "sorted": partial(in_batches, tuned=True),
    "generate_batch": continuously,
    "vllm": with_vllm,
}


def main(peer: str, spec: Spec, report: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(spec["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    generate = PEERS[peer](spec, tokenizer)
    started = time.perf_counter()
    prompts = tokenizer(spec["prompts"], add_special_tokens=False)["input_ids"]
    answers = [answer.strip() for answer in tokenizer.batch_decode(generate(prompts), skip_special_tokens=True)]
    report.write_text(json.dumps({"generate_seconds": time.perf_counter() - started, "answers": answers}))


if __name__ == "__main__":
    turns = map(json.loads, sys.stdin) if sys.argv[2] == "--resident" else [(sys.argv[2], sys.argv[4])]
    for spec_file, report_file in turns:
        main(sys.argv[1], json.loads(Path(spec_file).read_text()), Path(report_file))
