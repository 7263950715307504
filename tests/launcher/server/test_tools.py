"""Finding tool calls in a scripted reply, whole and streamed."""

import json
from dataclasses import replace

import pytest

from gpuplan.job.prompts import Prompt
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.launcher.server.openai_replies import ChatChoice
from gpuplan.launcher.server.openai_requests import ChatCompletion
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.tools import Toolbox
from tests.support.scripted import follow, processor_of

PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
ASKED = {
    "messages": [{"role": "user", "content": "Rain?"}],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}],
}
ARGUMENTS = {"zip": "10115", "days": 2}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})
XML = "<function=weather>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


def toolbox_for(tokenizer, **fields):
    return Toolbox(ChatCompletion(**ASKED | fields), tokenizer, uses_template=True)


def chunks_of(reply, stream, **fields):
    tokenizer = byte_tokenizer()
    processor = processor_of(tokenizer)
    request = replace(processor.request(0, Prompt((5,), 400), b"", 0), stream=stream)
    outputs, _ = follow(request, tokenizer, tokenizer.encode(reply, add_special_tokens=False))
    return list(
        filter(
            None, map(ChatChoice(PreparedRequest(request, processor), toolbox_for(tokenizer, **fields)).take, outputs)
        )
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "content", "num_calls"),
    [
        (CALL, "", 1),
        (CALL.replace('"arguments"', '"parameters"'), "", 1),
        (f"One moment.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "One moment.", 2),
        (f"Here:\n```json\n{CALL}\n```", "Here:", 1),
        (f"<tool_call>\n{XML}\n</tool_call>", "", 1),
        ('If a < b, write {"name": "Ann"} there.', None, 0),
        (CALL.replace("weather", "other"), None, 0),
        (CALL[:-2], None, 0),
    ],
)
def test_calls_are_found_and_other_text_is_kept_whole(reply, content, num_calls, stream):
    chunks = chunks_of(reply, stream)
    said = [chunk["delta" if stream else "message"] for chunk in chunks]
    assert "".join(one["content"] or "" for one in said) == (reply if content is None else content)
    calls = [call["function"] for one in said for call in one.get("tool_calls", ())]
    assert calls == [{"name": "weather", "arguments": json.dumps(ARGUMENTS)}] * num_calls
    assert chunks[-1]["finish_reason"] == ("tool_calls" if num_calls else "stop")


def test_plain_words_still_stream_and_one_call_can_be_asked_for():
    assert [chunk["delta"]["content"] for chunk in chunks_of("No.", stream=True)] == ["N", "o", ".", ""]
    (chunk,) = chunks_of(CALL + CALL, stream=False, parallel_tool_calls=False)
    assert len(chunk["message"]["tool_calls"]) == 1


@pytest.mark.parametrize(
    ("written", "is_native"),
    [("<call>{{ c.function | tojson }}</call>", True), ("{{ c.function.name }}({{ c.function.arguments }})", False)],
)
def test_a_template_shows_the_tools_only_if_its_calls_can_be_read(written, is_native):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        + written
        + "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    toolbox = toolbox_for(tokenizer)
    assert bool(toolbox.template_arguments) == is_native
    assert ("weather" in json.dumps(toolbox.messages(ASKED["messages"]))) != is_native
