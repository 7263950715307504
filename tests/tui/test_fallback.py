from queue import SimpleQueue
from types import SimpleNamespace

from gpuplan.cli import attach, main
from gpuplan.launcher import client
from gpuplan.launcher.ipc import events
from gpuplan.launcher.monitor import subscriber
from gpuplan.tui import opening
from tests.support import scenes
from tests.support.commands import ROOT, until


class ScriptedClient:
    process = SimpleNamespace(pid=1)

    def __init__(self, *script):
        self.script = SimpleQueue()
        for event in script:
            self.script.put(event)

    def next_event(self, timeout_seconds=None):
        """Its end comes only to a caller that waits for it, as the plain view does."""
        if not self.script.empty():
            return self.script.get()
        return None if timeout_seconds else events.Finished(scenes.report(output="out.csv"))

    def close(self):
        pass


def test_a_run_goes_on_in_plain_lines_when_its_dashboard_fails(monkeypatch, capsys):
    def fail(feed):
        until(lambda: feed.unshown)
        raise RuntimeError("broken")

    scripted = ScriptedClient(events.Planned(scenes.plan()), events.Recovery("neighbour", scenes.ALICE))
    monkeypatch.setattr(client, "SupervisorClient", lambda _: scripted)
    monkeypatch.setattr(attach, "has_terminal", lambda: True)
    monkeypatch.setattr(opening, "show_run", fail)
    monkeypatch.setattr(attach.signal, "signal", lambda *_: None)
    monkeypatch.setattr(subscriber, "RETRY_SECONDS", 0.01)
    assert main(["run", str(ROOT / "examples/summarise.yaml"), "in.csv", "-o", "out.csv"]) == 0
    said = capsys.readouterr()
    assert said.out == "out.csv\n"
    places = [said.err.index(words) for words in ("GPU 4 is shared", "goes on without it", scenes.ALICE, "Answered")]
    assert places == sorted(places)
