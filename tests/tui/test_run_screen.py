from dataclasses import replace

import pytest

from gpuplan.launcher.ipc import events
from gpuplan.tui.screens.help import HELP
from tests.support import scenes
from tests.support.scenes import StillFeed
from tests.tui.driving import LARGE, driven, run_app, viewing

HOSTILE = "[bold red]x[/] [@click=app.quit]y \x1b[2J\x1b]0;title\x07\x9b31m \u202eevil \udc80 漢字"
HOSTILE_AS_SHOWN = "[bold red]x[/] [@click=app.quit]y ?[2J?]0;title??31m ?evil ? 漢字"


def publish(feed, event):
    feed.state = feed.state.after(event, feed.state.updated_at + 1)


@driven
async def test_p_pauses_and_then_continues():
    feed = StillFeed(scenes.running())
    async with viewing(run_app(feed)) as viewer:
        await viewer.press("p")
        publish(feed, replace(feed.state.progress, paused=True))
        await viewer.sees("PAUSED")
        assert "p continue" in viewer.text
        await viewer.press("p")
        assert feed.asked == ["pause", "continue"]


@driven
async def test_stopping_takes_a_second_key_and_the_dashboard_stays_until_the_run_lets_go():
    feed = StillFeed(scenes.running())
    async with viewing(run_app(feed)) as viewer:
        await viewer.press("s", "escape", "s", "n", "s")
        assert "Stop this run?" in viewer.text
        assert feed.asked == []
        await viewer.press("s")
        await viewer.sees("Stopping")
        assert (feed.asked, viewer.app.return_code) == (["stop"], None)
        feed.released = True
        await viewer.until(lambda: viewer.app.return_code == 0)


@driven
async def test_the_owner_cannot_quit_without_detaching_or_stopping():
    feed = StillFeed(scenes.running())
    async with viewing(run_app(feed)) as viewer:
        await viewer.press("escape", "q")
        assert "The run is still going" in viewer.text
        await viewer.press("d", "q", "s", "d", "ctrl+c", "m", "ctrl+q", "d")
        assert (feed.asked, viewer.app.return_code) == (["detach", "stop", "detach", "stop", "detach"], None)


@pytest.mark.parametrize("key", ["q", "d", "ctrl+c"])
@driven
async def test_a_watcher_leaves_without_a_word_to_the_run(key):
    feed = StillFeed(scenes.running(), owned=False)
    async with viewing(run_app(feed)) as viewer:
        await viewer.pilot.press(key)
        await viewer.until(lambda: viewer.app.return_code == 0)
    assert (feed.asked, feed.closed) == ([], True)


@pytest.mark.parametrize(
    ("run", "connected", "words"),
    [
        (scenes.finished, True, "Answered 5,000 of 5,000 rows"),
        (lambda: replace(scenes.running(), host="node7"), False, "It runs on node7"),
        (lambda: replace(scenes.running(), lost=True), False, "the same command resumes"),
    ],
)
@driven
async def test_a_run_that_is_out_of_reach_says_why_and_cannot_be_steered(run, connected, words):
    feed = StillFeed(run(), owned=False, connected=connected)
    async with viewing(run_app(feed), (120, 24)) as viewer:
        await viewer.press("p", "s", "s")
        assert words in viewer.text
        assert "pause" not in viewer.text
        assert "Cards" not in viewer.text
        assert feed.asked == []


@driven
async def test_the_cursor_moves_stays_on_its_row_and_opens_it():
    feed = StillFeed(scenes.recovering())
    rows = [answer.row for answer in reversed(feed.state.answers)]
    async with viewing(run_app(feed)) as viewer:
        moves = {"end": -1, "home": 0, "pagedown": 1, "down": 2, "j": 3, "pageup": 2, "k": 1, "up": 0}
        for key, index in moves.items():
            await viewer.press(key)
            assert viewer.line(">row").split()[1] == str(rows[index]), key
        await viewer.press("down")
        publish(feed, replace(feed.state.progress, rows_done=2222, latest=(scenes.answered(1), scenes.answered(2))))
        await viewer.sees("2,222")
        await viewer.press("enter")
        assert f"Patient: Visit {rows[1]}." in viewer.text
        assert scenes.answered(rows[1]).answer in viewer.text
        await viewer.press("escape", "tab", "enter")
        assert scenes.TOO_LONG in viewer.text
        assert "A very long conversation" in viewer.text
        await viewer.press("enter", "tab", "end")
        assert "GPU 4 is shared" in viewer.text
        await viewer.press("shift+tab")
        assert "═ Failed rows" in viewer.text


