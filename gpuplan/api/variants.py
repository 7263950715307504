"""`gpuplan try`: run a job's variants on one sample, and compare each with the first."""

import hashlib
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuplan.api.options import Options
from gpuplan.api.planner import PrintablePlan, plan
from gpuplan.api.runner import EventPrinter, follow, run_config
from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.job.metrics.likeness import Alike, compare
from gpuplan.job.output.answers import Likeness
from gpuplan.job.spec.job import Job, read_job_or_model
from gpuplan.job.table import cell_text
from gpuplan.job.table.cells import json_value
from gpuplan.job.table.columns import fold
from gpuplan.launcher.client import SupervisorClient
from gpuplan.launcher.frontend.kinds import with_usual_input
from gpuplan.launcher.ipc.commands import Data, RunConfig
from gpuplan.launcher.ipc.events import Finished
from gpuplan.tui.plain.render import printable
from gpuplan.tui.plain.variants import changes_text

DIFFERING_ROWS = 3
_CHOOSE_ROWS = ("limit", "sample", "shard", "seed", "delimiter", "encoding", "header_row", "sheet", "quoting")


@dataclass(frozen=True)
class Variant:
    changes: Mapping[str, Any]  # what sets it apart
    job: Job
    options: Mapping[str, Any]

    @classmethod
    def of(
        cls, source: str, keys: Mapping[str, Any], options: Mapping[str, Any], changes: Mapping[str, Any]
    ) -> "Variant":
        """A change whose name is a flag's counts as that flag, and any other as a job key."""
        by_flag = {name: name.removeprefix("--").replace("-", "_") for name in changes}
        if fixed := next((name for name in changes if by_flag[name] in _CHOOSE_ROWS), None):
            raise BadInput(f"`{fixed}` chooses the rows, which all variants share, so it cannot vary.")
        flags = {by_flag[name]: value for name, value in changes.items() if by_flag[name] in Options.model_fields}
        own_keys = {name: value for name, value in changes.items() if by_flag[name] not in flags}
        return cls(changes, with_usual_input(read_job_or_model(source, {**keys, **own_keys})), {**options, **flags})

    def plan(self, data: Data, **options: Any) -> PrintablePlan:
        try:
            return plan(self.job, data, **{**self.options, **options})
        except BadInput as error:
            raise BadInput(f"with {changes_text(self.changes)}: {error}") from None

    def config(self, data: Data) -> RunConfig:
        """Its run on the sample. All variants have one seed, and so one sample; each has a journal of its own."""
        job = self.job.model_copy(update={"seed": self.job.seed or 0})
        config = run_config(job, data, Options.of(self.options), None, None)
        flags = sorted((name, str(value)) for name, value in self.options.items())
        name = f"{config.folder.name}-{hashlib.sha256(ascii(flags).encode()).hexdigest()[:12]}"
        return replace(config, folder=config.folder.with_name(name))


def try_variants(variants: Sequence[Variant], source: str | tuple[str, ...]) -> dict[str, Any]:
    """The command's JSON. Every variant is checked before any is loaded, and an interrupted call resumes."""
    data = Data(source)
    for variant in variants:
        if not (planned := variant.plan(data)).fits:
            raise DoesNotFit(f"with {changes_text(variant.changes)}: {planned.refusal}")
    configs = [variant.config(data) for variant in variants]
    runs = []
    for number, (variant, config) in enumerate(zip(variants, configs, strict=True), 1):
        print(printable(f"Variant {number} of {len(variants)}: {changes_text(variant.changes)}"), file=sys.stderr)
        runs.append(follow(SupervisorClient(config), EventPrinter(quiet=False), Finished))
        if runs[-1].report["rows_not_reached"]:
            raise GpuplanError("the run was stopped from outside. The same command resumes.")
        print(file=sys.stderr)
    entries = []
    for variant, run in zip(variants, runs, strict=True):
        whole = variant.plan(data, sample=None)  # by now the sample has taught the planner its speed and lengths
        figures = {name: run.report.get(name) for name in ("scores", "agreement", "differences")}
        entries.append(
            {"set": dict(variant.changes)}
            | _compared(runs[0], run, variants[0].job)
            | {"rows_failed": run.report["rows_failed"], "metrics": figures}
            | {"seconds": sum(one.seconds for one in (whole, *whole.later)) if whole.fits else None}
            | {"plan": whole.to_json()}
        )
    for config in configs:
        shutil.rmtree(config.folder, ignore_errors=True)
    return {"rows": runs[0].report["rows"], "variants": entries}


