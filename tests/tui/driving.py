"""Drive the real app through Textual's pilot, and read its screen as text."""

import asyncio
import contextlib
import functools
import time

from gpuplan.launcher.monitor.plan_preview import PlanPreview
from gpuplan.tui.app import Dashboard
from gpuplan.tui.screens.machine import MachineScreen
from gpuplan.tui.screens.run import RunScreen
from tests.support import scenes

SMALL, LARGE = (80, 24), (200, 60)


def driven(test):
    """Lets a test be a coroutine."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


def run_app(feed, cards=5, **options):
    machine = scenes.machine(cards, feed.state, [feed.state])
    return Dashboard(RunScreen(feed, machine), machine, **options)


def machine_app(machine, read_shape=scenes.llama, **options):
    return Dashboard(MachineScreen(machine), machine, PlanPreview(read_shape), **options)


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def text(self):
        """Textual has no public way to a screen's text."""
        return "".join(f"{strip.text.rstrip()}\n" for strip in self.app.screen._compositor.render_strips())

    @property
    def underlined(self):
        strips = self.app.screen._compositor.render_strips()
        return [part.text.strip() for strip in strips for part in strip if part.style and part.style.underline]

    def line(self, word):
        return next(line for line in self.text.splitlines() if word in line)

    async def settle(self):
        """A pane that grows asks for a new layout, which takes a few turns of the loop."""
        seen = []
        while seen[-3:] != [self.text] * 3:
            await self.pilot.pause(0.02)
            seen.append(self.text)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def sees(self, words):
        await self.until(lambda: words in self.text)
        await self.settle()

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def viewing(app, size=SMALL):
    async with app.run_test(size=size) as pilot:
        viewer = Viewer(pilot)
        await viewer.settle()
        yield viewer
