"""One task's keys: what is asked of every row, and of which model. docs/jobs.md describes each."""

import re
import warnings
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from gpuplan.job.spec.base_model import JobSection, Names, Text
from gpuplan.job.spec.fields import MAX_OPTIONS, AnswerField, format_request, parse_field
from gpuplan.job.spec.schema import as_json_schema, schema_request
from gpuplan.job.spec.template import Template
from gpuplan.job.spec.where import Test

# pydantic keeps a deprecated method of that name.
warnings.filterwarnings("ignore", 'Field name "schema"', UserWarning)

# The registry of kinds: each has a file of its name in launcher/frontend/kinds/. `auto` takes the first that suits.
Kind = Literal["auto", "transcribe", "tag", "rerank", "regress", "classify", "embed", "score", "generate"]
DEFAULT_NEW_TOKENS = 256
ROW_MESSAGES = "messages"  # the role of the turn that stands for a row's own turns

GENERATION_KEYS = (
    "fields",
    "schema",
    "images",
    "image_args",
    "n",
    "compare",
    "max_new_tokens",
    "thinking_budget",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "stop",
)
ROUTING_KEYS = ("where", "otherwise", "compare")  # they say which cells are asked about, and change no answer
SIDES = ("A", "B")  # what the prompt of a comparison calls its two columns
VERDICT = "winner"  # the field in which it answers
_LABEL = re.compile(r"\{(label)?\}")
MODEL_KEYS = ("model", "adapter", "revision", "trust_remote_code", "dtype", "quantize")


class Message(JobSection):
    """One turn of `messages`."""

    role: Literal["system", "user", "assistant"]
    content: Text


class Turn(NamedTuple):
    """One turn of a prompt."""

    role: str
    content: Template
    extra_cell: str | None = None  # the cell that holds its other keys, such as `tool_calls`, as JSON


Messages = Annotated[
    Annotated[tuple[Message, ...], Tag("(turns)")] | Annotated[Text, Tag("(column)")],
    Discriminator(lambda value: "(turns)" if isinstance(value, list | tuple) else "(column)"),
]


