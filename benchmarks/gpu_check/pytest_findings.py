"""A pytest plugin that prints each test's outcome as a finding at once, so that a deadline loses none of them."""

import json
import os
from dataclasses import asdict

import pytest

from benchmarks.gpu_check.findings import FINDING_MARK, TEST_PASSED, Finding


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:  # its reports reach the main process too
        return
    name = report.nodeid.rpartition("/")[2]
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = (crash.message if crash else report.longreprtext).partition("\n")[0]
        finding = Finding(name, "FAILED", message[:300], {"traceback": report.longreprtext})
    elif report.skipped:
        finding = Finding(name, "untested", report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        finding = Finding(name, "ok", TEST_PASSED)
    else:
        return
    print(f"\n{FINDING_MARK}{json.dumps(asdict(finding))}", flush=True)
