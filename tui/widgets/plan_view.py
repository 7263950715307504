"""A whole plan, with the content of `gpuplan plan`, in colour and wrapped to its page."""

from rich.console import Group
from rich.text import Text

from gpuplan.planner.plan import Plan
from gpuplan.tui import plan_content
from gpuplan.tui.styles import STRONG
from gpuplan.tui.widgets.kit.charts import bar
from gpuplan.tui.widgets.kit.lines import line, paragraphs
from gpuplan.tui.widgets.kit.page import titled_rows

TITLE_WIDTH = len("Warning")


def plan_view(plan: Plan) -> Group:
    overview = titled_rows(TITLE_WIDTH)
    for title, text in plan_content.overview(plan):
        overview.add_row(Text(title, STRONG), paragraphs(text))

    devices = titled_rows(TITLE_WIDTH)
    for placement in plan.placements:
        device = placement.device
        memory = bar(
            plan_content.memory_shares(placement), device.total_bytes, plan_content.BAR_WIDTH, plan_content.FREE_MARK
        )
        total = plan_content.memory_total(plan, placement)
        devices.add_row(line(device.label, STRONG), Text.assemble("[", memory, "] ", total))
        devices.add_row(Text(), Text(plan_content.memory_terms(placement)))

    explanation = titled_rows(TITLE_WIDTH)
    explanation.add_row(Text("Speed", STRONG), Text(plan_content.speed(plan)))
    for section in plan_content.explanation(plan):
        for index, item in enumerate(section.items):
            explanation.add_row(Text(section.title if index == 0 else "", STRONG), paragraphs(item, section.style))
    return Group(overview, Text(), devices, Text(plan_content.LEGEND), Text(), explanation)
