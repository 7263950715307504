"""The output table's columns: which of the input's are kept, and what answers and metrics add."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.job.metrics.spec import AGREEMENT, COLUMNS, Metric, MetricEncoder
from gpuplan.job.output.answers import CUTS, Answer, Binning, OutputColumn
from gpuplan.job.output.votes import Vote, vote_of
from gpuplan.job.prompt.inputs import RowInput, TaskInputs
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.task import SIDES, Task
from gpuplan.job.spec.template import doubled_names
from gpuplan.job.table.columns import NoSuchColumn, find_column, fold
from gpuplan.job.table.table import Row
from gpuplan.launcher.frontend.kinds import KINDS, kind_spec, task_columns
from gpuplan.launcher.offline.output.routing import RowFilter, fallback_columns

VOTE = -1  # in place of a sample's index, for the answer that a task's samples give together


@dataclass(frozen=True, kw_only=True)
class TaskLayout:
    """Where one task's answers are among a row's, and its cells among those that answers add."""

    samples: range  # the answers that its model gives. A comparison has one for each order
    vote: Vote | None  # its answer follows the samples'
    columns: range
    results: Sequence[int]  # the columns that hold its answer itself
    row_filter: RowFilter
    tested_answers: frozenset[int]  # the earlier answers that `where` reads
    prompt_answers: frozenset[int]  # and those that its prompt does
    is_comparison: bool
    otherwise: int | None  # that task's index
    fallbacks: Mapping[int, int]  # by its own column: the one whose cell a row takes, if `where` leaves it out


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One metric of one prediction column, row by row.

    `reference` and `prediction` index a row's input cells followed by the cells that its answers add.
    """

    name: str
    encoder: MetricEncoder | None
    reference: int
    prediction: int
    title: str  # the prediction's name
    columns: tuple[str, ...]
    by: Mapping[str, int] = field(compare=False)  # the columns that group its summary


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """Measures of one prediction column over the whole table. Either side may be a metric's column too."""

    title: str
    measures: tuple[str, ...]
    reference: int
    prediction: int
    by: Mapping[str, int] = field(compare=False)


