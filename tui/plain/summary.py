"""A run's report, as the plain text that ends it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpuplan.launcher.ipc.report import CutFigures, ReportSummary, ScoreSummary
from gpuplan.tui.bars import EIGHTHS
from gpuplan.tui.plain.render import printable
from gpuplan.units import count, duration

MAX_HISTOGRAM_WIDTH = 20
MAX_LABELS = 6  # of a column's commonest
MAX_GROUP_CHARS = 40
MAX_LABELS_WITH_SHARES = 3
_NOT_MEASURES = ("count", "intervals", "by")


def summary_text(report: ReportSummary) -> str:
    answered = report["rows"] - report["rows_failed"] - report["rows_not_reached"] - report["rows_empty"]
    answered -= report.get("rows_left_out", 0)
    headline = f"Answered {answered:,} of {count(report['rows'], 'row')}"
    if report["rows_resumed"]:
        headline += f" ({report['rows_resumed']:,} from the journal)"
    if seconds := report["generate_seconds"]:
        headline += f" in {duration(seconds)}, after a load of {duration(report['load_seconds'])}"
        tokens, unit = (
            (report["new_tokens"], "new tokens") if report["new_tokens"] else (report["prompt_tokens"], "tokens")
        )
        headline += f": {tokens / seconds:,.0f} {unit}/s"
    partly_empty = report["rows_with_empty_cells"] - report["rows_empty"]  # so that no row is counted twice
    remarks = [
        (report["rows_empty"], "passed over, as the prompt's cells are empty"),
        (report.get("rows_left_out", 0), "left out by `where`"),
        (partly_empty, "had an empty cell in the prompt"),
        *_cut_remarks(report),
        (report["rows_failed"], "failed; the `error` column says why, and the same command tries again"),
    ]
    lines = [f"{headline}."]
    lines += [f"  {count(rows, 'row')} {remark}" for rows, remark in remarks if rows > 0]
    lines += [f"    row {error['row']}: {error['error']}" for error in report["errors"]]
    lines += figure_lines(report)
    if report["rows_not_reached"]:
        lines.append(
            f"Stopped with {count(report['rows_not_reached'], 'row')} to go. "
            "Run the same command to resume (without --fresh)."
        )
    return printable("\n".join(lines))


def _cut_remarks(report: ReportSummary) -> Iterator[tuple[int, str]]:
    """What was cut short in each task, and in how many rows."""
    whole_job = CutFigures(
        input=report["rows_truncated"], thinking=0, answer=report["rows_cut_off"], answer_limit="`max_new_tokens`"
    )
    for column, cut in report.get("cut", {"cut": whole_job}).items():  # an older run's record has only the totals
        where = "" if column == "cut" else f" (see `{column}`)"
        yield cut["input"], f"with a cell shortened to fit the context{where}"
        yield cut["thinking"], f"with thinking cut off; raise `thinking_budget` for all of it{where}"
        yield cut["answer"], f"cut off at the token limit; raise {cut['answer_limit']} for whole answers{where}"


def figure_lines(report: Mapping[str, Any]) -> Iterator[str]:
    """A report's scores, agreements and differences. Their 95% intervals are in brackets."""
    name_width = max(map(len, report["scores"]), default=0)
    for name, score in report["scores"].items():
        yield f"  {name:<{name_width}}  {_score_text(score)}".rstrip()
        yield from _group_lines(score, _mean_text)
    for name, measures in report.get("agreement", {}).items():
        yield f"  {name} agrees: {_agreement_text(measures)}"
        yield from _group_lines(measures, _agreement_text)
    for one in report.get("differences", ()):
        interval = None if one["low"] is None else [one["low"], one["high"]]
        yield f"  {one['first']} less {one['second']}: {one['measure']} {estimate_text(one['difference'], interval)}"


def estimate_text(value: float | None, interval: Sequence[float] | None, digits: int = 3) -> str:
    if value is None:
        return "undefined"
    bounds = f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else ""
    return f"{value:.{digits}f}{bounds}"


def _group_lines(figures: Mapping[str, Any], text_of: Callable[[Mapping[str, Any]], str]) -> Iterator[str]:
    for column, groups in figures.get("by", {}).items():
        names = [" ".join(group.split())[:MAX_GROUP_CHARS] for group in groups]
        width = max(map(len, names), default=0)
        for name, own in zip(names, groups.values(), strict=True):
            yield f"    {column} {name:<{width}}  {text_of(own)}"


def _agreement_text(figures: Mapping[str, Any]) -> str:
    intervals = figures.get("intervals", {})
    measures = (name for name in figures if name not in _NOT_MEASURES)
    texts = [f"{name} {estimate_text(figures[name], intervals.get(name))}" for name in measures]
    return "  ".join([*texts, f"n {figures['count']:,.0f}"])


def _mean_text(score: Mapping[str, Any]) -> str:
    deviation = "" if score["std"] is None else f"  sd {score['std']:.3f}"
    return (
        f"mean {estimate_text(score['mean'], score.get('intervals', {}).get('mean'))}{deviation}  n {score['count']:,}"
    )


def _score_text(score: ScoreSummary) -> str:
    histogram, intervals = score["histogram"], score.get("intervals")
    if score["mean"] is not None:
        return f"{_mean_text(score)}  {histogram_text(histogram)}"
    text = commonest_text(histogram)
    if intervals and len(histogram) <= MAX_LABELS_WITH_SHARES:
        shares = {label: estimate_text(histogram[label] / score["count"], intervals[label], 2) for label in intervals}
        text = ", ".join(f"{label} {histogram[label]:,} ({share})" for label, share in shares.items())
    return f"n {score['count']:,}  {text}"


def commonest_text(histogram: dict[str, int]) -> str:
    commonest = sorted(histogram.items(), key=lambda item: -item[1])[:MAX_LABELS]
    return ", ".join(f"{label} {rows:,}" for label, rows in commonest)


def histogram_text(histogram: dict[str, int]) -> str:
    bins = list(histogram)
    counts = list(histogram.values())
    bins_per_cell = math.ceil(len(bins) / MAX_HISTOGRAM_WIDTH)
    cells = [sum(counts[start : start + bins_per_cell]) for start in range(0, len(counts), bins_per_cell)]
    chart = "".join(EIGHTHS[math.ceil(8 * rows / max(cells))] for rows in cells)
    upper_edge = "1.0" if "0.9" in histogram else bins[-1]  # a bin of fractions is named for its lower edge
    return f"{bins[0]} [{chart}] {upper_edge}"
