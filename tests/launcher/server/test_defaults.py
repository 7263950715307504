"""What clients expect of a server when they say nothing."""

import json

import numpy as np
import pytest
import transformers

from tests.launcher.frontend.kinds.test_pooling import saved
from tests.launcher.offline.test_cuts import taught
from tests.support.servers import Server

NUMBER = {"type": "object", "properties": {"n": {"type": "boolean"}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": NUMBER, "strict": True}}]
# It shows a model nothing of its tools, so that what it has learnt holds.
TEMPLATE = "{{ bos_token }}<|user|>{{ messages[-1].content[:5] }}<|end|><|assistant|>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    replies = {
        "short": "42<|end|><|user|>And?</s>",
        "runon": "a" * 24,
        "think": "<think>Hm</think>Yes<|end|>",
        "calls": '{"name": "f", "arguments": {"n": "x"}}<|end|>',
    }
    taught(folder / "model", replies)
    shown = "{% if 'Look it' in messages[0].content or '7350419' in messages | string %}" + PROBED + "{% else %}"
    (folder / "model/chat_template.jinja").write_text(shown + TEMPLATE + "{% endif %}")
    with Server(folder, folder / "model", "--input-tokens", 600) as started:
        yield started.ready()


PROBED = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def choice(server, text, **fields):
    return server.post("/v1/chat/completions", messages=[{"role": "user", "content": text}], **fields)["choices"][0]


def test_a_chat_ends_at_its_end_of_turn_is_not_cut_at_256_and_has_its_thinking_apart(server):
    assert choice(server, "short")["message"]["content"] == "42"
    assert choice(server, "short", guided_regex="[0-9]+")["message"]["content"] == "42"
    assert len(choice(server, "runon")["message"]["content"]) > 256
    thought = choice(server, "think")["message"]
    assert (thought["content"], thought["reasoning"]) == ("Yes", "Hm")
    assert "reasoning" not in choice(server, "think", include_reasoning=False)["message"]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"tool_choice": "required", "stop": ["}"]}])
def test_a_call_to_a_strict_tool_follows_its_schema(fields, server):
    asked = {"model": "model", "messages": [{"role": "user", "content": "calls"}], "tools": TOOLS}
    reply = server.openai.chat.completions.create(**asked | fields)
    said = [chunk.choices[0].delta for chunk in reply] if "stream" in fields else [reply.choices[0].message]
    (call,) = (call for one in said for call in one.tool_calls or ())
    assert json.loads(call.function.arguments) in ({"n": True}, {"n": False})


def test_with_tools_and_a_format_the_reply_is_a_call_or_follows_the_format(server):
    fields = {"tools": TOOLS, "guided_choice": ["red", "green"]}
    assert choice(server, "short", tools=TOOLS)["message"]["content"] == "42"
    assert choice(server, "short", **fields)["message"]["content"] in ("red", "green")
    assert choice(server, "calls", **fields)["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_detection": {"max_pattern_size": 3}},
        {"logprob_token_ids": [1]},
        {"return_token_ids": True},
        {"guided_regex": "(a{1000}){1000}"},
    ],
)
def test_a_field_that_cannot_be_applied_is_refused_by_name(fields, server):
    assert server.post("/v1/completions", 400, prompt="a", **fields)["error"]["param"] in fields


def test_embeddings_take_openais_2048_inputs_and_a_matryoshka_models_dimensions(tmp_path):
    folder = saved(tmp_path / "model", transformers.AutoModel, "bert", is_matryoshka=True)
    with Server(tmp_path, folder, "--set", "kind=embed") as server:
        data = server.ready().post("/v1/embeddings", input=[str(number) for number in range(2048)])["data"]
        assert len(data) == 2048
        first = np.array(data[-1]["embedding"][:8])
        (short,) = server.post("/v1/embeddings", input="2047", dimensions=8)["data"]
        np.testing.assert_allclose(short["embedding"], first / np.linalg.norm(first), atol=1e-5)
        for fields in ({"dimensions": 9999}, {"embed_dtype": "float16"}, {"use_activation": False}):
            assert server.post("/v1/embeddings", 400, input="a", **fields)["error"]["param"] in fields
        assert "over 1025 tokens" in server.post("/v1/embeddings", 400, input="a " * 2_000_000)["error"]["message"]
