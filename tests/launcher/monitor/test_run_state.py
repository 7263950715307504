from gpuplan.launcher.ipc import events
from tests.support import scenes


def test_a_run_waits_from_its_waiting_event_to_its_plan_and_no_warning_says_so():
    steps = [
        (events.Notice("Waiting is only a word in this warning.", warning=True), "planning"),
        (events.Waiting("There is no room."), "waiting"),
        (events.Notice("Still none."), "waiting"),
        (events.Planned(scenes.plan()), "loading"),
    ]
    state = scenes.started()
    for event, phase in steps:
        state = state.after(event, scenes.START)
        assert state.phase == phase


def test_a_wait_in_the_middle_of_a_run_ends_with_the_next_progress():
    running = scenes.running()
    waiting = running.after(events.Waiting("There is no room for the scoring model."), scenes.START)
    assert waiting.phase == "waiting"
    assert waiting.after(running.progress, scenes.START).phase == "running"


def test_a_viewer_keeps_the_report_without_its_plan_and_recoveries():
    state = scenes.running().after(events.Finished(scenes.report(plan={}, recoveries=[])), scenes.START)
    assert state.report == scenes.report()
