"""Failures that are shown to the user as a message and an exit status, never as a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable

ROWS_FAILED, INTERRUPTED = 4, 130  # the exit statuses that no exception stands for


class GpuplanError(Exception):
    """The job cannot go on. The message names the cause and the fix."""

    exit_status = 1


class BadInput(GpuplanError):
    """A job file, table, flag or model name is wrong."""

    exit_status = 2


class DoesNotFit(GpuplanError):
    """No layout fits the memory that is free."""

    exit_status = 3


class BadPrompt(Exception):
    """One row's prompt cannot be run. The row fails, and the run goes on."""

    def __init__(self, message: str) -> None:
        super().__init__(message.encode(errors="replace").decode())  # it may quote half of a surrogate pair


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or lists them if none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    is_flag = word.startswith("--")  # the dashes alone make any two flags look alike
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7 if is_flag else 0.55)
    if close:
        return f"Did you mean `{by_folded[close[0]]}`?"
    names = [name[:60] for name in by_folded.values()]
    return f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."


def first_line(error: BaseException) -> str:
    """Another library's exception, cut to what fits in one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:400] if lines else type(error).__name__


def require(module: str, purpose: str, package: str | None = None) -> None:
    require_all(purpose, [(module, package or module)])


def require_all(purpose: str, packages: Iterable[tuple[str, str]]) -> None:
    """Stop with one install command for all that are missing. Each is a module and the package that has it."""
    if missing := [package for module, package in packages if importlib.util.find_spec(module) is None]:
        which = f"{', '.join(missing)}, which {'is' if len(missing) == 1 else 'are'} not installed"
        raise GpuplanError(f"{purpose} needs {which}. Run: pip install {' '.join(missing)}")
