"""The order in which a job's tasks run, so that each follows those whose columns it uses and a model loads once."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuplan.job.answers import OutputColumn
from gpuplan.job.outputs import Outputs
from gpuplan.job.spec import Job
from gpuplan.launcher.frontend.workload import assumed_workload
from gpuplan.launcher.ipc.events import Emit
from gpuplan.launcher.offline.job_models import JobModel
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.work_items import Earlier, WorkItems
from gpuplan.launcher.offline.workload import measure_workload, with_answers_of
from gpuplan.launcher.pool.executor import DeploymentSpec
from gpuplan.planner.plan import Plan

RETOKENIZED = 1.25  # an answer's tokens for the model that reads it, over those of the one that wrote it


class Stage(NamedTuple):
    """Tasks of one model that can run together."""

    model: JobModel
    tasks: tuple[int, ...]


class Chain:
    """A job on a table: its models, its output's columns, and its stages in their order."""

    def __init__(self, job: Job, row_store: RowStore, models: Sequence[JobModel]) -> None:
        self.job = job
        self.row_store = row_store
        self.models = models
        self.task_names = list(job.named_tasks)
        self.processors = dict(sorted(pair for model in models for pair in model.processors.items()))
        named = dict(zip(self.task_names, self.processors.values(), strict=True))
        tasks = {name: processor.task for name, processor in named.items()}
        thinking = [name for name, processor in named.items() if processor.form and processor.form.thinking]
        self.outputs = Outputs(job, row_store.columns, tasks, thinking, row_store.folder)
        slots = self.outputs.slots
        self._needs = {task: {slots[slot][0] for slot in self.outputs.needed_slots(task)} for task in self.processors}
        self.stages = list(self._stages())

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

    def work_items(self, tasks: Iterable[int], earlier: Iterable[Earlier] | None = None) -> WorkItems:
        by_index = {index: self.processors[index].task for index in sorted(tasks)}
        return WorkItems(self.row_store, self.outputs, by_index, self.job.include, earlier)

    def foreseen_items(
        self, tasks: Collection[int], done: Collection[int] = (), earlier: Iterable[Earlier] | None = None
    ) -> WorkItems:
        """Items to plan with, in which each answer yet to come is at its longest. `earlier` is of the `done` tasks."""
        if not self.uses_earlier(tasks):
            return self.work_items(tasks)
        slots = self.outputs.slots
        fillers = {
            index: self._filler(column)
            for index, column in enumerate(self.outputs.columns)
            if slots[column.answer_index][0] not in done
        }
        nothing = Earlier((None,) * len(self.outputs.columns))

        def filled(number: int, known: Earlier) -> Earlier:
            cells = (f"{number}{fillers[i]}" if i in fillers else cell for i, cell in enumerate(known.cells))
            return Earlier(tuple(cells), [slot for slot in known.missing_slots if slots[slot][0] in done])

        rows = range(self.row_store.n_rows)
        return self.work_items(tasks, map(filled, rows, earlier or (nothing for _ in rows)))

    def deployment(self, model: JobModel, items: WorkItems, emit: Emit = lambda _: None) -> DeploymentSpec:
        """What the planner needs, to run these items on their model."""
        shape = model.info.shape
        shape = shape.with_images() if items.has_images and shape.tower else shape
        workload = measure_workload(items, shape.name, model.processors, emit)
        if workload is None:  # every sampled prompt will fail, but others may not
            tokens = None if self.uses_earlier(items.tasks) else 1  # the answers may be shorter than foreseen
            workload = with_answers_of(assumed_workload(shape, tokens, 0, items.count_to_run()), model.processors)
        return DeploymentSpec(model.info.checkpoint, shape, workload, model.constraints)

    def share_deadline(self, plan: Callable[[DeploymentSpec], Plan | None]) -> None:
        """Divide `--finish-within` among the models, by the time that each would take without it."""
        if len(self.models) < 2 or not (deadline := self.models[0].constraints.finish_within_seconds):
            return
        seconds = []
        for model in self.models:
            deployment = self.deployment(model, self.foreseen_items(model.processors))
            unhurried = plan(replace(deployment, constraints=replace(model.constraints, finish_within_seconds=None)))
            seconds.append(unhurried.seconds if unhurried and unhurried.fits else deadline)
        for model, own in zip(self.models, seconds, strict=True):
            model.constraints = replace(model.constraints, finish_within_seconds=deadline * own / sum(seconds))

    def _filler(self, column: OutputColumn) -> str:
        if column.type not in (str, object) or column.is_choice:
            return ""
        task, _ = self.outputs.slots[column.answer_index]
        return " a" * math.ceil(RETOKENIZED * self.processors[task].max_new_tokens)

    def _stages(self) -> Iterator[Stage]:
        done: set[int] = set()
        model = None
        while len(done) < len(self.processors):
            ready = {one: tasks for one in self.models if (tasks := self._ready(one, done))}
            if model is None or model not in ready:
                # A model that would have to come back later goes after one that can finish now.
                model = next((one for one in ready if self._can_finish(one, done)), next(iter(ready)))
            yield Stage(model, ready[model])
            done.update(ready[model])

    def _ready(self, model: JobModel, done: Collection[int]) -> tuple[int, ...]:
        return tuple(task for task in model.processors if task not in done and self._needs[task] <= set(done))

    def _can_finish(self, model: JobModel, done: set[int]) -> bool:
        return all(self._needs[task] <= done | model.processors.keys() for task in model.processors)
