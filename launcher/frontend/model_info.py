"""A model as the supervisor knows it, with no weights: its files, its shape and its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.job.prompt.images import ImageSource, as_png
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompter
from gpuplan.job.prompt.row_prompts import RowPrompts
from gpuplan.job.prompt.tokenizer import Tokenizer, Tokens, load_tokenizer
from gpuplan.job.prompt.vision import ImageTokenizer, PromptImages, load_image_processor
from gpuplan.job.spec.task import Task
from gpuplan.launcher.imports import import_transformers
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import IMAGE_OUTPUTS, SPEECH_OUTPUTS, ModelShape, Output

SAMPLE_IMAGE_SIZE = (1024, 1024)


@dataclass
class ModelInfo:
    checkpoint: Checkpoint
    shape: ModelShape
    thinks: bool = False  # it has been seen to, though its files do not say that it does

    @classmethod
    def read(cls, checkpoint: Checkpoint, output: Output, cut_layers: int | None = None) -> "ModelInfo":
        import_transformers()
        from gpuplan.planner.model.encoder import read_encoder_shape
        from gpuplan.planner.model.introspect import read_shape

        if output == "tokens":
            return cls(checkpoint, read_shape(checkpoint))
        if output in (*IMAGE_OUTPUTS, *SPEECH_OUTPUTS):
            from gpuplan.planner.model.media import read_media_shape

            return cls(checkpoint, read_media_shape(checkpoint, output))
        return cls(checkpoint, read_encoder_shape(checkpoint, output, cut_layers))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, with the chat template from wherever the adapter, or else the model, keeps one."""
        checkpoint = self.checkpoint
        tokenizer = load_tokenizer(checkpoint.tokenizer_folder, checkpoint.trust_remote_code)
        for source in filter(None, (checkpoint.adapter, checkpoint)):
            is_tokenizers = source.folder == checkpoint.tokenizer_folder
            if template := (is_tokenizers and tokenizer.chat_template) or source.chat_template:
                tokenizer.chat_template = template
                break
        return tokenizer

    def row_prompts(
        self,
        task: Task,
        context_tokens: int | None,
        date: datetime | None = None,
        *,
        forced_start: Tokens = (),
        is_pooled: bool = False,
    ) -> RowPrompts:
        prompter = Prompter(
            task,
            self.tokenizer,
            context_tokens,
            self.shape.vocab_size or len(self.tokenizer),
            encoder_decoder=self.shape.encoder_decoder,
            forced_start=forced_start,
            date=date,
            thinks=self.thinks,
            is_pooled=is_pooled,
        )
        return RowPrompts(prompter, self._get_image_tokenizer)

    def sample_image(self, arguments: Mapping[str, Any]) -> tuple[int, PromptImages]:
        """The tokens and pixels of a prompt with one large image, to plan with where there is no table."""
        from PIL import Image

        task = Task.model_construct(prompt="{text}", images=("image",), image_args=dict(arguments), max_new_tokens=1)
        rows = self.row_prompts(task, None)
        prompt = rows.prompt(RowInput({"text": "?"}, (ImageSource(as_png(Image.new("L", SAMPLE_IMAGE_SIZE))),)))
        assert prompt.images is not None
        return len(prompt.tokens), prompt.images

    def check_generates(self) -> None:
        if not self.shape.generates:
            does = {"labels": "classifies texts", "token_labels": "tags texts", "hidden_states": "embeds texts"}
            what = does.get(self.shape.output, "reads images or sound")
            raise BadInput(f"{self.checkpoint.name} {what}, and does not generate text. Use `gpuplan run`.")

    def _get_image_tokenizer(self) -> ImageTokenizer:
        if self.shape.tower is None:
            raise BadInput(f"{self.checkpoint.name} takes no images. Use a vision-language model.")
        return self._image_tokenizer

    @cached_property
    def _image_tokenizer(self) -> ImageTokenizer:
        tower = self.shape.tower
        processor = load_image_processor(self.checkpoint.folder, self.checkpoint.trust_remote_code)
        return ImageTokenizer(processor, tower.image_token if tower and tower.is_spliced else None)
