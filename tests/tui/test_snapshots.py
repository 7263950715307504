"""Whole screens, as text. `UPDATE_SNAPSHOTS=1 pytest tests/tui/test_snapshots.py` rewrites them."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import scenes
from tests.tui.driving import LARGE, SMALL, driven, machine_app, run_app, viewing


def busy_server(cards):
    run = scenes.running(cards)
    return machine_app(scenes.machine(cards, run, [run, replace(scenes.finished(cards), id="b07d1a55")]))


APPS = {
    "shared-server": lambda: machine_app(scenes.machine()),
    "one-card": lambda: busy_server(1),
    "sixteen-cards": lambda: busy_server(16),
    "loading": lambda: run_app(scenes.StillFeed(scenes.loading())),
    "run": lambda: run_app(scenes.StillFeed(scenes.running())),
    "judging": lambda: run_app(scenes.StillFeed(scenes.judging())),
    "recovery": lambda: run_app(scenes.StillFeed(scenes.recovering())),
    "recovery-on-sixteen": lambda: run_app(scenes.StillFeed(scenes.recovering(16)), 16),
    "failure": lambda: run_app(scenes.StillFeed(scenes.failed(), owned=False)),
}


@pytest.mark.parametrize("size", [SMALL, LARGE], ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("name", APPS)
@driven
async def test_a_screen_is_as_recorded(name, size):
    path = Path(__file__).with_name("snapshots") / f"{name}-{size[0]}x{size[1]}.txt"
    async with viewing(APPS[name](), size) as viewer:
        if os.environ.get("UPDATE_SNAPSHOTS"):
            path.write_text(viewer.text, encoding="utf-8")
        assert viewer.text == path.read_text(encoding="utf-8")
