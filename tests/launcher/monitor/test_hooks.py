"""`--after`, `stop`, `watch --list --json` and `--notify`, whose messages go to a server on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from gpuplan.cli import main
from gpuplan.launcher.monitor import notify
from tests.support import scenes
from tests.support.commands import TableJob, gpuplan, read_csv, until, with_fault
from tests.support.models import sentences

TOKEN = "s3cretT0ken"


@pytest.fixture
def inbox(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.may_answer.wait()
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.messages, server.status, server.may_answer = [], 200, threading.Event()
    server.may_answer.set()
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    server.url = f"json://127.0.0.1:{server.server_port}/{TOKEN}"
    monkeypatch.setenv("GPUPLAN_NOTIFY_URL", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.may_answer.set()
    server.shutdown()
    server.server_close()


def listed(capsys):
    assert main(["watch", "--list", "--json"]) == 0
    return {os.path.basename(run["output"]): run for run in json.loads(capsys.readouterr().out)}


def test_a_run_waits_for_another_whose_output_it_reads_and_each_can_be_stopped(tiny, tmp_path, inbox, capsys):
    assert listed(capsys) == {}
    first = TableJob(tmp_path, tiny("llama"), sentences(200), max_new_tokens=2)
    process = first.start("--batch", 2, "--notify", "--verbose", env=with_fault("slow", seconds=0.1))
    until(first.journalled)
    for name in ("next.csv", "never.csv"):
        flags = ["--prompt", "{id}", "--max-new-tokens", 1, "--devices", "cpu", "--after", "out.csv", "--detach"]
        assert gpuplan("run", tiny("llama"), "out.csv", "-o", name, *flags, cwd=tmp_path).returncode == 0
    until(lambda: [run["state"] for run in listed(capsys).values()] == ["waiting", "waiting", "running"])

    assert main(["stop", "never.csv"]) == 0
    assert main(["stop", "out.csv"]) == 0
    assert capsys.readouterr().out == f"{first.output}\n"
    first.wait(process, status=130)
    assert 0 < sum(bool(answer) for answer in first.answers) < 200
    runs = until(lambda: (runs := listed(capsys))["next.csv"]["state"] == "done" and runs)
    assert [runs[name]["exit_status"] for name in ("out.csv", "never.csv", "next.csv")] == [130, 130, 0]
    assert len(read_csv(tmp_path / "next.csv")) == runs["next.csv"]["rows_done"] == 200
    assert not (tmp_path / "never.csv").exists()
    assert main(["stop", "out.csv"]) == 0

    (message,) = inbox.messages
    assert message["title"] == "gpuplan: out.csv stopped"
    assert "of 200 rows" in message["message"]
    written = [*tmp_path.rglob("*"), *Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json")]
    assert not any(TOKEN.encode() in path.read_bytes() for path in written if path.is_file())


def test_a_failure_is_sent_without_its_text_and_a_failed_message_changes_no_status(tiny, tmp_path, inbox):
    inbox.status = 500
    job = TableJob(tmp_path, tiny("llama"), ["a"], prompt="{private_column}")
    said = job.run("--notify", status=2)
    (message,) = inbox.messages
    assert message["title"] == "gpuplan: out.csv failed"
    assert "private_column" not in str(message)
    job.edit(prompt="{text}")
    said += job.run("--notify", "--verbose")
    assert said.count("could not be sent") == 2
    assert TOKEN not in said + job.log


def test_a_service_that_never_answers_is_given_up_on_and_gets_one_message(inbox, monkeypatch):
    monkeypatch.setattr(notify, "SEND_SECONDS", 0.1)
    inbox.may_answer.clear()
    assert not notify.send_ending(notify.checked_address(inbox.url), scenes.finished(1))
    assert len(until(lambda: inbox.messages)) == 1


@pytest.mark.parametrize(
    ("flags", "url", "words"),
    [
        (["--notify"], "", "needs an address"),
        (["--notify"], f"nonsense://{TOKEN}", "does not understand"),
        (["--after", "nobody.csv"], "", "no run called `nobody.csv`"),
    ],
)
def test_a_wrong_hook_is_refused_before_any_work(flags, url, words, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("GPUPLAN_NOTIFY_URL", url)
    assert main(["run", "some/model", "in.csv", "--prompt", "{text}", "-o", str(tmp_path / "out.csv"), *flags]) == 2
    said = capsys.readouterr().err
    assert words in said
    assert TOKEN not in said
