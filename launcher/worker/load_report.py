"""Recover the cause of a failed load from transformers' load report.

transformers swallows an exception that is raised while it quantizes a matrix or fuses experts. It logs the traceback
in a report, and raises an error that only points there. Running out of memory must be told from the other causes,
since it can be recovered from.
"""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO

import transformers

# The last line of a traceback, after its indented frames.
_EXCEPTION_LINE = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)+(.+)")


@contextmanager
def conversion_errors_raised() -> Iterator[None]:
    """Around `from_pretrained`: turn its error about weight conversion into one that has the cause's own words."""
    warnings = StringIO()
    handler = logging.StreamHandler(warnings)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_default_handler()
    transformers.logging.add_handler(handler)
    transformers.logging.set_verbosity_warning()
    try:
        yield
    except RuntimeError as error:
        cause = _EXCEPTION_LINE.search(warnings.getvalue())
        if cause is None or "conversion" not in str(error):
            raise
        print(warnings.getvalue(), file=sys.stderr)  # into the run's log
        raise RuntimeError(cause[1].strip()) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.get_logger().removeHandler(handler)
        transformers.logging.enable_default_handler()
