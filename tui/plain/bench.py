"""A benchmark's report as a table, with a plot of its throughput."""

from typing import Any

from gpuplan.units import count, duration, size

PLOT_WIDTH = 50


def bench_text(report: dict[str, Any]) -> str:
    batches = report["batches"]
    table = [("batch", "latency", "ms a token", "tokens/s", "predicted", "peak memory", "predicted")]
    table += [
        (
            str(batch["sequences"]),
            f"{batch['latency_seconds']:.2f} s",
            f"{1000 / batch['tokens_per_second']:.2f}",
            f"{batch['tokens_per_second']:,.0f}",
            f"{batch['predicted_tokens_per_second']:,.0f}",
            size(batch["measured_peak_bytes"]),
            size(batch["predicted_peak_bytes"]),
        )
        for batch in batches
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    max_rate = max(batch[key] for batch in batches for key in ("tokens_per_second", "predicted_tokens_per_second"))
    lines = [
        f"Loaded in {duration(report['load_seconds'])} (predicted {duration(report['predicted_load_seconds'])}). "
        f"{report['input_tokens']:,} tokens in, {report['new_tokens']:,} out; "
        f"the median of {count(report['cycles'], 'cycle')}.",
        "",
        *("  ".join(map(str.rjust, row, widths)) for row in table),
        "",
        "batch  tokens a second: # measured, | predicted",
        *(f"{batch['sequences']:>5}  {_plot_line(batch, max_rate)}" for batch in batches),
    ]
    if report["recoveries"]:
        lines += ["", f"The figures include {count(len(report['recoveries']), 'fault')}, told of above."]
    return "\n".join(lines)


def _plot_line(batch: dict[str, Any], max_rate: float) -> str:
    bar = ("#" * round(PLOT_WIDTH * batch["tokens_per_second"] / max_rate)).ljust(PLOT_WIDTH + 1)
    mark = round(PLOT_WIDTH * batch["predicted_tokens_per_second"] / max_rate)
    return f"{bar[:mark]}|{bar[mark + 1 :]} {batch['tokens_per_second']:,.0f}"
