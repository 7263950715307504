"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "FAILED", "untested"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


def status_of(passed: bool) -> Status:
    return "ok" if passed else "FAILED"
