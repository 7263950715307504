import time
from concurrent.futures import ThreadPoolExecutor

from gpuplan.launcher.sharing.board import Board, Post
from gpuplan.launcher.sharing.entries import Ask
from tests.support.commands import until, with_fault
from tests.support.servers import Server


def test_an_idle_server_unloads_and_the_next_request_waits_for_the_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_CLAIMS_DIR", str(tmp_path / "claims"))
    body = {"prompt": "a", "max_tokens": 8, "temperature": 0}

    def state():
        return server.http.get("/health").json()["state"]

    # Both a load and an answer take longer than it may be idle.
    flags = ["--idle", "1.5s", "--devices", "cpu:1x1GiB"]
    with Server(tmp_path, tiny("llama"), *flags, env=with_fault("slow", seconds=0.3)) as server:
        expected = server.ready().post("/v1/completions", **body)["choices"]
        answered_at = time.monotonic()
        until(lambda: server.metric("ready") == 1 and state() == "idle")  # neither of these keeps it awake
        assert time.monotonic() - answered_at > 1
        assert not server.processes("spawn_main")
        assert server.http.get("/v1/models").status_code == 200
        assert server.post("/tokenize/", text=["a"])["token_ids"]
        assert state() == "idle"

        (ask := Post(Board())).write(Ask(since=0, device="CPU-0", size_bytes=2**30))  # its memory has gone meanwhile
        with ThreadPoolExecutor(2) as clients:
            replies = [clients.submit(server.post, "/v1/completions", **body)]
            until(lambda: "Waiting until" in server.log.read_text())
            assert until(lambda: state() == "waking")
            replies.append(clients.submit(server.post, "/v1/completions", **body))
            ask.remove()
            assert [reply.result()["choices"] for reply in replies] == [expected] * 2
