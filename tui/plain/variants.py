"""The result of `gpuplan try`, as plain text."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpuplan.planner.model.spec import precision_name
from gpuplan.planner.plan import Layout
from gpuplan.tui.plain.render import printable
from gpuplan.tui.plain.summary import estimate_text, figure_lines
from gpuplan.units import count, duration

MAX_CELL_CHARS = 100
MEASURES = {
    "exact": "the share of rows with equal answers",
    "word F1": "the mean F1 of the two answers' words",
    "entities": "the mean F1 of the two lists of entities",
    "cosine": "the mean cosine of the two vectors",
    "pearson": "Pearson's correlation of the two scores",
}


def changes_text(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={_short('' if value is None else value)}" for key, value in changes.items())


def variants_text(result: Mapping[str, Any]) -> str:
    lines = [f"On a sample of {count(result['rows'], 'row')}, with 95% intervals:"]
    for number, variant in enumerate(result["variants"], 1):
        lines += ["", f"{number}. {changes_text(variant['set'])}"]
        if number > 1:
            lines += _agreement_lines(variant)
        lines.append(f"  Whole table: {_plan_text(variant)}")
        if variant["rows_failed"]:
            lines.append(f"  {count(variant['rows_failed'], 'row')} failed")
        lines += figure_lines(variant["metrics"])
        for row in variant["differing"]:
            lines.append(f"  row {row['row']} differs: {_short('; '.join(row['input'].values()))}")
            lines += [f"    1. {changes_text(row['first'])}", f"    {number}. {changes_text(row['variant'])}"]
    return printable("\n".join(lines))


def _agreement_lines(variant: Mapping[str, Any]) -> Iterator[str]:
    if not variant["measure"]:
        yield "  It has no column of answers in common with 1."
        return
    yield f"  Agrees with 1: {_estimate(variant)}, {MEASURES[variant['measure']]}"
    if len(variant["columns"]) > 1:
        yield from (f"    {name}: {_estimate(one)}, {one['measure']}" for name, one in variant["columns"].items())


def _estimate(figures: Mapping[str, Any]) -> str:
    interval = None if figures["low"] is None else [figures["low"], figures["high"]]
    return estimate_text(figures["agreement"], interval, digits=5 if figures["measure"] == "cosine" else 3)


def _plan_text(variant: Mapping[str, Any]) -> str:
    if variant["seconds"] is None:
        return "it does not fit now"
    plans = (variant["plan"], *variant["plan"]["later"])
    return f"about {duration(variant['seconds'])}; {'; then '.join(map(_layout_text, plans))}"


def _layout_text(plan: Mapping[str, Any]) -> str:
    precision = precision_name(plan["dtype"], plan["quantization"], plan["fp8_activations"], plan["kv_dtype"] == "fp8")
    in_host = ", with weights in host memory" if plan["host_bytes"] else ""
    return f"{Layout(**plan['layout'])}, {precision}, {plan['path']} path{in_host}"


def _short(value: object) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= MAX_CELL_CHARS else f"{text[: MAX_CELL_CHARS - 3]}..."
