"""What real clients send. Each test has a server's start to pay for, so each goes through several clients or fields."""

import base64
import json
from typing import Literal

import numpy as np
import openai
import pytest
import torch
from pydantic import BaseModel, Field

from tests.support.commands import SMOL
from tests.support.models import Plain
from tests.support.pictures import PlainVision, picture, save_tiny_vlm
from tests.support.servers import Server

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


class Place(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


class Weather(BaseModel):
    """Look up the weather in a place."""

    place: Place


def logprobs_of(plain, tokens):
    with torch.no_grad():
        return plain.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def check_the_openai_client(client):
    asked = {"model": SMOL, "messages": [{"role": "user", "content": "Where is the Eiffel Tower?"}]}
    assert client.chat.completions.parse(**asked, response_format=Place).choices[0].message.parsed.city == "Paris"
    forced = asked | {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required"}
    choice = client.chat.completions.parse(**forced).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    with client.chat.completions.stream(**forced) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
    assert isinstance(call.function.parsed_arguments, Weather)

    asked |= {"max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    choice = client.chat.completions.create(**asked).choices[0]
    assert b"".join(bytes(one.bytes) for one in choice.logprobs.content).decode() == choice.message.content
    assert all(
        one.logprob == one.top_logprobs[0].logprob > one.top_logprobs[1].logprob for one in choice.logprobs.content
    )
    chunks = [chunk.choices[0].logprobs.content for chunk in client.chat.completions.create(**asked, stream=True)]
    assert [one.token for chunk in chunks for one in chunk] == [one.token for one in choice.logprobs.content]


def check_langchain(server):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(model=SMOL, base_url=f"{server.url}/v1", api_key="none", max_tokens=50, http_client=server.http)
    question = HumanMessage("Where is the Eiffel Tower?")
    for method in ("json_schema", "function_calling"):
        assert isinstance(llm.with_structured_output(Place, method=method).invoke([question]), Place)
    as_json = llm.with_structured_output(None, method="json_mode").invoke('Repeat this: {"city": "Paris"}')
    assert isinstance(as_json, dict)

    called = llm.bind_tools([Weather], tool_choice="any").invoke([question])
    (call,) = called.tool_calls
    assert Weather(**call["args"])
    history = [question, called, ToolMessage("Sunny", tool_call_id=call["id"])]
    answered = llm.bind_tools([Weather]).invoke(history, max_tokens=5)
    assert answered.content
    assert answered.usage_metadata["input_tokens"] > called.usage_metadata["input_tokens"]
    assert llm.invoke([SystemMessage("Say hello.")], max_tokens=3).content
    with pytest.raises(ContextOverflowError):
        llm.invoke("word " * 5000)


def check_the_harness(server):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    plain = Plain(SMOL)
    model = LocalCompletionsAPI(base_url=f"{server.url}/v1/completions", model=SMOL, batch_size=3, max_retries=1)
    pairs = [("One, two, three,", " four, five"), ("The capital of France is", " a banana"), ("Écris", " « été » 🙂")]
    scored = model.loglikelihood([Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)])
    for (context, rest), (logprob, is_greedy) in zip(pairs, scored, strict=True):
        start, tokens = len(plain.tokenizer.encode(context)), plain.tokenizer.encode(context + rest)
        table = logprobs_of(plain, tokens)[start - 1 : -1]
        assert logprob == pytest.approx(table[range(len(table)), tokens[start:]].sum().item(), abs=1e-3)
        assert is_greedy == (table.argmax(-1).tolist() == tokens[start:])
    assert [is_greedy for _, is_greedy in scored] == [True, False, False]


def test_openai_langchain_and_the_evaluation_harness(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(tmp_path, SMOL, "--batch", 4) as server:
        check_the_openai_client(server.ready().openai)
        check_langchain(server)
        check_the_harness(server)


def test_a_field_that_would_change_the_answer_is_honoured_or_refused(tiny, tmp_path):
    plain = Plain(tiny("llama"))
    prompt, end = plain.tokenizer.encode("fever"), plain.tokenizer.eos_token_id

    def complete(**fields):
        return server.post("/v1/completions", **{"prompt": prompt, "max_tokens": 12} | fields)

    def text(**fields):
        return complete(**fields)["choices"][0]["text"]

    def num_tokens(**fields):
        return complete(**fields)["usage"]["completion_tokens"]

    with Server(tmp_path, tiny("llama"), "--input-tokens", 100) as server:
        greedy = server.ready() and text()
        tokens = list(prompt)
        for _ in range(12):
            counts = torch.bincount(
                torch.tensor(tokens[len(prompt) :], dtype=torch.long), minlength=plain.model.config.vocab_size
            )
            scores = logprobs_of(plain, tokens)[-1] + 1.5 * counts + 0.5 * (counts > 0)
            tokens.append(int(scores.argmax()))
        penalised = text(frequency_penalty=-1.5, presence_penalty=-0.5)
        assert penalised == plain.tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True) != greedy
        assert text(temperature=5, min_p=1) == text(temperature=5, top_p=0) == text(stop="") == greedy
        assert text(temperature=5, seed=1) != greedy

        ending = {"logit_bias": {end: 100}}
        assert [num_tokens(**ending, **more) for more in ({}, {"ignore_eos": True}, {"min_tokens": 4})] == [1, 12, 5]
        (letter,) = plain.tokenizer.encode("x", add_special_tokens=False)
        assert text(logit_bias={letter: 100}, stop_token_ids=[letter]) == "x"
        assert text(guided_choice=["a.b", "(c)"]) in ("a.b", "(c)")
        assert text(structured_outputs={"regex": "[0-9]{3}"}).isdigit()
        assert text(guided_grammar='start: "yes" | "no"') in ("yes", "no")

        echoed = complete(prompt="fever", echo=True, logprobs=0, max_tokens=0)["choices"][0]
        expected = logprobs_of(plain, prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
        assert (echoed["text"], echoed["logprobs"]["token_logprobs"][0]) == ("fever", None)
        assert echoed["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)

        def prompt_tokens(messages, **fields):
            return server.post(CHAT, messages=messages, max_tokens=1, **fields)["usage"]["prompt_tokens"]

        tools = [{"type": "function", "function": {"name": "f"}}]
        assert prompt_tokens(HELLO, tools=tools, tool_choice="none", reasoning_effort="none") == prompt_tokens(HELLO)
        begun = [*HELLO, {"role": "assistant", "content": "Hi"}]
        assert prompt_tokens(begun, continue_final_message=True) == prompt_tokens(HELLO) + 2 < prompt_tokens(begun)
        assert prompt_tokens([*HELLO, {"role": "assistant", "content": None}, *HELLO]) > prompt_tokens(HELLO)

        image = {"type": "image_url", "image_url": {"url": "data:,"}}
        for fields, status, code in [
            ({"reasoning_effort": "high"}, 400, "unsupported_parameter"),
            ({"use_beam_search": True}, 400, "unsupported_parameter"),
            ({"guided_regex": "a", "ignore_eos": True}, 400, "unsupported_parameter"),
            ({"guided_regex": "a", "response_format": {"type": "json_object"}}, 400, "unsupported_parameter"),
            ({"tool_choice": "required"}, 400, "invalid_value"),
            ({"guided_regex": "("}, 400, 400),
            ({"guided_json": {"type": "array", "uniqueItems": True}}, 400, "invalid_value"),
            ({"logit_bias": {10**6: 1}}, 400, 400),
            ({"messages": [{"role": "user", "content": [image]}]}, 400, 400),
            ({"messages": [{"role": "user", "content": "a" * 200}]}, 400, "context_length_exceeded"),
            ({"max_tokens": 10**6}, 400, "context_length_exceeded"),
            ({"model": "gpt-4"}, 404, "model_not_found"),
        ]:
            assert server.post(CHAT, status, **{"messages": HELLO} | fields)["error"]["code"] == code, fields
        assert "kind=embed" in server.post("/v1/embeddings", 400, input="a")["error"]["message"]
        assert server.http.get("/v1/models").json()["data"][0]["root"] == str(tiny("llama"))


def test_embeddings_equal_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A mild fever.", "It hurts when I cough."]
    with Server(tmp_path, name) as server:
        client = server.ready().openai
        for format in ({}, {"encoding_format": "float"}):  # the client's own is base64
            vectors = [entry.embedding for entry in client.embeddings.create(model=name, input=texts, **format).data]
            np.testing.assert_allclose(vectors, SentenceTransformer(name).encode(texts), atol=1e-4)
        for fields, words in [
            ({"input": "a " * 300}, "context_length"),
            ({"input": [[1]]}, "must be text"),
            ({"dimensions": 3}, "384"),
        ]:
            assert words in json.dumps(server.post("/v1/embeddings", 400, **{"input": "a"} | fields))
        assert "/v1/embeddings" in server.post(CHAT, 400, messages=HELLO)["error"]["message"]


def test_images_come_as_data_urls_and_nothing_else_is_read(tmp_path):
    model = save_tiny_vlm(tmp_path / "model", "idefics3")
    (tmp_path / "red.png").write_bytes(picture("red"))

    def ask(url, status=200):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        return server.post(CHAT, status, messages=[{"role": "user", "content": content}], max_tokens=6)

    with Server(tmp_path, model) as server:
        server.ready()
        for file in (picture("red"), picture("blue")):
            reply = ask(f"data:image/png;base64,{base64.b64encode(file).decode()}")
            assert reply["choices"][0]["message"]["content"] == PlainVision(model).answer([file], "What?", 6)
        for url in (f"{server.url}/health", str(tmp_path / "red.png")):
            assert "not fetched" in ask(url, 400)["error"]["message"]