class Outputs:
    """The layout of the output table: kept input columns, then answers, then scores, then `error`.

    No new column takes the name of a kept one or of another new one; `notes` says where one was renamed.
    """

    def __init__(
        self,
        job: Job,
        inputs: Sequence[str],
        tasks: Mapping[str, Task] | None = None,
        thinking: Collection[str] = (),
        folder: Path = Path(),
    ) -> None:
        """`tasks` are the job's, each with its model's kind, and `thinking` names those whose model reasons.

        `folder` is the table's.
        """
        self.kept = list(range(len(inputs))) if job.keep is None else [find_column(inputs, n) for n in job.keep]
        self.kept_names = tuple(inputs[i] for i in self.kept)
        self.notes: list[str] = []
        self._displaced: dict[str, str] = {}  # by a new column's name, the input column's that it would have had
        self._taken_names = {name.strip().casefold() for name in self.kept_names}

        self.samples: list[tuple[int, int]] = []  # the task index and the sample index of each of a row's answers
        self.columns: list[OutputColumn] = []
        self.cut_columns: dict[int, list[int]] = {}  # by their index in `columns`: the answers that each is about
        self.inputs: list[TaskInputs] = []  # by task
        self.layouts: list[TaskLayout] = []
        self.num_inputs = len(inputs)
        self._indices: dict[str, dict[str, int]] = {}  # of each task's columns, by name without the task's
        self._kinds_are_settled = tasks is not None  # until then, the columns are a guess
        tasks = job.named_tasks if tasks is None else tasks
        for task_index, (task_name, task) in enumerate(tasks.items()):
            task_inputs, row_filter = self._bound(task, inputs, list(tasks)[task_index:], folder)
            self.inputs.append(task_inputs)
            self._add_task(task_name, task, list(task_columns(task, job.include, task_name in thinking)), row_filter)

        self.comparisons = list(self._comparisons(job, inputs))
        scores = [name for comparison in self.comparisons for name in comparison.columns]
        self.names = (*(column.name for column in self.columns), *scores, self._claim_name("error"))
        self.types = (*(column.type for column in self.columns), *(float for _ in scores), str)
        self.summarised: dict[str, Binning] = {c.name: c.binning for c in self.columns if c.binning}
        self.summarised |= dict.fromkeys(scores, "tenths")
        self.agreements = list(self._agreements(job, inputs))

    @property
    def generated(self) -> dict[int, type]:
        """The type of each new column, by its index in the output table."""
        return dict(enumerate(self.types, len(self.kept)))

    @property
    def free_text(self) -> list[int]:
        """The indices in the output table of the new columns that may hold any text."""
        choices = {index for index, column in enumerate(self.columns, len(self.kept)) if column.is_choice}
        return [index for index, kind in self.generated.items() if kind in (str, object) and index not in choices]

    def needed_tasks(self, task: int) -> set[int]:
        """The earlier tasks that must have run before this one."""
        layout = self.layouts[task]
        read = {self.samples[answer_index][0] for answer_index in layout.tested_answers | layout.prompt_answers}
        return read if layout.otherwise is None else read | {layout.otherwise}

    def task_input(self, answer_index: int, row: Row, earlier: Sequence[object]) -> RowInput:
        """The cells from which one of a row's answers is made."""
        task, sample = self.samples[answer_index]
        return self.inputs[task].of(row, earlier, is_swapped=self.layouts[task].is_comparison and sample == 1)

    def cuts(self, column: int, answers: Sequence[Answer]) -> list[str]:
        """What was cut short in any of the samples that a `cut` column is about."""
        found = [cut for answer_index in self.cut_columns[column] for cut in answers[answer_index].cuts]
        return [cut for cut in CUTS if cut in found]

    def _add_task(self, name: str, task: Task, of_one_answer: Sequence[OutputColumn], row_filter: RowFilter) -> None:
        task_index, first_column = len(self.layouts), len(self.columns)
        indices = self._indices[name] = {}

        def add(column: OutputColumn, suffix: str, answer_index: int) -> None:
            indices[column.name + suffix] = len(self.columns)
            claimed = self._claim_name((f"{name}_" if name else "") + column.name + suffix)
            self.columns.append(replace(column, name=claimed, answer_index=answer_index))

        samples = range(len(self.samples), len(self.samples) + (len(SIDES) if task.compare else task.n))
        for sample, answer_index in enumerate(samples):
            self.samples.append((task_index, sample))
            for column in of_one_answer:
                add(column, f"_{sample + 1}" if len(samples) > 1 else "", answer_index)
        first_result = first_column
        if vote := vote_of(task, of_one_answer):
            first_result = len(self.columns)
            self.samples.append((task_index, VOTE))
            for column in vote.columns:
                add(column, "", samples.stop)
        self.cut_columns[len(self.columns)] = list(samples)
        add(OutputColumn(name="cut", type=str, getter=_no_cell, is_choice=True), "", samples.start)

        results = [index for index in range(first_result, len(self.columns)) if self.columns[index].is_value]
        fallbacks = {}
        if self._kinds_are_settled:
            row_filter.check_against(self.columns)
            if task.otherwise:
                fallbacks = fallback_columns(task, indices, self._indices[task.otherwise], results, self.columns)
        layout = TaskLayout(
            samples=samples,
            vote=vote,
            columns=range(first_column, len(self.columns)),
            results=results,
            row_filter=row_filter,
            tested_answers=self._answers_of(row_filter.earlier_columns),
            prompt_answers=self._answers_of(self.inputs[task_index].earlier_columns),
            is_comparison=bool(task.compare),
            otherwise=list(self._indices).index(task.otherwise) if task.otherwise else None,
            fallbacks=fallbacks,
        )
        self.layouts.append(layout)

    def _answers_of(self, columns: Sequence[int]) -> frozenset[int]:
        return frozenset(self.columns[column].answer_index for column in columns)

    def _answer_names(self, used: Collection[str]) -> list[str]:
        """The answers' columns, for a prompt or a prediction that names the columns `used`.

        Where the input has a column of an answer's name, as an earlier output does, the name means this run's answer.
        It means the input's only beside the answer's own new name.
        """
        names = (column.name for column in self.columns)
        return [name if name in used else self._displaced.get(name, name) for name in names]

    def _bound(
        self, task: Task, inputs: Sequence[str], later_tasks: Sequence[str], folder: Path
    ) -> tuple[TaskInputs, RowFilter]:
        earlier = self._answer_names({name.partition(".")[0] for name in task.source_columns})
        refuse_doubled_braces(task, [*inputs, *earlier])
        try:
            return TaskInputs(task, inputs, earlier, folder), RowFilter(task, inputs, earlier)
        except NoSuchColumn as error:
            if later := next((name for name in later_tasks if name and error.name.startswith(f"{name}_")), None):
                raise BadInput(
                    f"the task `{later_tasks[0]}` uses `{error.name}`, which the table lacks. "
                    f"If it is a column of the task `{later}`, that task must come earlier."
                ) from None
            raise

    def _comparisons(self, job: Job, inputs: Sequence[str]) -> Iterator[Comparison]:
        generated = [column.name for column in self.columns]
        for metric in job.metrics:
            for prediction in metric.prediction:
                for name in dict.fromkeys(name for name in metric.use if name in COLUMNS):
                    yield Comparison(
                        encoder=metric.encoder(name),
                        name=name,
                        columns=tuple(self._claim_name(f"{prediction}_{column}") for column in COLUMNS[name]),
                        reference=_index_of(metric.reference, inputs, generated),
                        prediction=_index_of(prediction, inputs, self._answer_names(_compared(job))),
                        title=prediction,
                        by=_groupings([metric], inputs, generated),
                    )

    def _agreements(self, job: Job, inputs: Sequence[str]) -> Iterator[Agreement]:
        by_sides: dict[tuple[str, str], list[Metric]] = {}
        for metric in job.metrics:
            if not set(metric.use).isdisjoint(AGREEMENT):
                for prediction in metric.prediction:
                    by_sides.setdefault((prediction, metric.reference), []).append(metric)
        titled = set()
        predictable = [*self._answer_names(_compared(job)), *self.names[len(self.columns) :]]
        for (prediction, reference), metrics in by_sides.items():
            yield Agreement(
                title=f"{prediction} with {reference}" if prediction in titled else prediction,
                measures=tuple(dict.fromkeys(name for metric in metrics for name in metric.use if name in AGREEMENT)),
                reference=_index_of(reference, inputs, self.names),
                prediction=_index_of(prediction, inputs, predictable),
                by=_groupings(metrics, inputs, self.names[: len(self.columns)]),
            )
            titled.add(prediction)

    def _claim_name(self, wanted: str) -> str:
        """Reserve a column name: `wanted`, with `_new` added for as long as it is taken."""
        name = wanted
        while name.strip().casefold() in self._taken_names:
            name += "_new"
        if wanted in self.kept_names:
            self._displaced[name] = wanted
        if name != wanted:
            self.notes.append(f"There is already a column `{wanted}`, so the new one is called `{name}`.")
        self._taken_names.add(name.strip().casefold())
        return name


