"""Whether a dashboard may take over the terminal. Asking this never imports Textual."""

import contextlib
import os


def has_terminal() -> bool:
    """Not in a pipe or a log, nor as a background job, which reading a key would suspend."""
    if os.environ.get("TERM", "dumb") in ("", "dumb"):
        return False
    with contextlib.suppress(OSError):
        return os.isatty(1) and os.isatty(2) and os.tcgetpgrp(2) == os.getpgrp()
    return False


def take_keyboard() -> None:
    """Standard input may be the table, which the supervisor has inherited by now."""
    if not os.isatty(0):
        os.dup2(2, 0)
        with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), 0)