class Task(JobSection):
    """A prompt and its sampling settings, applied to every row. The model's own sampling defaults play no part."""

    prompt: Text | None = Field(default=None, description="The user's turn. {name} is a column.")
    system: str | None = Field(default=None, description="A system message.")
    messages: Messages = Field(default=(), description='Whole turns, for few-shot; or "{column}", for each row\'s own.')
    chat: bool | None = Field(default=None, description="Apply the chat template. By default, if the model has one.")
    template_args: dict[str, Any] = Field(default_factory=dict, description="Arguments for the chat template.")
    raw: bool = Field(default=False, description="The prompts are already formatted, so nothing is added.")
    too_long: Literal["error", "truncate", "chunk"] = Field(
        default="error", description="What a prompt beyond the context gets."
    )
    fields: dict[str, Any] = Field(default_factory=dict, description="Scores, choices and numbers, a column each.")
    output: Text = Field(default="result", description="The answer's column.")
    n: int = Field(default=1, ge=1, le=1000, description="Samples a row.")
    max_new_tokens: int = Field(default=DEFAULT_NEW_TOKENS, ge=1, le=10_000_000, description="The longest answer.")
    thinking_budget: int | None = Field(default=None, ge=0, le=10_000_000, description="The most tokens of thinking.")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Sample from the likeliest tokens that hold this much.")
    top_k: int = Field(default=0, ge=0, le=2**31, description="Sample from so many tokens. 0 is all.")
    repetition_penalty: float = Field(default=1.0, gt=0, description="As in transformers. 1 is none.")
    stop: Names = Field(default=(), description="The answer ends before the first of these strings.")
    seed: int | None = Field(default=None, description="For sampling. By default, drawn once for an output.")
    kind: Kind = Field(default="auto", description="What the model does. `auto` goes by its head and files.")
    pair: Text | None = Field(
        default=None, description="A second template: a reranker's document, or the text to score."
    )
    schema: dict[str, Any] | None = Field(
        # type: ignore[assignment]
        default=None,
        description="A JSON Schema that each answer is held to, or its file's path.",
    )
    images: Names = Field(default=(), description="The columns that hold images or their paths.")
    image_args: dict[str, Any] = Field(default_factory=dict, description="Arguments for the image processor.")
    prompt_name: Text | None = Field(
        default=None, description="One of an embedding model's own prompts, such as `query`."
    )
    dimensions: int | None = Field(
        default=None, ge=1, description="Keep a vector's first numbers, and normalise again."
    )
    labels: Names = Field(default=(), description="To choose among, with an entailment model or a CLIP-like one.")
    hypothesis: Text | None = Field(default=None, description="The sentence that each label is put in, at {label}.")
    audio: Text | None = Field(default=None, description="The column that holds recordings or their paths.")
    language: Text | None = Field(
        default=None, description="That Whisper is to hear, such as `en`. By default, detected."
    )
    where: dict[Text, Any] = Field(default_factory=dict, description='Run only on such rows, as in `prob: "< 0.9"`.')
    otherwise: Text | None = Field(default=None, description="The earlier task whose answers the other rows take.")
    compare: Names = Field(default=(), description="Two columns, judged as {A} and {B} in both orders.")

    @field_validator("where")
    @classmethod
    def _check_tests(cls, tests: dict[str, Any]) -> dict[str, Any]:
        for name, test in tests.items():
            try:
                Test.parse(test)
            except ValueError as error:
                raise ValueError(f"for `{name}`, {error}") from None
        return tests

    @field_validator("compare")
    @classmethod
    def _check_compared(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if names and not (len(names) == len(set(names)) == len(SIDES) and "tie" not in names):
            raise ValueError("name two different columns, as in `compare: [first, second]`. Neither may be `tie`.")
        return names

    @field_validator("chat", mode="before")
    @classmethod
    def _auto_is_none(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @field_validator("template_args")
    @classmethod
    def _type_template_args(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn text into booleans and integers: no schema does, and to a template the word "false" is true."""
        return {name: _scalar(value) for name, value in arguments.items()}

    @field_validator("image_args")
    @classmethod
    def _type_image_args(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: cls._type_image_args(value) if isinstance(value, dict) else _scalar(value)
            for name, value in arguments.items()
        }

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, kind in fields.items():
            parse_field(name, kind)
        return fields

    @field_validator("schema", mode="before")
    @classmethod
    def _as_json_schema(cls, schema: Any) -> Any:
        return schema if schema is None else as_json_schema(schema)

    @field_validator("messages")
    @classmethod
    def _check_messages_column(cls, messages: Any) -> Any:
        if isinstance(messages, str) and Template.parse(messages.strip()).texts != ("", ""):
            raise ValueError('give a list of turns, or one column in braces, as in `messages: "{messages}"`.')
        return messages

    @field_validator("images")
    @classmethod
    def _without_braces(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_bare, names))

    @field_validator("audio")
    @classmethod
    def _audio_without_braces(cls, name: str | None) -> str | None:
        return name and _bare(name)

    @field_validator("labels", mode="before")
    @classmethod
    def _spell_numbers(cls, labels: object) -> object:
        """A label such as 2020 is a word too."""
        return [str(label) if type(label) is int else label for label in labels] if isinstance(labels, list) else labels

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if labels and not 2 <= len(labels) == len(set(labels)) <= MAX_OPTIONS:
            raise ValueError(f"list 2 to {MAX_OPTIONS} different labels, as in `labels: [sport, politics]`.")
        return labels

    @field_validator("hypothesis")
    @classmethod
    def _check_hypothesis(cls, sentence: str | None) -> str | None:
        if sentence and not _LABEL.search(sentence):
            raise ValueError('say where the label goes, as in "This text is about {label}."')
        return sentence

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        return self.checked()

    def checked(self) -> Self:
        """Return this task, or raise `ValueError` if its keys contradict each other."""
        if self.raw and (self.system or self.chat or self.messages):
            raise ValueError("`raw` sends the prompt as it is, so `system`, `messages` and `chat` cannot go with it.")
        if self.fields and self.schema is not None:
            raise ValueError("`fields` and `schema` each fix the answer's format. Keep one.")
        if self.too_long == "chunk" and self.compare:
            raise ValueError("`compare` needs both texts whole, so `too_long: chunk` cannot go with it.")
        if self.images and (self.raw or self.chat is False):
            raise ValueError(
                "`images` are placed by the chat template, so `raw` and `chat: false` cannot go with them."
            )
        ends_on_an_answer = self.turns and self.turns[-1].role not in ("user", ROW_MESSAGES)
        if self.messages and ends_on_an_answer and self.generates:
            raise ValueError("the last of `messages` must be the user's, for the model to answer.")
        return self

    def with_verdict(self) -> Self:
        """A comparison with the field that it answers in. Raises `ValueError` if its other keys do not suit."""
        if not self.compare:
            return self
        if not set(SIDES) <= set(self.columns):
            raise ValueError("with `compare`, the prompt must name {A} and {B}, as in `A: {A}` and `B: {B}`.")
        if self.n > 1 or self.schema is not None or VERDICT in self.fields:
            raise ValueError(f"`compare` weighs the field `{VERDICT}` itself. Leave out `n`, `schema` and that field.")
        return self.model_copy(update={"fields": self.fields | {VERDICT: list(SIDES)}})

    def hypotheses(self, usual: str) -> list[str]:
        """A sentence for each label."""
        before, *after = _LABEL.split(self.hypothesis or usual)[::2]
        return [label.join([before, *after]) for label in self.labels]

    @property
    def media_columns(self) -> tuple[str, ...]:
        return (*self.images, *filter(None, [self.audio]))

    def source_of(self, name: str) -> str:
        """The column that a name in the prompt stands for, in a comparison's first order."""
        return dict(zip(SIDES, self.compare, strict=False)).get(name, name)

    @property
    def source_columns(self) -> tuple[str, ...]:
        """Every column that the task reads: for its prompt, as images, or to test."""
        return tuple(dict.fromkeys([*map(self.source_of, self.columns), *self.media_columns, *self.where]))

    @property
    def generates(self) -> bool:
        """True if it writes text, or may yet be found to."""
        return self.kind in ("auto", "generate")

    @property
    def answer_fields(self) -> tuple[AnswerField, ...]:
        return tuple(parse_field(name, kind) for name, kind in self.fields.items())

    @property
    def format_request(self) -> Template | None:
        """The paragraph that asks for the `fields` or the `schema`."""
        if self.raw:
            return None
        if self.schema is not None:
            return Template.literal(schema_request(self.schema))
        return format_request(self.answer_fields) if self.fields else None

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The prompt's turns. The last asks for the answer's format, unless it is the row's own."""
        if isinstance(self.messages, str):
            middle = [(ROW_MESSAGES, self.messages.strip())]
        else:
            middle = [(message.role, message.content) for message in self.messages]
        texts = [("system", self.system), *middle, ("user", self.prompt)]
        turns = [Turn(role, Template.parse(text)) for role, text in texts if text]
        if turns and turns[-1].role != ROW_MESSAGES and (request := self.format_request):
            turns[-1] = Turn(turns[-1].role, turns[-1].content.followed_by(request))
        return tuple(turns)

    @property
    def templates(self) -> tuple[Template, ...]:
        """Every text of the task that may name a column, in the order in which the model reads them."""
        pair = [Template.parse(self.pair)] if self.pair else []
        choices = (template for field in self.answer_fields for template in field.templates)
        return (*(turn.content for turn in self.turns), *pair, *choices)

    @property
    def prompt_sources(self) -> list[str]:
        """The texts of its turns and its `pair`, as they were written."""
        turns = [self.messages] if isinstance(self.messages, str) else [one.content for one in self.messages]
        return list(filter(None, (self.system, *turns, self.prompt, self.pair)))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns whose text the task uses, in order of first use."""
        return tuple(dict.fromkeys(column for template in self.templates for column in template.columns))

    @property
    def messages_column(self) -> str | None:
        """The column that holds each row's own turns, if there is one."""
        return Template.parse(self.messages).columns[0] if isinstance(self.messages, str) else None

    @property
    def reads_a_batch_file(self) -> bool:
        """True if each row is a request in OpenAI's batch format, with settings beside its messages."""
        return self.generates and self.messages_column == "body.messages"

    @property
    def fixed_prefix_length(self) -> int:
        """How many characters of the turns come before the first cell."""
        length = 0
        for turn in self.turns:
            length += len(turn.content.texts[0])
            if turn.content.columns:
                break
        return length


class ModelTask(Task):
    """A task with its model: an entry under `tasks`, or the job itself."""

    model: str = Field(default="", description="A Hub id, or a folder.")  # a job of metrics alone has none
    adapter: Text | None = Field(default=None, description="A PEFT adapter, as a Hub id or a folder.")
    revision: Text = Field(default="main", description="A branch, tag or commit.")
    trust_remote_code: bool = Field(default=False, description="Run the Python code that comes with the model.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="`auto` is what the device does natively."
    )
    quantize: Literal["auto", "never", "int8", "nf4"] = Field(
        default="auto", description="`auto`: only if nothing else fits."
    )

    @property
    def model_keys(self) -> tuple[object, ...]:
        """Tasks that agree in these can share one load of their model."""
        return tuple(getattr(self, key) for key in MODEL_KEYS)


def _bare(name: str) -> str:
    return name[1:-1] if re.fullmatch(r"\{.+\}", name) else name


def _scalar(value: object) -> object:
    """Convert text that spells an integer or a boolean. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return int(value)
    return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value)
