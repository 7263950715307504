"""The bodies of OpenAI's requests, with vLLM's further fields. One that changes the answer is honoured or refused."""

import inspect
import re
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from gpuplan.errors import first_line
from gpuplan.job.decoding.grammar import regex_grammar
from gpuplan.job.decoding.reasoning import find_reasoning_format
from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.job.spec.base_model import listed
from gpuplan.job.spec.schema import JsonSchema, as_json_schema, json_grammar
from gpuplan.launcher.frontend.api_errors import ApiError, Body, FieldError, unsupported
from gpuplan.launcher.frontend.generation_params import GenerationParams

MAX_TOP_LOGPROBS = 20
# Each with the values at which it changes nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("functions", "bad_words", "documents"), ([],)),
    **dict.fromkeys(("best_of", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("chat_template", "logits_processors", "structural_tag"), ()),
    **dict.fromkeys(("guided_whitespace_pattern", "grammar", "json_schema", "thinking_token_budget"), ()),
    **dict.fromkeys(("audio", "web_search_options", "reasoning", "mm_processor_kwargs"), ({},)),
    **dict.fromkeys(("repetition_detection", "logprob_token_ids"), ([], {})),
    "return_token_ids": (False,),
    "skip_special_tokens": (True,),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
}
Token = Annotated[StrictInt, Field(ge=0)]
Tokens = Annotated[list[Token], Field(min_length=1)]
Stops = Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=16)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Biases = Annotated[dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]], Field(max_length=300)]


class StreamOptions(Body):
    include_usage: bool | None = None


class NamedSchema(Body):
    content: JsonSchema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class SamplingFields(Body):
    """What completions and chats have in common."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    stop: Annotated[Stops, BeforeValidator(listed)] | None = None
    stop_token_ids: list[Token] | None = Field(None, max_length=300)
    ignore_eos: bool | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int | None = Field(None, ge=1, le=128)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: JsonSchema | str | None = None
    guided_choice: list[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None

    @property
    def job_keys(self) -> dict[str, Any]:
        """Those of its fields that are given, and that a job has too."""
        keys = self.model_dump(include={"repetition_penalty", "seed"}) | {
            "temperature": 0.0 if self.top_p == 0 else self.temperature,  # only the likeliest token is left
            "top_p": self.top_p or None,
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "top_k": self.top_k and max(0, self.top_k),
            "stop": None if self.stop is None else tuple(filter(None, self.stop)),
        }
        return {key: value for key, value in keys.items() if value is not None}

    @property
    def num_top_logprobs(self) -> int | None:
        raise NotImplementedError

    def params(self, defaults: GenerationParams) -> GenerationParams:
        sampling = self.model_dump(include={"presence_penalty", "frequency_penalty", "min_p"}, exclude_none=True)
        grammar, schema = self._format()
        return replace(
            defaults,
            **self.job_keys,
            **sampling,
            stream=bool(self.stream),
            logit_bias=self.logit_bias or {},
            grammar=grammar,
            schema=schema,
            top_logprobs=self.num_top_logprobs,
            min_tokens=self.min_tokens or 0,
            ignore_eos=bool(self.ignore_eos),
            stop_token_ids=tuple(self.stop_token_ids or ()),
        )

    @cached_property
    def response_schema(self) -> JsonSchema | None:
        """The schema that `response_format` gives."""
        if self.response_format is None or self.response_format.type != "json_schema":
            return None
        if self.response_format.json_schema is None:
            raise FieldError("response_format", "`response_format` needs a `json_schema`, which holds a `schema`.")
        return checked_schema(self.response_format.json_schema.content, "response_format")

    def _format(self) -> tuple[str, JsonSchema | None]:
        """llguidance's grammar for the format that one of the fields asks for, if any does; and its schema."""
        asked = [(f"guided_{kind}", kind, getattr(self, f"guided_{kind}")) for kind in _FORMATS]
        asked += [("structured_outputs", kind, value) for kind, value in (self.structured_outputs or {}).items()]
        if self.response_format and self.response_format.type != "text":
            asked.append(("response_format", "json", self.response_schema or _ANY_OBJECT))
        asked = [(field, kind, value) for field, kind, value in asked if value is not None and value is not False]
        if len(asked) > 1:
            raise unsupported(asked[1][0], f"cannot go with `{asked[0][0]}`. Ask for one format")
        if not asked:
            return "", None
        field, kind, value = asked[0]
        if kind == "json" or (kind, value) == ("json_object", True):
            schema = checked_schema(_ANY_OBJECT if value is True else value, field)
            return json_grammar(schema), schema
        try:
            return _grammar_of(field, kind, value), None
        except ValueError as error:
            raise FieldError(field, f"`{field}`: {error}.") from None