def check_columns(job: Job, inputs: Sequence[str]) -> None:
    """Refuse a misspelt column, as far as that can be told before the models' files are read."""
    try:
        Outputs(job, inputs)
    except NoSuchColumn as error:
        may_be_generated = job.named_tasks and (job.tasks or error.name not in job.source_columns)
        if not (may_be_generated and any(name in error.name for name in _names_that_a_model_may_add())):
            raise


def _names_that_a_model_may_add() -> list[str]:
    """The columns whose presence only a model's files tell."""
    found_by_auto = [spec for spec in map(kind_spec, KINDS) if spec.suits]
    return [
        "thinking",
        "_prob",
        "probabilities",
        *(column.name for spec in found_by_auto for column in spec.columns(Task())),
    ]


def refuse_doubled_braces(task: Task, columns: Sequence[str]) -> None:
    """Refuse `{{column}}`, which is meant as in Jinja, and would give the model the column's name."""
    doubled = [name for source in task.prompt_sources for name in doubled_names(source)]
    folded = set(map(fold, columns)) if doubled else set()
    for name in doubled:
        if fold(name) in folded:
            raise BadInput(
                "the prompt has {{NAME}}, so the model would read the column's name and not its cell. "
                "Write {NAME} for the cell, or {{NAME} for the name in braces.".replace("NAME", name)
            )


def _no_cell(_: Answer) -> None:
    return None


def _compared(job: Job) -> set[str]:
    return {name for metric in job.metrics for name in (metric.reference, *metric.prediction)}


def _groupings(metrics: Sequence[Metric], inputs: Sequence[str], generated: Sequence[str]) -> dict[str, int]:
    return {metric.by: _index_of(metric.by, inputs, generated) for metric in metrics if metric.by}


def _index_of(name: str, inputs: Sequence[str], generated: Sequence[str]) -> int:
    """A metric's column. A generated one wins over an input column that is not kept."""
    if name in generated:
        return len(inputs) + generated.index(name)
    return find_column([*inputs, *generated], name)
