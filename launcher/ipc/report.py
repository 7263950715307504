"""The types of a run's report. They are its JSON as it is written, which docs/commands.md lists."""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard library's before Python 3.12


class RowError(TypedDict):
    row: int  # counted from 1
    error: str


class ScoreSummary(TypedDict):
    count: int
    mean: float | None  # None for a column of labels
    std: float | None
    histogram: dict[str, int]
    intervals: NotRequired[dict[str, list[float] | None]]  # of `mean`, or of each label's share. Not while it runs
    by: NotRequired[dict[str, dict[str, dict[str, Any]]]]  # by column and group: count, mean, std and intervals


class Difference(TypedDict):
    """A measure of the prediction `first`, less that of `second`."""

    measure: str
    first: str
    second: str
    difference: float
    low: float | None
    high: float | None


class DevicePeak(TypedDict):
    index: int
    node: str | None
    predicted_peak_bytes: int
    measured_peak_bytes: int


class RecoveryRecord(TypedDict):
    kind: str
    text: str
    devices: tuple[int, ...]


class CutFigures(TypedDict):
    """How many rows of one task had each part cut short."""

    input: int
    thinking: int
    answer: int
    answer_limit: str  # what to raise, for whole answers


class RowFigures(TypedDict):
    rows: int
    rows_failed: int
    rows_not_reached: int
    rows_empty: int
    rows_left_out: NotRequired[int]
    rows_cut_off: int
    rows_truncated: int
    cut: NotRequired[dict[str, CutFigures]]  # by each task's `cut` column
    rows_resumed: int
    rows_with_empty_cells: int
    errors: list[RowError]  # the first few
    scores: dict[str, ScoreSummary]  # by column
    agreement: NotRequired[dict[str, dict[str, Any]]]  # by prediction: each measure, count, intervals and by
    differences: NotRequired[list[Difference]]


class WorkFigures(TypedDict):
    """Of this run alone, not of the runs that it resumed."""

    prompt_tokens: int
    computed_prompt_tokens: NotRequired[int]  # a run record from an earlier release has none
    new_tokens: int
    load_seconds: float
    generate_seconds: float
    devices: list[DevicePeak]


class StepReport(WorkFigures):
    """Of the tasks that ran together on one model."""

    tasks: list[str]
    model: str
    rows_resumed: int
    plan: dict[str, Any] | None


class ModelRecord(TypedDict):
    name: str
    commit: str | None  # None for a folder
    adapter: "ModelRecord | None"


class Provenance(TypedDict):
    """What a paper needs, to say how the table was made."""

    job: dict[str, Any]  # a job file: the keys that were given, with the precision, commits and seed that were used
    models: list[ModelRecord]
    engines: list[str | None]  # for each model. None if it has no answers, or an earlier release made them all
    seed: int | None  # None if no model has run
    versions: dict[str, str | None]


class ReportSummary(RowFigures, WorkFigures):
    """What a viewer keeps of a report. It has the plan and the recoveries already."""

    output: str | None
    bertscore_plan: dict[str, Any] | None


class Report(ReportSummary):
    warnings: list[str]
    recoveries: list[RecoveryRecord]
    plan: dict[str, Any] | None  # `Plan.to_json()`, of the first step
    steps: list[StepReport]
    provenance: Provenance