class Completion(SamplingFields):
    prompt: str | Tokens | Annotated[list[str | Tokens], Field(min_length=1)]
    max_tokens: int | None = Field(None, ge=0)  # 0 with `echo` only scores the prompt
    logprobs: NumLogprobs | Literal[False] | None = Field(None, union_mode="smart")
    echo: bool | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    @property
    def num_top_logprobs(self) -> int | None:
        return None if self.logprobs is False else self.logprobs


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class ChatCompletion(SamplingFields):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=1000)
    chat_template_kwargs: dict[str, bool | int | str] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z]{1,12}$")
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    tools: list[Tool] | None = Field(None, max_length=256)
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    def check_fields(self) -> None:
        self.refuse_unsupported(UNSUPPORTED | {"echo": (False,), "add_special_tokens": (False,)})

    def template_arguments(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """What the request has for the chat template. Raises `ApiError` for what that would not apply."""
        own = self.chat_template_kwargs or {}
        if reserved := own.keys() & inspect.signature(tokenizer.apply_chat_template).parameters:
            raise ApiError(400, f"`{min(reserved)}` is an argument of transformers, not of the template. Leave it out.")
        continues = bool(self.continue_final_message)
        if continues and self.messages[-1].get("role") != "assistant":
            raise FieldError("continue_final_message", "only an assistant's message can be continued.")
        opens_a_turn = not continues and self.add_generation_prompt is not False
        arguments: dict[str, Any] = {"add_generation_prompt": opens_a_turn, "continue_final_message": continues}
        effort, template = self.reasoning_effort, str(tokenizer.chat_template)
        if effort == "none" and "enable_thinking" in template:
            arguments["enable_thinking"] = False
        elif effort and "reasoning_effort" in template:
            arguments["reasoning_effort"] = effort
        elif effort and (effort != "none" or find_reasoning_format(tokenizer)):
            raise unsupported("reasoning_effort", f"is `{effort}`, which this model's chat template has no setting for")
        return arguments | own

    @property
    def num_top_logprobs(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None


class Embeddings(Body):
    model: str | None = None
    input: str | Annotated[list[Any], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)

    def check_fields(self) -> None:
        own: dict[str, tuple[object, ...]] = dict.fromkeys(
            ("normalize", "use_activation", "messages", "input_type"), ()
        )
        own |= {"add_special_tokens": (True,), "embed_dtype": ("float32",), "endianness": ("native", "little")}
        self.refuse_unsupported(UNSUPPORTED | own)

    @property
    def texts(self) -> list[str]:
        texts = listed(self.input)
        if not all(isinstance(text, str) for text in texts):
            cure = "In LangChain, pass check_embedding_ctx_length=False"
            raise unsupported("input", f"must be text, since clients send the tokens of OpenAI's tokenizer. {cure}")
        return list(texts)


_FORMATS = ("json", "choice", "regex", "grammar")
_ANY_OBJECT = {"type": "object"}


def checked_schema(given: Any, field: str) -> JsonSchema:
    try:
        return as_json_schema(given)
    except ValueError as error:
        raise FieldError(field, f"`{field}`: {error}") from None


def _grammar_of(field: str, kind: str, value: Any) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    match kind, value:
        case "choice", [str(), *_] if all(isinstance(choice, str) and choice for choice in value):
            return regex_grammar("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", one) for one in value))
        case "regex", str():
            return regex_grammar(value)
        case "grammar", str():
            try:
                return any_to_lark(value)
            except Exception as error:  # its GBNF converter raises plain exceptions
                raise FieldError(field, f"`{field}` is not a grammar: {first_line(error)}") from None
    raise FieldError(field, f"`{field}` takes `json`, `regex`, `grammar`, or a list of strings as `choice`.")
