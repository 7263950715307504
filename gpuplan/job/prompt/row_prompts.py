"""Prompts whose shape differs from row to row: by a row's own messages, images or choices."""

import copy
from collections.abc import Callable, Sequence

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.prompt.chat_template import IMAGE_MARK, ChatTemplate
from gpuplan.job.prompt.chats import Chat
from gpuplan.job.prompt.images import ImageSource, checked
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Cells, Prompt, Prompter
from gpuplan.job.prompt.vision import ImageTokenizer
from gpuplan.job.spec.task import ROW_MESSAGES, Turn
from gpuplan.job.spec.template import Template

MAX_SHAPES = 256  # for which the chat template's trial is remembered


class RowPrompts:
    """Makes one task's prompts. Rows that all have the task's own shape are tokenized together."""

    def __init__(self, prompter: Prompter, image_tokenizer: Callable[[], ImageTokenizer]) -> None:
        """`image_tokenizer` raises `BadInput` if the model takes no images."""
        self.prompter = prompter
        self._image_tokenizer = image_tokenizer
        task = prompter.task
        self._turns = task.turns
        self._messages_column = task.messages_column
        self._fields = task.answer_fields
        self._has_row_choices = any(field.templates for field in self._fields)
        self._templates: dict[tuple[Turn, ...], ChatTemplate | None] = {}  # each has passed its trial
        if task.images:
            image_tokenizer().check_arguments(task.image_args)
            if not prompter.chat:
                raise BadInput("`images` are placed by a chat template, and the model has none.")

    def with_prompter(self, prompter: Prompter) -> "RowPrompts":
        """A copy for a prompter that differs only in its settings."""
        other = copy.copy(self)
        other.prompter = prompter
        return other

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        varies = self._messages_column or self._has_row_choices or self.prompter.task.images
        encoded = [None] * len(rows) if varies else self.prompter.encode([row.cells for row in rows])
        prompts: list[Prompt | BadPrompt] = []
        for row, tokens in zip(rows, encoded, strict=True):
            try:
                prompts.append(self.prompt(row) if tokens is None else self.prompter.prompt(row.cells, tokens))
            except BadPrompt as error:
                prompts.append(error)
        return prompts

    def prompt(self, row: RowInput) -> Prompt:
        """Raises `BadPrompt`."""
        try:
            prompter, cells = self.for_row(row)
            return prompter.prompt(cells)
        except BadInput as error:  # what would be wrong with a whole job is here wrong with one row
            raise BadPrompt(str(error).removesuffix(".")) from None

    def text(self, row: RowInput) -> str:
        """The row's rendered prompt, to show. If it has none, its cells."""
        try:
            prompter, cells = self.for_row(row, reads_images=False)
            return prompter.text(cells)
        except (BadPrompt, BadInput):
            return "\n".join(row.cells.values())

    def for_row(self, row: RowInput, reads_images: bool = True) -> tuple[Prompter, Cells]:
        """A prompter for this row's shape, and the cells that it takes."""
        prompter = self.prompter
        cells: Cells = row.cells
        chat = Chat.of_cell(cells[self._messages_column], row.folders) if self._messages_column else Chat()
        if self.prompter.task.images and not row.images and not any(chat.images):
            raise BadPrompt("the row has no image")
        if chat.turns or row.images:
            prompter, cells = self.for_chat(chat, row, reads_images)
        if self._has_row_choices:
            fields = tuple(field.for_row(row.cells) for field in self._fields)
            if empty := next((field for field in fields if field.templates and not field.options), None):
                raise BadPrompt(f"every choice of `{empty.name}` is empty")
            prompter = prompter.with_fields(fields)
        return prompter, cells

    def for_chat(self, chat: Chat, row: RowInput, reads_images: bool = True) -> tuple[Prompter, Cells]:
        """The same, with `chat` in the place of the task's column of messages."""
        turns = self._with_chat(chat.turns)
        images = _placed(chat.images, row.images)
        if row.images and None not in chat.images:
            turns = _with_last_user_turn(turns, lambda text: Template.literal(IMAGE_MARK * len(row.images)) + text)
        cells = row.cells | chat.cells
        if self._messages_column and all(self._messages_column not in turn.content.columns for turn in turns):
            del cells[self._messages_column]
        if len(self._templates) >= MAX_SHAPES:
            self._templates.clear()
        prompter = self.prompter.with_turns(turns, cells, self._templates.get(turns))
        self._templates[turns] = prompter.template
        if images and reads_images:
            prompter = prompter.with_images(self._image_tokenizer(), [checked(image.read()) for image in images])
        return prompter, cells

    def _with_chat(self, own: Sequence[Turn]) -> tuple[Turn, ...]:
        """The task's turns round the row's. A row's own system message wins over the job's."""
        turns: list[Turn] = []
        for turn in self._turns:
            if turn.role != ROW_MESSAGES:
                turns.append(turn)
                continue
            turns = list(own) if own[0].role == "system" else [*turns, *own]
            if turn is self._turns[-1] and (request := self.prompter.task.format_request):
                return _with_last_user_turn(turns, lambda text: text.followed_by(request))
        return tuple(turns)


def _placed(places: Sequence[ImageSource | None], columns: Sequence[ImageSource]) -> list[ImageSource]:
    """A row's images in the prompt's order. Those of its columns fill the places that its messages leave."""
    num_places = places.count(None)
    if not num_places:
        if places and columns:
            raise BadPrompt("the row has images both in its messages and in its `images` column")
        return [*filter(None, places), *columns]
    if num_places != len(columns):
        raise BadPrompt(f"the messages have places for {num_places} images, and `images` gives {len(columns)}")
    remaining = iter(columns)
    return [place or next(remaining) for place in places]


def _with_last_user_turn(turns: Sequence[Turn], change: Callable[[Template], Template]) -> tuple[Turn, ...]:
    index = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=None)
    if index is None:
        raise BadPrompt("the messages have no turn of the user's")
    return (*turns[:index], turns[index]._replace(content=change(turns[index].content)), *turns[index + 1 :])
