import shutil

import pytest

from gpuplan.job.output.answers import Answer
from gpuplan.launcher.offline.storage.journal import Journal


@pytest.mark.parametrize("step", ["_open", "_restore"])
def test_a_folder_that_is_removed_again_while_it_is_being_made_again_costs_no_answer(step, tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    journal = Journal(folder / "journal.sqlite", lambda: folder.mkdir(exist_ok=True) or True)
    journal.section("a").record([(b"early", Answer("one"))])
    shutil.rmtree(folder)

    def then_removed():
        monkeypatch.undo()
        result = getattr(journal, step)()
        shutil.rmtree(folder)
        return result

    monkeypatch.setattr(journal, step, then_removed)
    journal.section("a").record([(b"late", Answer("two"))])
    journal.keep()
    reopened = Journal(folder / "journal.sqlite").section("a")
    assert [reopened.answer(key).text for key in (b"early", b"late")] == ["one", "two"]
