"""A run's state as JSON. The files in released/ were written by commit cdf7bd9; paths and names are replaced."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import pytest

from gpuplan.cli import main
from gpuplan.launcher.ipc import events
from gpuplan.launcher.monitor import registry
from gpuplan.launcher.monitor.serialization import dumps, loads
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from tests.support import scenes

RELEASED = Path(__file__).with_name("released")


def assert_contains(written, original, where="run"):
    """`written` has every value of `original`, in the same place. It may have further fields."""
    if isinstance(original, dict):
        for key, value in original.items():
            assert_contains(written[key], value, f"{where}.{key}")
    elif isinstance(original, list):
        for index, pair in enumerate(zip(written, original, strict=True)):
            assert_contains(*pair, f"{where}[{index}]")
    else:
        assert written == original, where


@pytest.mark.parametrize("file", ["record", "watch"])
@pytest.mark.parametrize(("run", "phase"), [("finished", "done"), ("waiting", "waiting")])
def test_a_released_file_opens_whole(run, phase, file):
    text = (RELEASED / f"{run}.{file}.json").read_text()
    state = loads(text)
    assert (state.phase, os.fsencode(state.source)) == (phase, b"caf\xe9.csv")
    assert_contains(json.loads(dumps(state)), json.loads(text))


def test_an_encoders_record_from_commit_06a2d8f_opens_whole():
    text = (RELEASED / "classifier.watch.json").read_text()
    state = loads(text)
    assert (state.plan.shape.output, state.plan.backend.name) == ("labels", "generate")
    assert_contains(json.loads(dumps(state)), json.loads(text))


def test_watch_shows_a_released_run_with_its_plan_and_summary(tmp_path, capsys):
    def moved(name):
        return (RELEASED / name).read_text().replace("/data/", f"{tmp_path}/")

    (registry.private_folder() / "4ab1941b.json").write_text(moved("finished.record.json"))
    (tmp_path / "done.csv.gpuplan").mkdir()
    (tmp_path / "done.csv.gpuplan" / "watch.json").write_text(moved("finished.watch.json"))
    assert main(["watch", "done.csv"]) == 4
    shown = capsys.readouterr().err
    assert "1 replica, float32" in shown
    assert "Answered 2 of 3 rows" in shown
    state = registry.reload(*registry.list_runs())
    assert state.plan.placements[0].layers == range(4)
    assert [row.row for row in (*state.answers, *state.failures)] == [3, 1, 2]


def test_names_that_are_not_utf8_and_figures_that_are_not_finite_survive():
    name = os.fsdecode(b"/data/caf\xe9.csv")
    score = {"count": 1, "mean": math.nan, "std": math.inf, "histogram": {name: 1}}
    state = replace(scenes.running(), output=name, rates=(math.nan,))
    state = state.after(events.Finished(scenes.report(output=name, scores={name: score})), scenes.START)
    read = loads(dumps(state))
    assert (read.output, read.report["output"], read.plan) == (name, name, state.plan)
    assert math.isnan(read.rates[0])
    assert json.dumps(read.report["scores"]) == json.dumps({name: score})


@pytest.mark.parametrize(
    "fixed", [{}, {"quantize": "nf4"}, {"pipeline": 2}, {"engine": "generate"}, {"engine": "vllm"}, {"devices": "3"}]
)
def test_the_planners_own_plans_survive(fixed):
    """A fraction in a field that is declared whole would make the record unreadable."""
    plan = make_plan(scenes.llama(scenes.SMALL), scenes.hardware(), Workload(500, 900, 100), Constraints(**fixed))
    assert plan.fits
    assert loads(dumps(replace(scenes.started(), plan=plan))).plan == plan


def test_changes_hold_only_new_entries_even_if_they_equal_old_ones():
    notice = events.Notice("again")
    before = scenes.running().after(notice, scenes.START)
    after = before.after(notice, scenes.START).after(notice, scenes.START)
    changes = dumps(after, since=before)
    sent = json.loads(changes)["run"]
    assert len(sent["happenings"]) == 2
    assert not {"plan", "answers"} & set(sent)
    assert loads(changes, onto=before) == after


def test_fields_from_a_later_release_are_ignored():
    envelope = json.loads(dumps(scenes.running()))
    envelope["run"]["colour"] = envelope["run"]["plan"]["colour"] = "red"
    assert loads(json.dumps(envelope)) == scenes.running()


@pytest.mark.parametrize("run", [None, {}, {"plan": 1}, {"plan": {"replicas": [{"placements": [{"layers": "x"}]}]}}])
def test_a_malformed_state_is_a_value_error(run):
    with pytest.raises(ValueError, match=r"not a run's state|validation error"):
        loads(json.dumps({"version": 1, "run": run}))
