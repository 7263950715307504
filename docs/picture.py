"""Make docs/dashboard.svg from the real app, drawing simulated cards and a scripted run: python -m docs.picture"""

import asyncio
import re
from pathlib import Path

from rich.terminal_theme import TerminalTheme

from gpuplan.tui.dashboard.app import Dashboard
from tests.tui import scenes
from tests.tui.driving import run_app, viewing

SIZE = 150, 40
# The app takes its terminal's colours, so the picture needs some: black, red, green, yellow, blue, magenta, cyan, white.
COLOURS = ("1b1f27", "f07178", "7fcf8a", "e8c170", "74a7f5", "c792ea", "62c4d0", "d8dde6")


def svg_of(app: Dashboard) -> str:
    """With the reader's own monospaced font in place of one from a CDN."""
    colours = [(red, green, blue) for red, green, blue in map(bytes.fromhex, COLOURS)]
    app.ansi_theme_dark = TerminalTheme(colours[0], colours[-1], colours, colours)
    svg = app.export_screenshot(title="gpuplan run (simulated cards and rows)")
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
    return "".join(f"{line.rstrip()}\n" for line in svg.splitlines() if line.strip())


async def main() -> None:
    async with viewing(run_app(scenes.StillFeed(scenes.recovering())), SIZE) as viewer:
        Path(__file__).with_name("dashboard.svg").write_text(svg_of(viewer.app))


if __name__ == "__main__":
    asyncio.run(main())
