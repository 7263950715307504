"""Make docs/dashboard.svg from the real app, drawing simulated cards and a scripted run: python -m docs.picture"""

import asyncio
import re
from pathlib import Path

from gpuplan.tui.app import Dashboard
from tests.support import scenes
from tests.tui.driving import run_app, viewing

SIZE = 150, 40


def svg_of(app: Dashboard) -> str:
    """With the reader's own monospaced font in place of one from a CDN."""
    svg = app.export_screenshot(title="gpuplan run (simulated cards and rows)")
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
    return "".join(f"{line.rstrip()}\n" for line in svg.splitlines() if line.strip())


async def main() -> None:
    async with viewing(run_app(scenes.StillFeed(scenes.recovering())), SIZE) as viewer:
        Path(__file__).with_name("dashboard.svg").write_text(svg_of(viewer.app))


if __name__ == "__main__":
    asyncio.run(main())
