"""What `gpuplan show` reads."""

import contextlib
import datetime
import decimal
import os
import pickle
import sqlite3
import threading
import zoneinfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuplan.cli import main
from gpuplan.errors import BadInput
from gpuplan.job.output.answers import Answer
from gpuplan.launcher.ipc.commands import folder_for
from gpuplan.launcher.offline.browsing.saved_table import NOT_YET, SavedTable
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.journal_reader import ANSWER_QUERY, JournalReader, as_answer
from tests.support.commands import TableJob, read_csv, until, with_fault
from tests.support.inline import run_inline
from tests.support.models import sentences


def test_what_is_written_of_a_finished_run_is_its_output(tiny, tmp_path):
    paris = datetime.datetime(2020, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    columns = {
        "text": ["", *sentences(3)],
        "when": pa.array([paris] * 4),
        "exact": pa.array([1] * 4, pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.50")] * 4,
        "nested": [{"a": 1, "b": None}, {"a": 2, "b": "x"}] * 2,
        "size": pa.array(range(4), pa.int8()),
    }
    pq.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    poll = {"prompt": "{text}", "n": 2, "temperature": 1, "fields": {"label": ["a", "b"]}}
    tasks = {"poll": poll, "more": {"prompt": "{poll_label}", "max_new_tokens": 2, "where": {"size": "> 1"}}}
    metrics = {"reference": "text", "prediction": "more_result", "use": "bleu"}
    for name, keep in (("out.parquet", None), ("out.csv", ["when"])):
        job = {"model": tiny("llama"), "tasks": tasks, "metrics": metrics, "keep": keep}
        run_inline(job, source, output=tmp_path / name)
        for _ in range(2):
            assert main(["show", str(tmp_path / name), "-o", str(tmp_path / f"shown-{name}")]) == 0
        assert (tmp_path / f"shown-{name}").read_bytes() == (tmp_path / name).read_bytes()
    for taken in ("out.csv", "in.parquet", "out.parquet"):
        assert main(["show", str(tmp_path / "out.csv"), "-o", str(tmp_path / taken)]) == 2


def test_a_run_is_shown_while_it_goes_on_and_after_it_is_killed(tiny, tmp_path, capsys):
    job = TableJob(tmp_path, tiny("llama"), sentences(100), max_new_tokens=2)
    assert main(["show", str(job.output)]) == 2
    process = job.start("--batch", 2, env=with_fault("slow", seconds=0.05))
    until(job.journalled)
    table = SavedTable(job.output)

    def num_done():
        return sum(row.state == "done" for row in table.all_rows())

    first = num_done()
    until(lambda: num_done() > first > 0)
    job.supervisor().kill()
    job.wait(process, status=1)
    journal = job.journal.read_bytes()
    assert main(["show", str(job.output), "-o", str(tmp_path / "part.csv")]) == main(["show", str(job.output)]) == 0
    assert "row\tid\ttext\tresult" in capsys.readouterr().out
    part = read_csv(tmp_path / "part.csv")
    assert job.journal.read_bytes() == journal
    assert {row["error"] for row in part} == {"", NOT_YET}
    whole = run_inline(job.keys, tmp_path / "in.csv", output=job.output)
    assert whole.report["rows_resumed"] > first
    assert all(row["error"] or row == later for row, later in zip(part, job.rows, strict=True))


def test_shards_are_shown_in_the_inputs_order(tiny, tmp_path):
    job, output = {"model": tiny("llama"), "prompt": "{text}", "max_new_tokens": 2}, tmp_path / "out.csv"
    for shard in ("2/3", "0/3"):
        run_inline(job, sentences(7), output=output, shard=shard)
    table = SavedTable(output)
    assert [(row.number, row.state) for row in table.all_rows()] == [(number, "done") for number in (1, 3, 4, 6, 7)]
    run_inline(job, sentences(7), output=output)
    assert (table.is_outdated(), len(SavedTable(output))) == (True, 7)


def test_a_reader_misses_no_answer_while_pages_are_being_written(tmp_path):
    path, written = tmp_path / "journal.sqlite", []

    def write():
        section = Journal(path).section("s")
        for _ in range(60):
            keys = [os.urandom(16) for _ in range(200)]
            section.record((key, Answer(key.hex() * 20)) for key in keys)
            written.extend(keys)

    writer = threading.Thread(target=write)
    writer.start()
    reader = JournalReader(path)
    until(lambda: written)
    while True:
        keys = written[::97]
        found = reader.steadily(lambda keys=keys: [as_answer(reader.first(ANSWER_QUERY, "s", key)) for key in keys])
        assert found == [Answer(key.hex() * 20) for key in keys]
        if not writer.is_alive():
            break


def test_a_saved_cell_cannot_run_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    output = tmp_path / "out.csv"
    run_inline({"metrics": {"reference": "a", "prediction": "a", "use": "bleu"}}, [{"a": "x"}], output=output)
    (rows,) = (folder_for(output) / "table").glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(rows)) as db, db:
        db.execute("UPDATE saved SET cells = ?", (pickle.dumps((Planted(),)),))
    with pytest.raises(BadInput, match="cannot read the table"):
        SavedTable(output).rows([0])
    assert not (tmp_path / "made").exists()
