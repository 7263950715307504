"""What the kinds that read one image a row have in common. The worker decodes it."""

from collections.abc import Sequence

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.request import MediaRequest


class ImageProcessor(Processor):
    texts: tuple[str, ...] = ()  # for a CLIP-like model to compare each image with

    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(args.task, None)
        shape = args.model.shape
        if len(args.task.images) != 1 or args.task.prompt:
            raise BadInput(
                f"{shape.name} reads one image and no text. Name its column with `images`, and give no `prompt`."
            )
        assert shape.media is not None
        self._tokens = (0,) * shape.media.tokens

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return list(map(self._prompt, rows))

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> MediaRequest:
        return MediaRequest(id, len(prompt.tokens), prompt.media, self.texts)

    def prompt_text(self, row: RowInput) -> str:
        return ", ".join(image.given[:200] if isinstance(image.given, str) else "(an image)" for image in row.images)

    def shown(self, row: RowInput) -> str:
        return "\n".join([self.prompt_text(row), *self.texts])

    def _prompt(self, row: RowInput) -> Prompt | BadPrompt:
        if len(row.images) != 1:
            return BadPrompt(f"the row has {len(row.images) or 'no'} images, and the model reads one")
        try:
            return Prompt(self._tokens, 0, media=row.images[0].read())
        except BadPrompt as error:
            return error
