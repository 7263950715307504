"""A run's report, as a file that is given in place of its job."""

import json
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.units import MIB

MAX_REPORT_BYTES = 64 * MIB  # far beyond any real one


def read_report(path: Path) -> dict[str, Any] | None:
    """None if the file is no run's report."""
    try:
        if not path.is_file():  # a pipe can be read only once
            return None
        with path.open("rb") as file:
            content = json.loads(file.read(MAX_REPORT_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and {"rows", "rows_failed", "recoveries"} <= content.keys() else None


def job_in_report(path: Path) -> Any:
    """The keys of the job as it was run. None if the file is no report."""
    report = read_report(path)
    if report is None:
        return None
    provenance = report.get("provenance")
    if not (isinstance(provenance, dict) and provenance.get("job")):
        raise BadInput(f"{path} is a report that does not hold its job. Run the job file itself.")
    return provenance["job"]
