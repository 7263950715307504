import io
import time

import pytest

from gpuplan.launcher.ipc import events
from gpuplan.launcher.offline.steps.progress import TimeLeft
from gpuplan.tui.plain.progress import PlainView


def test_a_row_that_is_refused_unread_says_nothing_of_the_pace():
    left = TimeLeft(items=11, prompt_bytes=10 * 100 + 1_000_000, max_new_tokens=8)
    left.drop(1_000_000)
    left.finish(100)
    assert left.estimate(time.monotonic() - 1000, 0, 0, paused=False) == pytest.approx(9000, rel=0.01)


def test_a_warning_is_labelled_as_one():
    view = PlainView(stream := io.StringIO(), redraw=False)
    view.show(events.Notice("Resuming."))
    view.show(events.Notice("The adapter changes nothing.", warning=True))
    assert stream.getvalue().splitlines() == ["Resuming.", "warning: The adapter changes nothing."]
