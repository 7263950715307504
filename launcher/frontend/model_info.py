"""A job's model as the supervisor knows it, with no weights: its files, its shape, and the kind of job that it runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, cast

from gpuplan.errors import BadInput
from gpuplan.job.end_tokens import end_tokens
from gpuplan.job.images import ImageSource, as_png
from gpuplan.job.inputs import RowInput
from gpuplan.job.prompts import Prompter
from gpuplan.job.row_prompts import RowPrompts
from gpuplan.job.task import GENERATION_KEYS, POOLING_KINDS, Kind, ModelTask, Task
from gpuplan.job.tokenizer import load_tokenizer
from gpuplan.job.vision import ImageTokenizer, PromptImages, load_processor
from gpuplan.launcher.frontend.batch_file import BatchFileProcessor
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.generation_settings import read_generation_settings
from gpuplan.launcher.frontend.pooling import pooling_processor
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.frontend.scoring import ScoreProcessor
from gpuplan.launcher.imports import import_transformers
from gpuplan.planner.model.checkpoint import Checkpoint, find_model
from gpuplan.planner.model.sentence_modules import scores_by_modules, stated_kind
from gpuplan.planner.model.spec import ModelShape

Head = Literal["language", "classifier", "none"]  # with which a model is loaded
_OLD_ACTIVATION_KEY = "sbert_ce_default_activation_function"
_SAME_AS_THEIR_CODE = ("eurobert", "falcon", "nomic_bert", "phi3")  # transformers' class was ported from it
SAMPLE_IMAGE_SIZE = (1024, 1024)
AnyTask = TypeVar("AnyTask", bound=ModelTask)


def find_task_model(task: ModelTask, revision: str | None = None) -> Checkpoint:
    return find_model(task.model, revision or task.revision, task.trust_remote_code, task.adapter)


def kind_of(task: Task, checkpoint: Checkpoint) -> Kind:
    """The task's kind. For `auto`, it is what the model's head and files say."""
    config = checkpoint.json("config.json")
    has_classifier = _has_head(checkpoint, "ForSequenceClassification")
    has_one_output = has_classifier and (len(config.get("id2label") or ()) or config.get("num_labels")) == 1
    if task.kind != "auto":
        return "regress" if task.kind == "classify" and has_one_output else task.kind
    if has_one_output:
        return "rerank" if task.pair and _is_reranker(checkpoint) else "regress"
    if has_classifier:
        return "classify"
    stated = stated_kind(checkpoint)
    can_write = _has_head(checkpoint, "ForCausalLM", "ForConditionalGeneration")
    if can_write and (task.model_fields_set & set(GENERATION_KEYS) or (stated == "rerank" and not task.pair)):
        return "generate"
    return cast(Kind, stated or "generate")


def _is_reranker(checkpoint: Checkpoint) -> bool:
    """Whether a head with one output, which is given a pair, is a reranker's and not a reward's or a regression's."""
    config = checkpoint.json("config.json")
    name = checkpoint.name.rstrip("/").rpartition("/")[2].lower()
    is_saved_as_one = stated_kind(checkpoint) or config.keys() & {"sentence_transformers", _OLD_ACTIVATION_KEY}
    if is_saved_as_one or "rank" in name:
        return True
    return not (checkpoint.chat_template or config.get("problem_type") == "regression" or "reward" in name)


def check_own_code(task: ModelTask, kind: Kind, checkpoint: Checkpoint) -> None:
    """Refuse an encoder that brings its own code under a stock model's name, until the job says which is to run.

    transformers would run the stock class, and the vectors or scores would look right.
    """
    config = checkpoint.json("config.json")
    is_decided = "trust_remote_code" in task.model_fields_set or config.get("model_type") in _SAME_AS_THEIR_CODE
    if kind not in POOLING_KINDS or is_decided:
        return
    auto_class = {"none": "AutoModel", "classifier": "AutoModelForSequenceClassification"}.get(
        head_for(kind, checkpoint), "AutoModelForCausalLM"
    )
    if own_class := (config.get("auto_map") or {}).get(auto_class):
        raise BadInput(
            f"{checkpoint.name} brings its own code ({own_class}), and a stock class may give other results. Read that "
            "code and set `trust_remote_code: true`; or set `trust_remote_code: false` to run transformers' own."
        )


def as_its_kind(task: AnyTask, checkpoint: Checkpoint, name: str = "") -> AnyTask:
    """The task with its kind settled. Raises `BadInput` if its keys do not suit that."""
    kind = kind_of(task, checkpoint)
    check_own_code(task, kind, checkpoint)
    try:
        return task.as_kind(kind)
    except ValueError as error:
        where = f"in the task `{name}`, " if name else ""
        why = f" That is the kind of {checkpoint.name}; `kind` names another." if task.kind == "auto" else ""
        raise BadInput(f"{where}{error}{why}") from None


def head_for(kind: Kind, checkpoint: Checkpoint) -> Head:
    if kind == "embed" or (kind == "rerank" and scores_by_modules(checkpoint)):
        return "none"
    if kind not in POOLING_KINDS or (kind == "rerank" and _has_head(checkpoint, "ForCausalLM")):
        return "language"
    if not _has_head(checkpoint, "ForSequenceClassification"):
        cure = "To have a language model choose a label, use `fields`, as in `fields: {label: [good, bad]}`."
        raise BadInput(f"{checkpoint.name} has no classification head, so it cannot {kind}. {cure}")
    return "classifier"