def _compared(first: Finished, other: Finished, job: Job) -> dict[str, Any]:
    """A run's agreement with the first: in each column of answers that both have, and as a whole.

    As a whole it is the share of rows in which all typed answers are equal; with none of those, the last column's.
    """
    likenesses = {name: how for name, how in first.results.items() if other.results.get(name) == how}
    cells = {name: list(zip(_column(first, name), _column(other, name), strict=True)) for name in likenesses}
    columns = {name: _figures(how, _answered(cells[name])[1]) for name, how in likenesses.items()}
    if not likenesses:
        return {"agreement": None, "low": None, "high": None, "measure": None, "columns": {}, "differing": []}
    deciding = [name for name, how in likenesses.items() if how == "exact"] or list(likenesses)[-1:]
    how = likenesses[deciding[0]]
    rows, pairs = _answered(list(zip(_together(first, deciding), _together(other, deciding), strict=True)))
    alike = compare(how, pairs)
    worst = sorted((pair for pair in zip(alike.distances, rows, strict=True) if pair[0] > 0), key=lambda pair: -pair[0])
    differing = [
        {
            "row": first.chosen[row] + 1,
            "input": dict(_inputs(first, row, job)),
            "first": {name: _shown(cells[name][row][0], how) for name in deciding},
            "variant": {name: _shown(cells[name][row][1], how) for name in deciding},
        }
        for _, row in worst[:DIFFERING_ROWS]
    ]
    if other is first:  # it is no estimate
        alike = Alike(1.0, [1.0, 1.0], ())
    return _as_json(how, alike) | {"columns": columns, "differing": differing}


def _column(run: Finished, name: str) -> list[object]:
    index = len(run.kept) + run.columns.index(name)
    return [row[index] for row in run.rows]


def _together(run: Finished, names: Sequence[str]) -> list[object]:
    """Each row's cells in these columns, as one. None where all are."""
    if len(names) == 1:
        return _column(run, names[0])
    rows = zip(*(_column(run, name) for name in names), strict=True)
    return [None if all(cell is None for cell in cells) else cells for cells in rows]


def _answered(pairs: Sequence[tuple[object, object]]) -> tuple[list[int], list[tuple[object, object]]]:
    """The rows that either run has answered, and their cells."""
    rows = [row for row, (one, other) in enumerate(pairs) if one is not None or other is not None]
    return rows, [pairs[row] for row in rows]


def _figures(how: Likeness, pairs: Sequence[tuple[object, object]]) -> dict[str, Any]:
    return _as_json(how, compare(how, pairs))


def _as_json(how: Likeness, alike: Alike) -> dict[str, Any]:
    low, high = alike.interval or (None, None)
    return {"agreement": alike.value, "low": low, "high": high, "measure": how}


def _inputs(run: Finished, row: int, job: Job) -> Iterator[tuple[str, str]]:
    """The row's cells that prompts read, as far as the job keeps them."""
    read = set(map(fold, job.input_columns))
    return ((name, cell_text(cell)) for name, cell in zip(run.kept, run.rows[row], strict=False) if fold(name) in read)


def _shown(cell: object, how: Likeness) -> object:
    return "(a vector)" if how == "cosine" and cell is not None else json_value(cell)
