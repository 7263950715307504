"""The output's rows, in input order, from the spool and the journal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpuplan.job.outputs import EMPTY, NOT_REACHED, Answer
from gpuplan.launcher.journal import Journal
from gpuplan.launcher.model import Asker
from gpuplan.launcher.spool import Row, Spool

ERRORS_SHOWN = 3


@dataclass
class Tally:
    rows: Counter[str] = field(default_factory=Counter)
    errors: list[dict[str, object]] = field(default_factory=list)  # the first few

    def add(self, number: int, answers: Sequence[Answer]) -> None:
        errors = {answer.error for answer in answers}
        failure = next((a.error for a in answers if a.error not in (None, EMPTY, NOT_REACHED)), None)
        self.rows["failed"] += failure is not None
        self.rows["not_reached"] += failure is None and NOT_REACHED in errors
        self.rows["empty"] += errors == {EMPTY}
        self.rows["cut_off"] += any(answer.finish_reason == "length" for answer in answers)
        self.rows["truncated"] += any("truncated" in answer.extra for answer in answers)
        if failure and len(self.errors) < ERRORS_SHOWN:
            self.errors.append({"row": number, "error": failure})


def output_rows(spool: Spool, journal: Journal, askers: Sequence[Asker], tally: Tally) -> Iterator[Row]:
    outputs = spool.outputs
    empty, not_reached = Answer(error=EMPTY), Answer(error=NOT_REACHED)
    for number, (row, keys) in enumerate(spool.in_order(), 1):
        answers = [journal.answer(keys[at]) or not_reached if at in keys else empty for at in range(len(outputs.slots))]
        tally.add(number, answers)

        def prompt(task: int, row: Row = row) -> str:
            return askers[task].prompter.shown(spool.cells(task, row))

        yield (*(row[at] for at in outputs.kept), *outputs.cells(answers, prompt))
