"""Find out whether a prompt would share longer prefixes with its columns in another order. It is only advice."""

from collections.abc import Iterator, Sequence
from itertools import islice

from gpuplan.job.spec.task import Task
from gpuplan.launcher.offline.storage.work_items import WorkItems

MIN_SAVING = 1 / 3
# The longest rows, not a random sample: rows that share a document are of like size, and a sample would part them.
MAX_ITEMS = 5000

Cell = tuple[int, int]  # its hash and its length
HashedRow = dict[str, Cell]


def column_order_advice(items: WorkItems) -> Iterator[str]:
    """A note for each task in which another order would save a third or more of the prefill."""
    if all(len(task.columns) < 2 for task in items.tasks.values()):
        return
    rows_by_task: dict[int, list[HashedRow]] = {index: [] for index in items.tasks}
    for item in islice(items.longest_first(), MAX_ITEMS):
        rows_by_task[item.task].append({name: (hash(text), len(text)) for name, text in item.input.cells.items()})
    notes = (
        _advice(items.tasks[index], rows)
        for index, rows in rows_by_task.items()
        if rows and items.tasks[index].generates
    )
    yield from dict.fromkeys(filter(None, notes))


def _advice(task: Task, rows: Sequence[HashedRow]) -> str | None:
    better = sorted(task.columns, key=lambda name: -_repeated_length(rows, name))
    literal_length = sum(len(text) for template in task.templates for text in template.texts)
    own_text = (literal_length - task.fixed_prefix_length) * len(rows)  # taken to be unshared, in either order
    saving = 1 - (_distinct_length(rows, better) + own_text) / (_distinct_length(rows, task.columns) + own_text)
    if saving < MIN_SAVING:
        return None
    order = ", ".join(f"{{{name}}}" for name in better)
    return (
        f"With the prompt's columns in the order {order}, rows would share longer prefixes, "
        f"and about {saving:.0%} less of the prompts would be computed. The answers might differ."
    )


def _repeated_length(rows: Sequence[HashedRow], column: str) -> int:
    """The characters of a column that lie in a second or later copy of a cell."""
    return sum(row[column][1] for row in rows) - _distinct_length(rows, [column])


def _distinct_length(rows: Sequence[HashedRow], order: Sequence[str]) -> int:
    """The characters to compute, if a cell is shared when it and all before it equal another row's."""
    prefixes = {tuple(row[name] for name in order[:end]) for row in rows for end in range(1, len(order) + 1)}
    return sum(length for *_, (_, length) in prefixes)
