import json
from dataclasses import replace

import pytest

import gpuplan
from gpuplan.planner.cost.step_log import StepShape, StepTotals
from gpuplan.planner.hardware import calibration
from gpuplan.planner.hardware.measured import AnswerLengths, MeasuredSpeed, Setting
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.plan import Workload
from tests.planner.test_planner import plan
from tests.support.commands import TableJob, with_fault
from tests.support.models import sentences
from tests.support.published import shape_of

EIGHT = "meta-llama/Llama-3.1-8B-Instruct"
JOB = Workload(512, 512, 256, rows=10_000)
SETTING = Setting("h100", "tuned", "bfloat16", shape_of(EIGHT).parameters)


def test_a_measured_speed_corrects_and_narrows_the_plan_for_that_card_alone():
    slow = (MeasuredSpeed(SETTING, 100.0, {0.0: 2.0}),)
    before = plan(EIGHT, "h100", JOB)
    after = plan(EIGHT, replace(load_profile("h100"), measured=slow), JOB)
    assert after.seconds == pytest.approx(100 + 2 * JOB.rows / before.rows_per_second)
    assert after.uncertainty < before.uncertainty
    assert plan(EIGHT, replace(load_profile("a6000"), measured=slow), JOB).seconds == plan(EIGHT, "a6000", JOB).seconds


def test_short_answers_shorten_the_time_but_not_the_top_of_its_range():
    at_limit, short = (plan(EIGHT, "h100", job, batch=256) for job in (JOB, replace(JOB, expected_new_tokens=20)))
    assert short.seconds < 0.7 * at_limit.seconds
    assert short.batch == at_limit.batch
    assert short.seconds_range[1] == pytest.approx(at_limit.seconds_range[1])


def test_an_answer_that_was_cut_off_is_taken_to_reach_a_higher_limit():
    lengths = AnswerLengths.of({10: 30, 40: 10}, limit=40)
    assert [lengths.mean(limit) for limit in (5, 40, 100)] == [5, 17.5, 32.5]


def test_one_suspended_step_does_not_count():
    totals = StepTotals()
    for seconds in (1, 1, 3600, 1):
        totals = totals.plus(StepShape(8, 8, 100, True), seconds)
    assert (totals.mean_step, totals.mean_seconds) == (StepShape(8, 8, 100, True), 1)


def test_speeds_blend_with_earlier_ones_and_go_when_the_device_is_calibrated_again():
    calibration.save_answer_lengths({"task": AnswerLengths(9, (3,))})
    calibration.save_speed(MeasuredSpeed(SETTING, 10.0, {0.0: 1.0, 9.0: 3.0}))
    calibration.save_speed(MeasuredSpeed(SETTING, 10.0, {0.0: 2.0}))
    (speed,) = calibration.load_speeds()
    assert 1.5 < speed.factor(1) < 2
    assert speed.factor(512) == pytest.approx(3 * speed.factor(1))
    calibration.save_calibrations({"h100": calibration.Calibration(1e12, 1e14)})
    assert calibration.load_speeds() == ()
    assert calibration.load_answer_lengths() == {"task": AnswerLengths(9, (3,))}


@pytest.mark.parametrize("factors", [{}, {"0": 0}, {"0": "fast"}, {"0": float("nan")}, None])
def test_a_damaged_speed_is_ignored(factors):
    calibration.save_speed(MeasuredSpeed(SETTING, 10.0, {0.0: 1.0}))
    stored = json.loads(calibration.calibration_path().read_text())
    next(iter(stored["speeds"].values()))["factors"] = factors
    calibration.calibration_path().write_text(json.dumps(stored))
    assert calibration.load_speeds() == ()


def test_a_run_teaches_the_next_plan(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), sentences(16))
    before = gpuplan.plan(tmp_path / "job.yaml", tmp_path / "in.csv")
    (brake := tmp_path / "brake").touch()
    job.run(env=with_fault("slow", seconds=0.15, while_exists=brake))
    after = gpuplan.plan(tmp_path / "job.yaml", tmp_path / "in.csv")
    assert after.rows_per_second < before.rows_per_second / 2
    assert after.workload.expected_new_tokens == pytest.approx(job.report["new_tokens"] / 16, abs=0.5)
