"""The work items of a job's tasks, and their keys in the journal."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import repeat

from gpuplan.job.prompt.inputs import REQUEST_CELL, RowInput
from gpuplan.job.spec.task import ROUTING_KEYS, Task
from gpuplan.job.table.table import FailedRow, Row
from gpuplan.launcher.frontend.kinds import stored_extras
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.storage.prefix_order import BlockHasher
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.offline.storage.work_items import Earlier, Found, WorkItem, WorkItems

_PIXELS_A_BYTE = 200  # of text, that takes about as many tokens


class TaskItems(WorkItems):
    """One item for each row, task and sample."""

    def __init__(
        self,
        row_store: RowStore,
        outputs: Outputs,
        tasks: Mapping[int, Task],
        include: Sequence[str] = (),
        earlier: Iterable[Earlier] | None = None,
        undecided: Collection[int] = (),
    ) -> None:
        """`tasks` are the step's, by their index in the job. `earlier` has an entry for each row, if any is needed.

        For a plan, `undecided` are the earlier columns whose cells are only foreseen.
        """
        self.row_store = row_store
        self.outputs = outputs
        self.has_empty_cell = bytearray(row_store.n_rows)  # by row
        self._settings = {index: _settings(task, include) for index, task in tasks.items()}
        self._include = include
        self._changed_settings: dict[tuple[object, ...], bytes] = {}
        self._hashers = {index: BlockHasher(task) for index, task in tasks.items()}
        self._undecided = undecided
        # A sample depends on how many equal prompts come before it. So rows that are not run still count.
        self._sampling_tasks = [index for index, task in tasks.items() if task.temperature or task.reads_a_batch_file]
        super().__init__(row_store.n_rows, tasks, zip(row_store.rows(), earlier or repeat(Earlier()), strict=False))

    def sampling_identity(self, item: WorkItem, run_seed: int) -> bytes:
        """What an item's samples depend on, besides the seed: the key that it would have if its task named the seed.

        So a job with no `seed` is repeated by giving it the one in its report.
        """
        task = self.tasks[item.task]
        is_keyed_as_it_is = task.seed is not None or not task.temperature
        return item.key if is_keyed_as_it_is else self.key_with(item, "seed", run_seed)

    def key_with(self, item: WorkItem, name: str, value: object) -> bytes:
        """The key that an item would have, if one of its task's keys had this value."""
        change = (item.task, name, value)
        if change not in self._changed_settings:
            changed = self.tasks[item.task].model_copy(update={name: value})
            self._changed_settings[change] = _settings(changed, self._include)
        media = [one.identity()[0] for one in self.outputs.inputs[item.task].all_media(item.input)]
        cells = [text.encode() for text in item.input.cells.values()]
        digest = _digest(self._changed_settings[change], self._keyed_sample(item.answer_index), cells + media).encode()
        return digest + item.key[len(digest) :]

    def _input(self, row: int, task: int, answer_index: int, earlier: Row) -> RowInput:
        return self.outputs.task_input(answer_index, self.row_store.row(row), earlier)

    def _found(self, id: int, row: Row, earlier: Earlier) -> Iterator[Found]:
        """An item for each of a row's prompts that has a cell with text, or an image, unless `where` leaves it out."""
        if counted := [task for task in self._sampling_tasks if not self.outputs.layouts[task].prompt_answers]:
            for other in self.row_store.unchosen_before(id):
                for task in counted:
                    yield from self._of_task(None, task, other, ())
        for task in () if isinstance(row, FailedRow) else self.tasks:
            layout = self.outputs.layouts[task]
            if not layout.prompt_answers.isdisjoint(earlier.missing_answers):
                continue
            is_testable = layout.tested_answers.isdisjoint(earlier.missing_answers)
            if is_testable and layout.row_filter.passes(row, earlier.cells, self._undecided):
                yield from self._of_task(id, task, row, earlier.cells)
            elif task in self._sampling_tasks:
                yield from self._of_task(None, task, row, earlier.cells)

    def _of_task(self, id: int | None, task: int, row: Row, earlier: Row) -> Iterator[Found]:
        """One task's items for a row. With no `id` the row is not run, and only its sampled prompts are counted."""
        inputs = self.outputs.inputs[task]
        for answer_index in self.outputs.layouts[task].samples:
            sample = self._keyed_sample(answer_index)
            if not sample:
                given = self.outputs.task_input(answer_index, row, earlier)
                media = [one.identity() for one in inputs.all_media(given)]
                media_digests = [digest for digest, _ in media]
                cells = [text.encode() for text in given.cells.values()]
                filled = [bool(cell.strip()) for cell in cells]
                if id is not None:
                    self.has_media |= bool(media)
                    self.has_empty_cell[id] |= not all(filled)
                size = sum(map(len, cells)) + sum(pixels for _, pixels in media) // _PIXELS_A_BYTE
                hashes = b"" if id is None else self._hashers[task].hashes(given.cells, media_digests)
                first_digest = _digest(self._settings[task], 0, cells + media_digests)
                # Then all of a row's samples equal its first. A request in a batch file may have its own temperature.
                is_greedy = not self.tasks[task].temperature and not _may_sample(given)
            if is_greedy and id is None:
                return
            if any(filled) or media or (inputs.images and not cells):  # a row that lacks its image is to fail
                digest = _digest(self._settings[task], sample, cells + media_digests) if sample else first_digest
                yield Found(id, answer_index, task, digest, first_digest if is_greedy else None, size, hashes)

    def _keyed_sample(self, answer_index: int) -> int:
        """A comparison's two orders are two prompts, each with one sample."""
        task, sample = self.outputs.samples[answer_index]
        return 0 if self.outputs.layouts[task].is_comparison else sample


def _may_sample(row: RowInput) -> bool:
    return REQUEST_CELL in row.cells and bool(json.loads(row.cells[REQUEST_CELL]).get("temperature"))


def _digest(settings: bytes, sample: int, cells: Sequence[bytes]) -> str:
    """A journal key, but for the count of equal ones before it. This is part of the stored format."""
    text = b"\xff".join([settings, b"%d" % sample, *cells])  # 0xff is never UTF-8
    # Rows run roughly in order of size, so with that in front their keys lie together in the journal.
    return f"{sum(map(len, cells)):08x}{hashlib.blake2b(text, digest_size=16).hexdigest()}"


def _settings(task: Task, include: Sequence[str]) -> bytes:
    """A task's part of its items' keys: only what differs from the default, so that a new job key changes none."""
    unkeyed = {"n", "output", *ROUTING_KEYS, *(["kind"] if task.generates else [])}
    settings = task.model_dump(mode="json", include=set(Task.model_fields) - unkeyed, exclude_defaults=True)
    if task.fields:
        settings["fields"] = list(settings["fields"].items())  # their order matters
    if task.schema is not None:
        settings["schema"] = json.dumps(task.schema)  # and that of its properties
    if extras := stored_extras(task, include):
        settings["include"] = extras
    return json.dumps(settings, sort_keys=True).encode()