@driven
async def test_plan_help_and_machine_open_and_lead_back():
    async with viewing(run_app(StillFeed(scenes.running()))) as viewer:
        await viewer.press("v")
        assert "layers 17-26" in viewer.line("GPU 4 ")
        await viewer.press("end")
        assert "GPU 4 is shared" in viewer.line("Warning")
        await viewer.press("q", "question_mark")
        top = viewer.text
        await viewer.press("end")
        assert all(f"  {key} " in top + viewer.text for keys in HELP.values() for key, _ in keys)
        await viewer.press("question_mark", "m")
        assert "alice" in viewer.line("1068220")
        await viewer.press("tab", "enter")
        assert "Latest answers" in viewer.text
        assert len(viewer.app.screen_stack) == 2


@driven
async def test_markup_and_escapes_are_shown_as_text():
    feed = StillFeed(replace(scenes.running(), model=HOSTILE.replace("/", ""), source=HOSTILE))
    latest = events.Answered(1, HOSTILE, HOSTILE, None), events.Answered(2, HOSTILE, None, HOSTILE)
    publish(feed, replace(feed.state.progress, latest=latest))
    publish(feed, events.Notice(HOSTILE))
    async with viewing(run_app(feed), LARGE) as viewer:
        listed = viewer.text
        await viewer.press("enter")
        for text, times in ((listed, 3), (viewer.text, 2)):
            assert text.count(HOSTILE_AS_SHOWN) == times
            assert not set(text) & set("\x1b\x07\x9b\u202e\udc80")


@driven
async def test_markup_in_a_plan_is_shown_as_text():
    plan = scenes.plan()
    plan = replace(plan, shape=replace(plan.shape, name=HOSTILE), reasons=(HOSTILE,), warnings=(HOSTILE,))
    async with viewing(run_app(StillFeed(replace(scenes.running(), plan=plan))), LARGE) as viewer:
        await viewer.press("v")
        assert viewer.text.count(HOSTILE_AS_SHOWN) == 3


@driven
async def test_a_long_prompt_scrolls_to_its_end_and_back():
    feed = StillFeed(scenes.running())
    prompt = "start " + "word " * 10_000 + "x" * 500 + " finish"
    publish(feed, replace(feed.state.progress, latest=(events.Answered(1, prompt, "yes", None),)))
    async with viewing(run_app(feed)) as viewer:
        await viewer.press("enter", "j")
        assert "Answer" not in viewer.text
        await viewer.press("k")
        assert "Answer" in viewer.text
        await viewer.press("end")
        assert "finish" in viewer.text
        assert viewer.text.count("x") == 500
        await viewer.press("home")
        assert "start word" in viewer.text


@driven
async def test_it_follows_a_run_from_its_wait_to_its_end_at_any_size():
    feed = StillFeed(scenes.started(16), owned=False)
    publish(feed, events.Waiting("Waiting until it fits."))
    async with viewing(run_app(feed, 16)) as viewer:
        await viewer.press("v", "enter")
        assert "WAITING" in viewer.text
        feed.state = scenes.recovering(16)
        await viewer.sees("batch 32")
        for size in ((20, 6), (1, 1), (300, 90)):
            await viewer.pilot.resize_terminal(*size)
            await viewer.settle()
        assert viewer.text.count("working") == 16
        publish(feed, events.Finished(scenes.report(rows_not_reached=7)))
        await viewer.sees("STOPPED")
        await viewer.sees("7 rows to go")
