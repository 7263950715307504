"""Debug logging, for `--verbose`. Modules log through `logging.getLogger(__name__)`, and never log users' text."""

import logging
import os

VARIABLE = "GPUPLAN_VERBOSE"  # the supervisor and the workers inherit it


def is_verbose() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


def configure_logging(verbose: bool = False) -> None:
    """Send debug lines to stderr, here and in the processes started from here, if asked now or by the variable."""
    if verbose:
        os.environ[VARIABLE] = "1"
    logger = logging.getLogger("gpuplan")
    if not is_verbose() or logger.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s[%(process)d] %(message)s", "%F %T"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
