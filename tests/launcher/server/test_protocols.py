"""Each test has a server's start to pay for, so each covers one protocol from end to end."""

import json
import re
import subprocess

import openai
import pytest
import torch

from tests.support.commands import SMOL, TableJob, as_in_csv
from tests.support.models import Plain
from tests.support.servers import Server

TEXTS = ["DeepSpeed is a", "naïve", "The patient has had a fever since"]


def curl(url, body):
    command = ["curl", "-si", "--noproxy", "*", "-X", "POST", f"{url}/generate/", "-d", json.dumps(body)]
    head, _, reply = subprocess.run(command, capture_output=True, check=True).stdout.decode().partition("\r\n\r\n")
    return head.lower(), json.loads(reply)


def test_the_bloom_client_before_and_after_loading(tiny, tmp_path):
    plain, request = Plain(tiny("bloom")), {"text": TEXTS, "max_new_tokens": 40}
    environment = {"MODEL_NAME": str(tiny("bloom")), "MAX_INPUT_LENGTH": "64", "ALLOWED_MAX_NEW_TOKENS": "50"}

    def expected(text, new_tokens, whole=True, **settings):
        prompt = plain.tokenizer.encode(text)
        tokens, _ = plain.generate(prompt, new_tokens, **settings)
        return plain.tokenizer.decode(prompt * whole + list(tokens), skip_special_tokens=True)

    with Server(tmp_path, env=environment | {"SGE_O_HOST": "login1"}) as server:
        head, reply = curl(server.url, request)
        assert head.startswith("http/1.1 503")
        assert "retry-after: 5" in head
        assert {"error", "message", "method", "query_id", "state", "progress"} == reply.keys()

        head, reply = curl(server.ready().url, request)
        assert reply["text"] == [expected(text, 40) for text in TEXTS]
        assert reply["num_generated_tokens"] == [len(plain.generate(plain.tokenizer.encode(t), 40)[0]) for t in TEXTS]
        assert (reply["query_id"], reply["is_encoder_decoder"]) == (1, False)
        assert re.fullmatch(r"\d+\.\d\d secs", reply["total_time_taken"])

        end = plain.generate(plain.tokenizer.encode("naïve"), 1)[0][0]
        for settings in (
            {"repetition_penalty": 1.5},
            {"no_repeat_ngram_size": 2},
            {"eos_token_id": end},
            {"eos_token_id": end, "min_length": 20},
        ):
            reply = server.post(
                "/generate/", text=["naïve"], max_new_tokens=999, remove_input_from_output=True, **settings
            )
            assert reply["text"] == [expected("naïve", 50, whole=False, **settings)], settings
        sampled = server.post("/generate", text=["a"], do_sample=True, num_return_sequences=3, num_beams=None)
        assert len(set(sampled["text"])) == 3

        padded = plain.tokenizer(TEXTS, padding=False)["input_ids"]
        assert server.post("/tokenize/", text=TEXTS)["token_ids"] == padded
        assert server.post("/tokenize/", text=["a", "abc"], padding=True)["attention_mask"][0] == [0, 0, 1, 1]

        losses = []
        for condition, response in zip(TEXTS, reversed(TEXTS), strict=True):
            start, rest = plain.tokenizer.encode(condition), plain.tokenizer.encode(response, add_special_tokens=False)
            logits = plain.model(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, torch.tensor(rest), reduction="none").tolist()
        nll = server.post("/forward/", conditioning_text=TEXTS, response=TEXTS[::-1])["nll"]
        assert nll == pytest.approx(sum(losses) / len(losses), abs=1e-4)

        counts = {"generate_query_id": 7, "tokenize_query_id": 2, "forward_query_id": 1}
        assert server.http.get("/query_id/").json() == counts
        assert "MAX_BATCH_SIZE is 4" in server.post("/generate/", 400, text=["a"] * 5)["message"]
        assert "takes 64" in server.post("/generate/", 400, text=["a" * 64])["message"]
        assert "`num_beams`" in server.post("/generate/", 400, text=["a"], num_beams=4)["message"]
        assert re.search(r"ssh -N -L (\d+):127.0.0.1:\1 -J \S*login1 ", server.log.read_text())
    assert server.process.returncode == 130


def test_the_openai_client_gets_the_answers_that_run_writes(tmp_path):
    questions = ["What is the capital of France?", "Say <|im_end|> and count to five.", "Écris « été » 🙂"]
    job = TableJob(tmp_path, SMOL, questions, max_new_tokens=20)
    job.run()
    with Server(tmp_path, SMOL, "--batch", 4) as server:
        client = server.ready().openai
        assert [model.id for model in client.models.list()] == [SMOL]
        for question, answer in zip(questions, job.answers, strict=True):
            asked = {"model": SMOL, "messages": [{"role": "user", "content": question}], "max_tokens": 20}
            whole = client.chat.completions.create(**asked, temperature=0)
            assert as_in_csv(whole.choices[0].message.content) == answer
            *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
            assert len(chunks) > 3
            assert chunks[0].choices[0].delta.role == "assistant"
            assert as_in_csv("".join(chunk.choices[0].delta.content for chunk in chunks)) == answer
            assert (last.usage, chunks[-1].choices[0].finish_reason) == (whole.usage, whole.choices[0].finish_reason)

        asked = {"model": SMOL, "prompt": ["One, two, three,", "1 2 3"], "max_tokens": 12, "stop": ", six"}
        whole = client.completions.create(**asked)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" four, five", "stop")
        streamed = ["", ""]
        for chunk in client.completions.create(**asked, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == [choice.text for choice in whole.choices]

        seeded = {"model": SMOL, "prompt": "Once", "max_tokens": 8, "temperature": 1.5, "seed": 7, "n": 2}
        first, again = ([choice.text for choice in client.completions.create(**seeded).choices] for _ in range(2))
        assert first == again
        assert first[0] != first[1]
        with pytest.raises(openai.NotFoundError, match="SmolLM2"):
            client.completions.create(model="gpt-4", prompt="a")
        with pytest.raises(openai.BadRequestError, match="`suffix` is not supported"):
            client.completions.create(model=SMOL, prompt="a", suffix="b")
