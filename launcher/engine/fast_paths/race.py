"""Time a few ways of running a kernel on the user's own card, once, and remember the winner.

This happens at warm-up and before any graph is captured, where `triton.autotune` would do it in the middle of a run.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.engine.fast_paths.compare import KERNEL_TOLERANCE, row_errors
from gpuplan.launcher.engine.faults import check_device
from gpuplan.planner.hardware.host import user_cache
from gpuplan.planner.hardware.packages import package_version
from gpuplan.planner.hardware.types import Device

logger = logging.getLogger(__name__)

VERSION = 1
PACKAGES = ("gpuplan", "torch", "triton")
RACING_SECONDS = 7.0  # after which no candidate starts. One may yet take two or three to compile
MIN_GAIN = 0.05
TURNS = 4
HEAD_START_CYCLES = 2_000_000  # about 1 ms, in which the host queues all the turns, so that only the card is timed
CHECKED_ROWS = 64

Candidate = TypeVar("Candidate")
# Runs a candidate. Turn 0 gives the result to check. Other turns should read other weights, as a model's layers do.
Run = Callable[[Candidate, int], Tensor]


class Racer:
    """One worker's races, which share a time limit."""

    def __init__(self, card: Device | None = None) -> None:
        """With no card, every race goes to its first candidate."""
        self.card = card
        self.seconds = 0.0  # spent on candidates other than the first

    def choose(self, name: str, candidates: Sequence[Candidate], prepare: Callable[[], Run[Candidate]]) -> Candidate:
        """Find the quickest candidate that agrees with the first. That one is the choice by counts, and wins a draw.

        `name` says what the times depend on. `prepare` is called only if the race is really run.
        """
        names = list(map(repr, candidates))
        if self.card is None or len(candidates) == 1:
            return candidates[0]
        versions = {package: package_version(package) for package in PACKAGES}
        race = {"version": VERSION, "device": self.card.name, **versions, "race": name, "candidates": names}
        file = records_folder() / f"{hashlib.sha256(json.dumps(race).encode()).hexdigest()[:16]}.json"
        if (winner := _read_winner(file)) in names:
            return candidates[names.index(winner)]
        if self.card.busy or not self._has_clock:  # a neighbour's kernels would be in the times
            return candidates[0]
        try:
            times = self._race(candidates, prepare) if self.seconds < RACING_SECONDS else {}
        except torch.OutOfMemoryError:  # a tight plan has shorter steps than the race
            return candidates[0]
        best = min(times, key=times.__getitem__, default=0)
        best = best if times and times[best] < (1 - MIN_GAIN) * times[0] else 0
        _write(file, race | {"winner": names[best], "seconds": {names[index]: times[index] for index in times}})
        return candidates[best]

    @cached_property
    def _has_clock(self) -> bool:
        return _seconds(lambda _: torch.cuda._sleep(HEAD_START_CYCLES // 100)) > 0

    def _race(self, candidates: Sequence[Candidate], prepare: Callable[[], Run[Candidate]]) -> dict[int, float]:
        """The time of each that is right, by its index."""
        run = prepare()
        expected = run(candidates[0], 0)[-CHECKED_ROWS:].clone()
        times = {}
        for index, candidate in enumerate(candidates):
            if index and self.seconds >= RACING_SECONDS:
                break
            started = time.monotonic()
            if not index or _agrees(run, candidate, expected):
                times[index] = min(_seconds(lambda turn: run(candidate, turn)) for _ in range(2))  # noqa: B023
            self.seconds += time.monotonic() - started
        return times


def _agrees(run: Run[Candidate], candidate: Candidate, expected: Tensor) -> bool:
    try:
        error = float(row_errors(run(candidate, 0)[-CHECKED_ROWS:], expected).max())
    except Exception as failure:  # more memory than the budget has, or more shared memory than the card
        check_device(expected.device)
        logger.debug("%r cannot run: %s", candidate, first_line(failure))
        return False
    return error <= KERNEL_TOLERANCE[torch.bfloat16]


def _seconds(run: Callable[[int], object]) -> float:
    """The card's time for one turn."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for turn in range(TURNS):
        run(turn + 1)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / TURNS


def records_folder() -> Path:
    return user_cache() / "gpuplan" / "races"


def _read_winner(file: Path) -> str:
    """Empty if there is no record, or it is damaged or half written."""
    try:
        return str(json.loads(file.read_text())["winner"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _write(file: Path, record: dict[str, object]) -> None:
    logger.debug("race: %s", record)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(record, indent=2))
    except OSError as error:
        logger.debug("the race's result is not kept: %r", error)
