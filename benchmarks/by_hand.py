"""A job as people write it without gpuplan: padded batches in file order, through `generate`."""

import argparse
import csv
import json
import time
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()
    job = yaml.safe_load(arguments.job.read_text())
    with arguments.data.open(newline="") as file:
        chats = [[{"role": "user", "content": job["prompt"].format(**row)}] for row in csv.DictReader(file)]

    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    device_map = "auto" if torch.cuda.is_available() else None
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=arguments.dtype, device_map=device_map)

    started = time.perf_counter()
    answers = []
    for at in range(0, len(chats), arguments.batch):
        inputs = tokenizer.apply_chat_template(
            chats[at : at + arguments.batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        outputs = model.generate(**inputs, max_new_tokens=job["max_new_tokens"], do_sample=False)
        answers += tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    report = {"generate_seconds": time.perf_counter() - started, "answers": [answer.strip() for answer in answers]}
    arguments.report.write_text(json.dumps(report))


if __name__ == "__main__":
    main()