def _has_head(checkpoint: Checkpoint, *endings: str) -> bool:
    return any(str(name).endswith(endings) for name in checkpoint.json("config.json").get("architectures") or ())


@dataclass
class ModelInfo:
    """A model's files, shape and tokenizer."""

    checkpoint: Checkpoint
    shape: ModelShape
    thinks: bool = False  # it has been seen to, though its files do not say that it does

    @classmethod
    def of(cls, task: ModelTask) -> "ModelInfo":
        checkpoint = find_task_model(task)
        kind = kind_of(task, checkpoint)
        check_own_code(task, kind, checkpoint)
        return cls.with_head(checkpoint, head_for(kind, checkpoint))

    @classmethod
    def with_head(cls, checkpoint: Checkpoint, head: Head) -> "ModelInfo":
        import_transformers()
        from gpuplan.planner.model.encoder import read_encoder_shape
        from gpuplan.planner.model.introspect import read_shape

        shape = read_shape(checkpoint) if head == "language" else read_encoder_shape(checkpoint, head == "classifier")
        return cls(checkpoint, shape)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, with the chat template from wherever the adapter, or else the model, keeps one."""
        checkpoint = self.checkpoint
        tokenizer = load_tokenizer(checkpoint.tokenizer_folder, checkpoint.trust_remote_code)
        for source in filter(None, (checkpoint.adapter, checkpoint)):
            is_tokenizers = source.folder == checkpoint.tokenizer_folder
            if template := (is_tokenizers and tokenizer.chat_template) or source.chat_template:
                tokenizer.chat_template = template
                break
        return tokenizer

    def processor_for(
        self, task: Task, date: datetime | None = None, extras: Sequence[str] = (), given_keys: Collection[str] = ()
    ) -> Processor:
        """The processor for a task whose kind is settled. `extras` are what its answers are to hold besides.

        `given_keys` are those that the user has set, on the task or on its job.
        """
        if task.generates:
            make = partial(self.processor, date=date, extras=extras, given_keys=given_keys)
            return BatchFileProcessor(make(task), make) if task.reads_a_batch_file else make(task)

        def row_prompts(task: Task, context_tokens: int | None) -> RowPrompts:
            return RowPrompts(self._prompter(task, context_tokens, (), date), self._get_image_tokenizer)

        if task.kind == "score":
            return ScoreProcessor(task, self.tokenizer, self.shape, row_prompts)
        return pooling_processor(task, self.checkpoint, self.tokenizer, self.shape, row_prompts, extras)

    def processor(
        self, task: Task, date: datetime | None = None, extras: Sequence[str] = (), given_keys: Collection[str] = ()
    ) -> GenerateProcessor:
        """The processor for a task that generates. `date` is what the chat template takes for today."""
        self.check_generates()
        shape, checkpoint, tokenizer = self.shape, self.checkpoint, self.tokenizer
        config = checkpoint.json("config.json")
        configs = (checkpoint.json("generation_config.json"), config, config.get("text_config") or {})
        settings = read_generation_settings(checkpoint, shape, end_tokens(tokenizer, configs, template=None))
        prompter = self._prompter(task, shape.context_tokens, settings.forced_start, date)
        return GenerateProcessor(
            RowPrompts(prompter, self._get_image_tokenizer),
            ends=end_tokens(tokenizer, configs, prompter.template),
            settings=settings,
            image_token=shape.tower.image_token if shape.tower else -1,
            extras=extras,
            given_keys=given_keys,
        )

    def sample_image(self, arguments: Mapping[str, Any]) -> tuple[int, PromptImages]:
        """The tokens and pixels of a prompt with one large image, to plan with where there is no table."""
        from PIL import Image

        task = Task.model_construct(prompt="{text}", images=("image",), image_args=dict(arguments), max_new_tokens=1)
        rows = RowPrompts(self._prompter(task, None, (), None), self._get_image_tokenizer)
        prompt = rows.prompt(RowInput({"text": "?"}, (ImageSource(as_png(Image.new("L", SAMPLE_IMAGE_SIZE))),)))
        assert prompt.images is not None
        return len(prompt.tokens), prompt.images

    def check_generates(self) -> None:
        if self.shape.encoder_only:
            does = "classifies" if self.shape.classifies else "embeds"
            raise BadInput(f"{self.checkpoint.name} {does} texts, and does not generate text. Use `gpuplan run`.")

    def _prompter(
        self, task: Task, context_tokens: int | None, forced_start: tuple[int, ...], date: datetime | None
    ) -> Prompter:
        vocab_size = self.shape.vocab_size or len(self.tokenizer)
        return Prompter(
            task,
            self.tokenizer,
            context_tokens,
            vocab_size,
            self.shape.encoder_decoder,
            forced_start,
            date,
            self.thinks,
        )

    def _get_image_tokenizer(self) -> ImageTokenizer:
        if self.shape.tower is None:
            raise BadInput(f"{self.checkpoint.name} takes no images. Use a vision-language model.")
        return self._image_tokenizer

    @cached_property
    def _image_tokenizer(self) -> ImageTokenizer:
        return ImageTokenizer(load_processor(self.checkpoint.folder, self.checkpoint.trust_remote_code))
