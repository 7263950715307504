"""`where` and `otherwise`, bound to a table: which rows a task answers, and whose cells the others take."""

from collections.abc import Collection, Mapping, Sequence

from gpuplan.errors import BadInput, nearest
from gpuplan.job.output.answers import OutputColumn
from gpuplan.job.prompt.inputs import find_path
from gpuplan.job.spec.task import Task
from gpuplan.job.spec.where import Test, as_value
from gpuplan.job.table import cell_text


class RowFilter:
    """One task's tests. A row is its input cells, followed by those that answers add."""

    def __init__(self, task: Task, inputs: Sequence[str], earlier: Sequence[str]) -> None:
        self.tests = {name: (find_path(inputs, earlier, name), Test.parse(test)) for name, test in task.where.items()}
        self._num_inputs = len(inputs)
        tested = {path.column - len(inputs) for path, _ in self.tests.values()}
        self.earlier_columns = sorted(column for column in tested if column >= 0)

    def passes(self, row: Sequence[object], earlier: Sequence[object], undecided: Collection[int] = ()) -> bool:
        """A test of an `undecided` earlier column is taken to pass, so that a plan has room for every row."""
        if not self.tests:
            return True
        cells = (*row, *earlier)
        return all(
            path.column - self._num_inputs in undecided or test.passes(cell_text(path.value(cells)))
            for path, test in self.tests.values()
        )

    def check_against(self, columns: Sequence[OutputColumn]) -> None:
        """Refuse a test that an earlier task's column could never pass."""
        for name, (path, test) in self.tests.items():
            if path.column >= self._num_inputs and not path.keys:
                _check_test(name, test, columns[path.column - self._num_inputs])


def _check_test(name: str, test: Test, column: OutputColumn) -> None:
    options = set(map(as_value, column.options))
    holds_numbers = column.type in (int, float) or any(not isinstance(option, str) for option in options)
    if test.needs_numbers and not holds_numbers and column.type is not object:
        raise BadInput(
            f"`where` compares `{name}` with a number, but that column holds no numbers. "
            "Test a probability or a score; `fields` makes a model answer with one."
        )
    for value in sorted(test.named_values - {""}, key=str):
        if options and value not in options:
            raise BadInput(
                f"`where` tests `{name}` for `{value}`, which it never is. {nearest(str(value), column.options)}"
            )
        if column.type in (int, float) and isinstance(value, str):
            raise BadInput(f'`where` tests `{name}` for `{value}`, but it holds numbers. Write one, or "< 0.9".')


def fallback_columns(
    task: Task,
    own: Mapping[str, int],
    other: Mapping[str, int],
    results: Collection[int],
    columns: Sequence[OutputColumn],
) -> dict[int, int]:
    """For each of a task's columns, that of the same name in its `otherwise`. Its `results` must all have one.

    `own` and `other` give the two tasks' indices in `columns`, by name without the task's.
    """
    alike = {
        index: other[name]
        for name, index in own.items()
        if name in other and columns[other[name]].type is columns[index].type
    }
    for name, index in own.items():
        if index in results and index not in alike:
            raise BadInput(
                f"`otherwise` fills `{columns[index].name}` from the task `{task.otherwise}`, which has no `{name}` of "
                "that type. Give both tasks the same `fields`, or name the answer with `output`."
            )
    return alike
