import re
from dataclasses import replace

import pytest

from gpuplan.launcher.offline.browsing.saved_table import SavedTable
from gpuplan.tui.table_app import TableApp
from tests.support import scenes
from tests.support.inline import run_inline
from tests.tui.driving import driven, run_app, viewing
from tests.tui.test_run_screen import HOSTILE, HOSTILE_AS_SHOWN

LONG_NAME = "a_score_whose_name_is_a_good_deal_longer_than_its_cells"


@pytest.fixture(scope="module")
def output(tiny, tmp_path_factory):
    texts = ["one", HOSTILE, "too long " * 5000, "a Needle", "five"]
    rows = [{"size": size, "text": text} for size, text in zip(["10", "", "9.5", "-2", "10"], texts, strict=True)]
    tasks = {"t": {"fields": {LONG_NAME: "1..3"}}, "u": {"max_new_tokens": 1, "where": {"size": "< 0"}}}
    path = tmp_path_factory.mktemp("shown") / "out.jsonl"
    run_inline({"model": tiny("llama"), "prompt": "{text}", "tasks": tasks}, rows, output=path)
    return path


async def lists(viewer, *numbers):
    await viewer.until(lambda: tuple(map(int, re.findall(r"^[> ] +(\d)\b", viewer.text, re.MULTILINE))) == numbers)


@driven
async def test_it_searches_filters_sorts_and_counts(output):
    async with viewing(TableApp(SavedTable(output))) as viewer:
        await lists(viewer, 1, 2, 3, 4, 5)
        assert f"t_{LONG_NAME}" in viewer.underlined
        await viewer.press("slash", *"needle", "enter")
        await lists(viewer, 4)
        await viewer.press("escape", "f")
        await lists(viewer, 3)
        await viewer.press("c")
        await lists(viewer, 4)
        await viewer.press("escape", "left", "left", "o")
        await lists(viewer, 4, 3, 1, 5, 2)
        await viewer.press("o")
        await lists(viewer, 1, 5, 3, 4, 2)
        await viewer.press("s")
        await viewer.sees("(empty)")
        assert viewer.line("40.0%").split()[:2] == ["10", "2"]
        await viewer.press("escape", "escape", "q")
        assert viewer.app.return_code == 0


@driven
async def test_the_dashboard_opens_it_and_a_row_in_full_is_text(output):
    feed = scenes.StillFeed(replace(scenes.running(), output=str(output)))
    async with viewing(run_app(feed)) as viewer:
        await viewer.press("t", "down", "enter")
        assert HOSTILE_AS_SHOWN.replace("? 漢", "\ufffd 漢") in viewer.text
        await viewer.press("escape", "escape")
        feed.state = replace(feed.state, output="/nowhere/out.csv")
        await viewer.press("t")
        assert "has no table to show" in viewer.text
