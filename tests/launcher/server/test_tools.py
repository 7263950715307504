"""Finding tool calls in a scripted reply, whole and streamed."""

import json
from dataclasses import replace

import pytest

from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.launcher.frontend.openai_requests import ChatCompletion
from gpuplan.launcher.server.openai_replies import ChatChoice
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.tools import Toolbox
from tests.launcher.engine.decoding.test_thinking import HARMONY, HARMONY_TEMPLATE
from tests.support.scripted import follow, processor_of
from tests.support.tokenizers import with_marks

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


def chunks_of(reply, stream, tokenizer=None, **fields):
    tokenizer = tokenizer or byte_tokenizer()
    processor = processor_of(tokenizer)
    request = replace(processor.request(0, Prompt((5,), 600), b"", 0), stream=stream)
    outputs, _ = follow(request, tokenizer, tokenizer.encode(reply, add_special_tokens=False))
    body = ChatCompletion(**ASKED | fields, stream=stream)
    choice = ChatChoice(PreparedRequest(request, processor), toolbox_for(tokenizer, **fields), body)
    return list(filter(None, map(choice.take, outputs)))


def said_in(reply, stream=False, tokenizer=None, **fields):
    """The reply's words, and its calls' arguments."""
    said = [chunk["delta" if stream else "message"] for chunk in chunks_of(reply, stream, tokenizer, **fields)]
    calls = [json.loads(call["function"]["arguments"]) for one in said for call in one.get("tool_calls", ())]
    return "".join(one["content"] or "" for one in said), calls


def template_that_writes(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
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
        (f"I will not. A call would be {CALL}, if you want one.", None, 0),
        (json.dumps({"name": "weather", "arguments": json.dumps(ARGUMENTS)}), "", 1),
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
    tokenizer.chat_template = template_that_writes(written)
    toolbox = toolbox_for(tokenizer)
    assert bool(toolbox.template_arguments) == is_native
    assert ("weather" in json.dumps(toolbox.messages(ASKED["messages"]))) != is_native


def test_where_the_template_has_a_tag_json_without_it_is_no_call():
    tokenizer = with_marks((), False, template_that_writes("<tool_call>{{ c.function | tojson }}</tool_call>"))
    assert said_in(f"It would be: {CALL}", tokenizer=tokenizer) == (f"It would be: {CALL}", [])
    assert said_in('<tool_call>{"name": "weather"}</tool_call> Wait.', tokenizer=tokenizer) == ("Wait.", [{}])


JSON = json.dumps(ARGUMENTS)
BEGIN, SEPARATOR, END = (f"<\uff5ctool\u2581{name}\uff5c>" for name in ("call\u2581begin", "sep", "call\u2581end"))
DSML = "\uff5cDSML\uff5c"
FAMILIES = {
    "Mistral": f"[TOOL_CALLS][{CALL}, {CALL}]",
    "Mistral Small": f"[TOOL_CALLS]weather[CALL_ID]abc[ARGS]{JSON}[TOOL_CALLS]weather[ARGS]{JSON}",
    "GLM": 2 * "<tool_call>weather\n<arg_key>zip</arg_key>\n<arg_value>10115</arg_value>\n"
    "<arg_key>days</arg_key><arg_value>2</arg_value>\n</tool_call>\n",
    "DeepSeek V3": 2 * f"{BEGIN}function{SEPARATOR}weather\n```json\n{JSON}\n```{END}",
    "DeepSeek V3.1": 2 * f"{BEGIN}weather{SEPARATOR}{JSON}{END}",
    "DeepSeek V3.2": 2
    * f'<{DSML}invoke name="weather"><{DSML}parameter name="zip" string="true">10115</{DSML}parameter>'
    f'<{DSML}parameter name="days" string="false">2</{DSML}parameter></{DSML}invoke>',
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_own_calls_are_read(family, stream):
    tokenizer = with_marks(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", BEGIN, SEPARATOR, END], special=True)
    assert said_in(f"One moment.\n{FAMILIES[family]}", stream, tokenizer) == ("One moment.", [ARGUMENTS] * 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "header",
    ["<|channel|>commentary to=functions.weather <|constrain|>json", " to=functions.weather<|channel|>commentary json"],
)
def test_a_gpt_oss_message_with_a_recipient_is_a_call_and_not_thinking(header, stream):
    reply = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{header}<|message|>{JSON}"
    tokenizer = with_marks(HARMONY, True, HARMONY_TEMPLATE)
    assert said_in(reply, stream, tokenizer) == ("", [ARGUMENTS])
    said = chunks_of(reply, stream, tokenizer)[0]["delta" if stream else "message"]
    assert said["reasoning"] == said["reasoning_content"] == "Hm."


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "null", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"enum": ["None", "Some"]}, "None", "None"),
        ({"$ref": "#/$defs/level"}, "2", "2"),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "2", 2),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": ["boolean", "null"]}, "True", True),
        ({"type": "string"}, "[1]", "[1]"),
    ],
)
def test_a_bare_argument_gets_the_type_of_its_schema_even_if_it_is_left_open(schema, written, expected):
    definitions = {"level": {"enum": ["1", "2"]}, "count": {"type": "integer"}}
    parameters = {"type": "object", "properties": {"a": schema, "b": schema}, "$defs": definitions}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n<parameter=b>\n{written}\n</function>\n</tool_call>"
    assert said_in(reply, tools=tools) == ("", [{"a": expected, "b": expected}])
