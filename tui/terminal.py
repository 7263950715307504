"""What the terminal can do. Asking this never imports Textual."""

import contextlib
import io
import os
import sys


def has_terminal() -> bool:
    """True if a dashboard can open: not in a pipe or a log, nor in a background job, which a key read would suspend."""
    if os.environ.get("TERM", "dumb") in ("", "dumb"):
        return False
    with contextlib.suppress(OSError):
        return os.isatty(1) and os.isatty(2) and os.tcgetpgrp(2) == os.getpgrp()
    return False


def print_in_any_locale() -> None:
    """Make stdout print a character that its encoding lacks as an escape, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caller may have replaced it, or closed it
        sys.stdout.reconfigure(errors="backslashreplace")


def take_keyboard() -> None:
    """Point stdin at the terminal. It may have been the table, which the supervisor has inherited by now."""
    if not os.isatty(0):
        os.dup2(2, 0)
        with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), 0)


def print_path(path: str | os.PathLike[str]) -> None:
    """Print a path as its own bytes, with no escapes, so that a script can open it."""
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    sys.stdout.flush()
