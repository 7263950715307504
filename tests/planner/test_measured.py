from gpuplan.planner.hardware.measured import MeasuredSpeed, Setting, closest


def test_what_a_run_teaches_about_a_device_corrects_its_other_precisions():
    slow = MeasuredSpeed(Setting("T4", "tuned", "bfloat16", 10**9), 5, {4: 3.0})
    wanted = Setting("T4", "tuned", "int8", 10**9)
    own = MeasuredSpeed(Setting("T4", "tuned", "int8", 2 * 10**9), 5, {4: 1.5})
    assert closest([slow], wanted) == slow
    assert closest([slow, own], wanted) == own
    assert closest([slow], Setting("H100", "tuned", "int8", 10**9)) is None
