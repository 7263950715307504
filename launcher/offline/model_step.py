"""The step that answers one stage's prompts with its model."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuplan.job.answers import UNANSWERED, Answer
from gpuplan.launcher.ipc.events import Notice, Recovery
from gpuplan.launcher.ipc.report import StepReport
from gpuplan.launcher.offline.answer_lengths import remember_lengths
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.feeder import Feeder
from gpuplan.launcher.offline.model_run import ModelRun
from gpuplan.launcher.offline.output_rows import OutputRows
from gpuplan.launcher.offline.report import device_peaks
from gpuplan.launcher.offline.steps import JobStep, ModelThinks, RunContext, StartAgain
from gpuplan.launcher.offline.work_items import Earlier, WorkItems
from gpuplan.launcher.pool.driver import PoolDriver
from gpuplan.launcher.pool.interface import WorkerPool


class ModelStep(JobStep):
    """Resumes from the journal, and drives its model's pool until every open work item has an answer."""

    def __init__(
        self, context: RunContext, chain: Chain, index: int, runs: Sequence[ModelRun], rows: OutputRows
    ) -> None:
        """`index` is its stage's. `rows` gives the answers of the steps before it."""
        self.context = context
        self.chain = chain
        self.index = index
        model, self.tasks = chain.stages[index]
        self.model_run = next(run for run in runs if run.model is model)
        self.resumed_rows = bytearray(context.row_store.n_rows)  # 1 where the journal had all of a row's answers
        self.new_rows = bytearray(context.row_store.n_rows)  # 1 where it lacked any
        self._others = [run for run in runs if run is not self.model_run]
        self._rows = rows
        self._later_tasks = [
            task for stage in chain.stages[index + 1 :] if stage.model is model for task in stage.tasks
        ]
        self._items: WorkItems | None = None
        self._feeder: Feeder | None = None
        self._pool: WorkerPool | None = None

    @property
    def items(self) -> WorkItems:
        """Made at first use, from the earlier steps' answers as they are then."""
        return self._items or self._make_items(lambda _: None)

    @property
    def waiting_to_begin(self) -> bool:
        return self._feeder is None and (self._items is None or self._items.open_count() > 0)

    @property
    def has_new_answers(self) -> bool:
        return self._feeder is not None and self._feeder.prompt_tokens > 0

    def answers_by_row(self) -> Iterator[dict[int, Answer]]:
        """For each row, its journalled answers by their slot."""
        items = self.items
        section = self.model_run.answers
        judges = [self.chain.processors[task].judged for task, _ in self.chain.outputs.slots]
        for keys in items.keys_by_row():
            yield {slot: judges[slot](section.answer(key) or UNANSWERED) for slot, key in keys.items()}

    def reset(self) -> None:
        self._items = None

    def run(self) -> None:
        context, model_run = self.context, self.model_run
        if context.control.stop_requested and self.index:
            return
        with context.control.deferred(False):
            if len(self.chain.stages) > 1:
                names = ", ".join(self.chain.task_names[task] for task in self.tasks)
                context.emit(
                    Notice(f"Step {self.index + 1} of {len(self.chain.stages)}: {names}, with {self._model_name}.")
                )
            items = self._make_items(lambda text: context.emit(Notice(text)))
        if items.open_count():
            self._pool = pool = self._loaded_pool(items)
            self._answer_rows(items, pool)
        if not self._later_tasks:
            model_run.close()

    def step_report(self) -> StepReport:
        feeder, pool = self._feeder, self._pool
        return StepReport(
            tasks=[self.chain.task_names[task] for task in self.tasks],
            model=self._model_name,
            rows_resumed=sum(self.resumed_rows),
            prompt_tokens=feeder.prompt_tokens if feeder else 0,
            computed_prompt_tokens=feeder.computed_prompt_tokens if feeder else 0,
            new_tokens=feeder.new_tokens if feeder else 0,
            load_seconds=feeder.load_seconds if feeder else 0.0,
            generate_seconds=feeder.generate_seconds if feeder else 0.0,
            devices=device_peaks(pool) if pool else [],
            plan=pool.plan.to_json() if pool else self.model_run.journalled_plan,
        )

    @property
    def _model_name(self) -> str:
        return self.model_run.model.source.model

    def _earlier(self, tasks: Sequence[int]) -> Iterable[Earlier] | None:
        return self._rows.earlier(self.index, tasks) if self.chain.uses_earlier(tasks) else None

    def _make_items(self, say: Callable[[str], None]) -> WorkItems:
        items = self.chain.work_items(self.tasks, self._earlier(self.tasks))
        if text := self.model_run.resume(items, f" of {self._model_name}" if self._others else ""):
            say(text)
        self._items = items
        self._note_resumed_rows(items)
        return items

    def _note_resumed_rows(self, items: WorkItems) -> None:
        self.resumed_rows = items.finished_rows()
        self.new_rows = bytearray(map(bool, items.open_by_row()))

    def _loaded_pool(self, items: WorkItems) -> WorkerPool:
        """The model's pool: the one that an earlier step left, or a new one that has room for later steps too."""
        context, chain, model_run = self.context, self.chain, self.model_run
        with context.control.deferred(False):
            deployment = chain.deployment(model_run.model, items, context.emit)
            if model_run.pool and model_run.suits(deployment):
                if chain.stages[self.index - 1].model is not model_run.model:
                    model_run.show_plan()
                return model_run.pool
            if self._later_tasks:
                tasks = (*self.tasks, *self._later_tasks)
                done = [task for stage in chain.stages[: self.index] for task in stage.tasks]
                foreseen = chain.foreseen_items(tasks, done, self._earlier(tasks))
                foreseen.close_answered(model_run.answers.answered)
                deployment = deployment.covering(chain.deployment(model_run.model, foreseen, context.emit))
        section = model_run.answers.name
        pool = model_run.load(deployment, self._others)
        if model_run.answers.name != section:
            items.close_answered(model_run.answers.answered)
            self._note_resumed_rows(items)
        if self._feeder is None and pool.plan.backend.prefix_caching:
            for advice in column_order_advice(items):
                context.emit(Notice(advice))
        return pool

    def _answer_rows(self, items: WorkItems, pool: WorkerPool) -> None:
        """Drive the pool to the end. If float16 overflows and a wider dtype fits, the job starts again in that."""
        context, model_run = self.context, self.model_run
        self._feeder = feeder = Feeder(context, items, model_run.answers, model_run.model.processors, pool)
        feeder.stops_on_overflow = feeder.dtype == "float16" and model_run.model.constraints.dtype == "auto"
        driver = PoolDriver(pool, feeder)
        keeps_pool = False
        try:
            driver.run()
            if feeder.stops_on_overflow and feeder.overflowed:
                if wider := model_run.wider_precision():
                    text = f"The model overflows float16; starting the job again in {wider.dtype}"
                    context.emit(Recovery("dtype_widened", text))
                    model_run.start_again(wider)
                    raise StartAgain
                text = "The model overflows float16, and no wider dtype fits: those rows fail."
                context.emit(Notice(text, warning=True))
                feeder.stops_on_overflow = False
                driver.run()
            if feeder.saw_thinking:
                raise ModelThinks(self._model_name)
            keeps_pool = bool(self._later_tasks) and not context.control.stop_requested
        finally:
            if not keeps_pool:
                driver.close()
                model_run.pool = None
            feeder.save()
        remember_lengths(pool.plan.shape.name, feeder.answer_lengths)
