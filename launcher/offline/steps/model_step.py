"""The step that answers one group's prompts with its model."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuplan.job.output.answers import UNANSWERED, Answer, judged
from gpuplan.launcher.ipc.events import Notice, Planned
from gpuplan.launcher.ipc.report import StepReport
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.output.output_rows import OutputRows
from gpuplan.launcher.offline.steps.base import JobStep, RunContext
from gpuplan.launcher.offline.steps.model_run import ModelRun
from gpuplan.launcher.offline.steps.trackers import TaskTracker
from gpuplan.launcher.offline.storage.task_items import TaskItems
from gpuplan.launcher.offline.storage.work_items import Earlier
from gpuplan.units import count


class ModelStep(JobStep):
    """Resumes from the journal, and has its model answer every work item that is still open."""

    def __init__(
        self, context: RunContext, chain: Chain, index: int, runs: Sequence[ModelRun], rows: OutputRows
    ) -> None:
        """`index` is its group's. `rows` gives the answers of the steps before it."""
        self.context = context
        self.chain = chain
        self.index = index
        model, self.tasks = chain.groups[index]
        self.model_run = next(run for run in runs if run.model is model)
        self.resumed_rows = bytearray(context.row_store.n_rows)  # 1 where the journal had all of a row's answers
        self.new_rows = bytearray(context.row_store.n_rows)  # 1 where it lacked any
        self._others = [run for run in runs if run is not self.model_run]
        self._rows = rows
        self._later_tasks = [
            task for group in chain.groups[index + 1 :] if group.model is model for task in group.tasks
        ]
        self._items: TaskItems | None = None
        self._tracker: TaskTracker | None = None

    @property
    def items(self) -> TaskItems:
        """Made at first use, from the earlier steps' answers as they are then."""
        return self._items or self._make_items(lambda _: None)

    @property
    def made_items(self) -> TaskItems | None:
        return self._items

    @property
    def waiting_to_begin(self) -> bool:
        return self._tracker is None and (self._items is None or self._items.open_count() > 0)

    @property
    def has_new_answers(self) -> bool:
        return self._tracker is not None and self._tracker.prompt_tokens > 0

    def answers_by_row(self) -> Iterator[dict[int, Answer]]:
        """For each row, its journalled answers by their index in the row."""
        items = self.items
        section = self.model_run.answers
        limits = [self.chain.processors[task].unasked_limit for task, _ in self.chain.outputs.samples]
        for keys in items.keys_by_row():
            yield {
                answer_index: judged(section.answer(key) or UNANSWERED, limits[answer_index])
                for answer_index, key in keys.items()
            }

    def reset(self) -> None:
        self._items = None

    def run(self) -> None:
        context, model_run = self.context, self.model_run
        if context.control.stop_requested and self.index:
            return
        with context.control.deferred(False):
            if len(self.chain.groups) > 1:
                names = ", ".join(self.chain.task_names[task] for task in self.tasks)
                context.emit(
                    Notice(f"Step {self.index + 1} of {len(self.chain.groups)}: {names}, with {self._model_name}.")
                )
            items = self._make_items(lambda text: context.emit(Notice(text)))
            if all(task.where for task in items.tasks.values()):
                context.emit(
                    Notice(f"`where` leaves {items.count_rows():,} of {count(items.num_rows, 'row')} to answer.")
                )
        if items.open_count():
            self._load(items)
            self._tracker = model_run.tracker(items)
            model_run.answer(self._tracker, stays_loaded=bool(self._later_tasks))
        if not self._later_tasks:
            model_run.close()

    def step_report(self) -> StepReport:
        tracker = self._tracker
        return StepReport(
            tasks=[self.chain.task_names[task] for task in self.tasks],
            model=self._model_name,
            rows_resumed=sum(self.resumed_rows),
            prompt_tokens=tracker.prompt_tokens if tracker else 0,
            computed_prompt_tokens=tracker.computed_prompt_tokens if tracker else 0,
            new_tokens=tracker.new_tokens if tracker else 0,
            load_seconds=tracker.load_seconds if tracker else 0.0,
            generate_seconds=tracker.generate_seconds if tracker else 0.0,
            devices=tracker.device_peaks() if tracker else [],
            plan=tracker.pool.plan.to_json() if tracker else self.model_run.journalled_plan,
        )

    @property
    def _model_name(self) -> str:
        return self.model_run.model.source.model

    def _earlier(self, tasks: Sequence[int]) -> Iterable[Earlier] | None:
        return self._rows.earlier(tasks) if self.chain.uses_earlier(tasks) else None

    def _make_items(self, say: Callable[[str], None]) -> TaskItems:
        items = self.chain.work_items(self.tasks, self._earlier(self.tasks))
        if text := self.model_run.resume(items, f" of {self._model_name}" if self._others else ""):
            say(text)
        self._items = items
        self._note_resumed_rows(items)
        return items

    def _note_resumed_rows(self, items: TaskItems) -> None:
        self.resumed_rows = items.finished_rows()
        self.new_rows = bytearray(map(bool, items.open_by_row()))

    def _load(self, items: TaskItems) -> None:
        """Keep the model as an earlier step left it, or load it with room for later steps too."""
        context, chain, model_run = self.context, self.chain, self.model_run
        model = model_run.model
        with context.control.deferred(False):
            deployment = model.deployment(chain.measured_prompts(model, items, context.emit))
            if model_run.suits(deployment):
                if chain.groups[self.index - 1].model is not model:
                    context.emit(Planned(model_run.plan))
                return
            if self._later_tasks:
                tasks = (*self.tasks, *self._later_tasks)
                done = [task for group in chain.groups[: self.index] for task in group.tasks]
                foreseen = chain.foreseen_items(tasks, done, self._earlier(tasks))
                foreseen.close_answered(model_run.answers.answered)
                deployment = deployment.covering(
                    model.deployment(chain.measured_prompts(model, foreseen, context.emit))
                )
        section = model_run.answers.name
        model_run.load(deployment, self._others)
        if model_run.answers.name != section:
            items.close_answered(model_run.answers.answered)
            self._note_resumed_rows(items)
        if self._tracker is None and model_run.plan.backend.prefix_caching:
            for advice in column_order_advice(items):
                context.emit(Notice(advice))
