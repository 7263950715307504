"""The order in which a job's tasks run, so that each follows those whose columns it uses and a model loads once."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuplan.job.output.answers import OutputColumn
from gpuplan.job.spec.job import Job
from gpuplan.launcher.frontend.assumed_prompts import assumed_prompts
from gpuplan.launcher.frontend.deployments import JobModel, PromptSizes
from gpuplan.launcher.ipc.events import Emit
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.offline.storage.task_items import TaskItems
from gpuplan.launcher.offline.storage.work_items import Earlier, WorkItems
from gpuplan.launcher.offline.workload import measure_workload, sample_requests, with_answers_of

RETOKENIZED = 1.25  # an answer's tokens for the model that reads it, over those of the one that wrote it


class TaskGroup(NamedTuple):
    """Tasks of one model that can run together."""

    model: JobModel
    tasks: tuple[int, ...]


class Chain:
    """A job on a table: its models, its output's columns, and its groups of tasks in their order."""

    def __init__(self, job: Job, row_store: RowStore, models: Sequence[JobModel]) -> None:
        self.job = job
        self.row_store = row_store
        self.models = models
        self.task_names = list(job.named_tasks)
        self.processors = dict(sorted(pair for model in models for pair in model.processors.items()))
        named = dict(zip(self.task_names, self.processors.values(), strict=True))
        tasks = {name: processor.task for name, processor in named.items()}
        thinking = [
            name for name, processor in named.items() if processor.answer_format and processor.answer_format.thinking
        ]
        self.thinking = thinking
        self.outputs = Outputs(job, row_store.columns, tasks, thinking, row_store.folder)
        self._needs = {task: self.outputs.needed_tasks(task) for task in self.processors}
        self.groups = list(self._groups())

    @property
    def models_in_order(self) -> list[JobModel]:
        return list(dict.fromkeys(group.model for group in self.groups))

    @property
    def notes(self) -> list[str]:
        """What the user should know before the first prompt."""
        of_tasks = (note for processor in self.processors.values() for note in processor.notes)
        return list(dict.fromkeys([*self.outputs.notes, *of_tasks]))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for processor in self.processors.values() for warning in processor.warnings))

    def uses_earlier(self, tasks: Iterable[int]) -> bool:
        return any(self._needs[task] for task in tasks)

    def work_items(
        self, tasks: Iterable[int], earlier: Iterable[Earlier] | None = None, undecided: Collection[int] = ()
    ) -> TaskItems:
        by_index = {index: self.processors[index].task for index in sorted(tasks)}
        return TaskItems(self.row_store, self.outputs, by_index, self.job.include, earlier, undecided)

    def foreseen_items(
        self, tasks: Collection[int], done: Collection[int] = (), earlier: Iterable[Earlier] | None = None
    ) -> TaskItems:
        """Items to plan with, in which each answer yet to come is at its longest. `earlier` is of the `done` tasks."""
        if not self.uses_earlier(tasks):
            return self.work_items(tasks)
        samples = self.outputs.samples
        fillers = {
            index: self._filler(column)
            for index, column in enumerate(self.outputs.columns)
            if samples[column.answer_index][0] not in done
        }
        nothing = Earlier((None,) * len(self.outputs.columns))

        def filled(number: int, known: Earlier) -> Earlier:
            cells = (f"{number}{fillers[i]}" if i in fillers else cell for i, cell in enumerate(known.cells))
            return Earlier(
                tuple(cells),
                [answer_index for answer_index in known.missing_answers if samples[answer_index][0] in done],
            )

        rows = range(self.row_store.n_rows)
        return self.work_items(tasks, map(filled, rows, earlier or (nothing for _ in rows)), fillers.keys())

    def measured_prompts(self, model: JobModel, items: WorkItems, emit: Emit = lambda _: None) -> PromptSizes:
        workload = measure_workload(items, model.info.shape.name, model.processors, emit)
        if workload is None:  # every sampled prompt will fail, but others may not
            tokens = None if self.uses_earlier(items.tasks) else 1  # the answers may be shorter than foreseen
            workload = with_answers_of(assumed_prompts(model, tokens, items.count_to_run()).workload, model.processors)
        sample = () if model.info.shape.generates else sample_requests(items, model.processors)
        return PromptSizes(workload, items.has_media, sample)

    def foreseen_prompts(self, model: JobModel) -> PromptSizes:
        return self.measured_prompts(model, self.foreseen_items(model.tasks))

    def _filler(self, column: OutputColumn) -> str:
        if column.type not in (str, object) or column.is_choice:
            return ""
        task, _ = self.outputs.samples[column.answer_index]
        return " a" * math.ceil(RETOKENIZED * self.processors[task].max_new_tokens)

    def _groups(self) -> Iterator[TaskGroup]:
        done: set[int] = set()
        model = None
        while len(done) < len(self.processors):
            ready = {one: tasks for one in self.models if (tasks := self._ready(one, done))}
            if model is None or model not in ready:
                # A model that would have to come back later goes after one that can finish now.
                model = next((one for one in ready if self._can_finish(one, done)), next(iter(ready)))
            yield TaskGroup(model, ready[model])
            done.update(ready[model])

    def _ready(self, model: JobModel, done: Collection[int]) -> tuple[int, ...]:
        return tuple(task for task in model.processors if task not in done and self._needs[task] <= set(done))

    def _can_finish(self, model: JobModel, done: set[int]) -> bool:
        return all(self._needs[task] <= done | model.processors.keys() for task in model.processors)
