"""The Rich styles of the dashboard's text. They use only the terminal's own colours, so a light theme is legible."""

FAINT = "dim"
STRONG = "bold"
KEY = "bold cyan"
ACCENT = "cyan"
GOOD = "green"
WARNING = "yellow"
BAD = "red"
OURS = "green"
NEIGHBOURS = ("bright_blue", "yellow", "cyan", "magenta")
