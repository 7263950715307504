"""Refuse, while the table is read, input cells that a job cannot use."""

import contextlib
from collections.abc import Sequence

from gpuplan.errors import BadInput
from gpuplan.job.metrics.agreement import CORRELATIONS, as_label
from gpuplan.job.metrics.spec import MAX_GROUPS
from gpuplan.job.prompt.inputs import ABSENT, CellPath, find_path
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.where import Test, as_value
from gpuplan.job.table.cells import cell_text, is_media
from gpuplan.job.table.columns import NoSuchColumn
from gpuplan.job.table.table import Row


class CellChecks:
    """What can be wrong with the input cells that a job uses."""

    def __init__(self, job: Job, columns: Sequence[str]) -> None:
        def paths(names: list[str]) -> dict[str, CellPath]:
            found = {}
            for name in names:
                with contextlib.suppress(NoSuchColumn):  # then a task makes it
                    found[name] = find_path(columns, (), name)
            return found

        tasks = job.named_tasks.values()
        self._texts = paths(
            [task.source_of(name) for task in tasks for name in task.columns if name != task.messages_column]
        )
        every = paths([name for task in tasks for name in task.source_columns])
        self._unseen = {name: path for name, path in every.items() if path.keys}
        correlated = [metric for metric in job.metrics if set(metric.use) & set(CORRELATIONS)]
        self._numbers = paths([metric.reference for metric in correlated]) if job.keep is None else {}
        self._ordered = paths(
            [name for task in tasks for name, test in task.where.items() if Test.parse(test).needs_numbers]
        )
        grouping = paths([metric.by for metric in job.metrics if metric.by]) if job.keep is None else {}
        self._groups: dict[str, tuple[CellPath, set[str]]] = {name: (path, set()) for name, path in grouping.items()}

    def add(self, index: int, row: Row) -> None:
        for name, path in self._texts.items():
            if is_media(path.value(row)):
                raise BadInput(
                    f"row {index + 1} of `{name}` holds an image or other binary data, which cannot go into a prompt. "
                    f"Leave that column out of the prompt; `images: {name}` or `audio: {name}` gives it to a model."
                )
        for name, path in self._numbers.items():
            if isinstance(label := as_label(path.value(row)), str):
                raise BadInput(f"row {index + 1} of `{name}` is `{label[:40]}`, and a correlation needs numbers.")
        for name, path in self._ordered.items():
            if (text := cell_text(path.value(row)).strip()) and isinstance(as_value(text), str):
                raise BadInput(
                    f"row {index + 1} of `{name}` is `{text[:40]}`, and `where` compares it with a number. "
                    "Mend the cell, or leave it empty."
                )
        for name, (path, groups) in self._groups.items():
            groups.add(cell_text(path.value(row)).strip())
            if len(groups) > MAX_GROUPS:
                raise BadInput(
                    f"`by: {name}` would make more than {MAX_GROUPS} groups. Name a column with fewer values."
                )
        if self._unseen:
            self._unseen = {name: path for name, path in self._unseen.items() if path.value(row, ABSENT) is ABSENT}

    def finish(self, n_rows: int) -> None:
        """Refuse a path that no row has."""
        if self._unseen and n_rows:
            name, path = next(iter(self._unseen.items()))
            raise BadInput(f"The table has no column `{name}`, and no cell has `{'.'.join(path.keys)}` inside it.")
