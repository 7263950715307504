"""What the terminal can do. Asking this never imports Textual."""

import codecs
import contextlib
import io
import os
import sys


def has_terminal() -> bool:
    """Not in a pipe or a log, nor as a background job, which reading a key would suspend."""
    if os.environ.get("TERM", "dumb") in ("", "dumb"):
        return False
    with contextlib.suppress(OSError):
        return os.isatty(1) and os.isatty(2) and os.tcgetpgrp(2) == os.getpgrp()
    return False


def print_in_any_locale() -> None:
    """A character that the locale lacks prints as an escape, and a file name's stray bytes as they came."""
    codecs.register_error("gpuplan-escape", _escape)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="gpuplan-escape")


def _escape(error: UnicodeError) -> tuple[str | bytes, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def take_keyboard() -> None:
    """Standard input may be the table, which the supervisor has inherited by now."""
    if not os.isatty(0):
        os.dup2(2, 0)
        with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), 0)
