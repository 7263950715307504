"""Bad requests, crowds, clients that leave, and workers that die."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuplan.errors import BadInput
from gpuplan.launcher.server.transport.network import listen, tunnel_command
from tests.support.commands import GPUPLAN, gpuplan, until, with_fault
from tests.support.models import Plain, sentences
from tests.support.servers import Server
from tests.support.terminal import Terminal

CHAT = "/v1/chat/completions"
BAD = [
    ("/generate/", b"", 400),
    ("/generate/", b"[" * 100_000, 400),
    ("/generate/", b'{"text": "one string"}', 400),
    ("/generate/", b'{"text": []}', 400),
    ("/generate/", b'{"text": ["\\ud800"]}', 400),
    ("/generate/", b'{"text": ["\xff"]}', 400),
    ("/generate/", b'{"text": ["a"], "temperature": NaN}', 400),
    ("/generate/", b'{"text": ["%s"]}' % (b"a " * 1_000_000), 400),
    ("/generate/", b'{"text": ["%s"]}' % (b"a" * 5_000_000), 413),
    ("/generate/", iter([b"a" * 1_000_000] * 5), 413),
    ("/forward/", b'{"conditioning_text": ["a"], "response": ["a", "b"]}', 400),
    ("/forward/", b'{"conditioning_text": ["a"], "response": [""]}', 400),
    ("/v1/completions", b'{"prompt": [5, 99999]}', 400),
    ("/v1/completions", b'{"prompt": [-1]}', 400),
    ("/v1/completions", b'{"prompt": "a", "max_tokens": 100000}', 400),
    ("/v1/completions", b'{"prompt": "a", "n": 100}', 400),
    ("/v1/completions", b'{"prompt": "a", "stop": [5]}', 400),
    (CHAT, b'{"messages": [{"role": "narrator", "content": "a"}]}', 400),
    (CHAT, b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"chat_template": "x"}}', 400),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"return_dict": 1}}', 400),
    ("/nowhere", b"{}", 404),
    ("/health", b"{}", 405),
]


def chat(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def left_waiting(server, body):
    """A connection whose request is in, and whose reply nobody reads."""
    connection, content = socket.create_connection(("127.0.0.1", server.http.base_url.port)), json.dumps(body)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer k\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def test_what_is_refused_and_what_frees_a_place(tiny, tmp_path):
    endless = tiny("llama", eos_token_id=None)
    environment = with_fault("slow", seconds=0.2) | {"GPUPLAN_API_KEY": "k"}
    with Server(tmp_path, endless, "--batch", 1, "--max-queue", 1, env=environment) as server:
        server.ready()
        for key, status in (("", 401), ("Bearer wrong", 401), ("Bearer k", 200)):
            assert server.http.get("/v1/models", headers={"Authorization": key}).status_code == status
        assert server.http.get("/health", headers={"Authorization": ""}).status_code == 200
        for path, content, status in BAD:
            reply = server.http.post(path, content=content)
            assert reply.status_code == status, (path, str(content)[:100], reply.text)
            assert reply.json().get("message") or reply.json()["error"]["message"]

        with (
            left_waiting(server, chat("a", max_tokens=400)),
            left_waiting(server, chat("b", max_tokens=400, stream=True)),
        ):
            until(lambda: server.metric("open_prompts") == 2 and server.metric("worker_sequences") == 1)
            full = server.http.post(CHAT, json=chat("c"))
            assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        until(lambda: server.metric("open_prompts") == server.metric("worker_sequences") == 0, seconds=20)
        assert server.post(CHAT, **chat("c", max_tokens=2))["usage"]["completion_tokens"] == 2
        assert server.metric("new_tokens_total") == 2
        assert server.metric('requests_total{route="/v1/chat/completions",status="429"}') == 1
    assert "Traceback" not in next(tmp_path.rglob("log.txt")).read_text()


def test_64_clients_get_their_own_answers_though_the_worker_is_killed(tiny, tmp_path):
    texts, plain = sentences(64), Plain(tiny("llama"))

    def ask(at):
        asked = chat(texts[at], model="", max_tokens=12)
        if at % 2:
            return server.openai.chat.completions.create(**asked).choices[0].message.content
        return "".join(c.choices[0].delta.content for c in server.openai.chat.completions.create(**asked, stream=True))

    (brake := tmp_path / "brake").touch()
    slow = with_fault("slow", seconds=0.1, while_exists=brake)
    with Server(tmp_path, tiny("llama"), "--batch", 16, env=slow) as server:
        server.ready()
        with ThreadPoolExecutor(64) as clients:
            answers = clients.map(ask, range(64))
            until(
                lambda: (
                    server.metric("open_prompts")
                    and server.metric("worker_sequences") > 1
                    and server.metric("new_tokens_total")
                )
            )
            server.processes("spawn_main")[0].kill()
            brake.unlink()
            assert list(answers) == [plain.chat(text, 12) for text in texts]
        assert server.metric('recoveries_total{kind="worker_died"}') == 1


def test_the_dashboard_shows_a_server_and_stops_it(tiny):
    with Terminal([*GPUPLAN, "serve", tiny("llama"), "--port", 0, "--devices", "cpu"], (120, 40)) as terminal:
        until(lambda: "0 answered, 0 under way" in terminal.text)
        assert "http://127.0.0.1:" in terminal.text.splitlines()[0]
        assert "http://127.0.0.1:" in gpuplan("watch", "--list").stdout
        terminal.type("s")
        until(lambda: "stop the server" in terminal.text)
        terminal.type("s")
        assert terminal.wait() == 130
    assert "The server has stopped." in terminal.scrollback


def test_an_open_address_needs_a_key_and_a_taken_port_is_named():
    with pytest.raises(BadInput, match="GPUPLAN_API_KEY"):
        listen("0.0.0.0", 0, guarded=False)
    with listen("localhost", 0, guarded=False) as first:
        port = first.getsockname()[1]
        assert f"port {port} is in use" in gpuplan("serve", "a/model", "--port", port).stderr
        assert "-J" not in tunnel_command(first, None, {"SLURM_SUBMIT_HOST": socket.gethostname()})
        assert " -J me@gate " in tunnel_command(first, "me@gate", {"SLURM_SUBMIT_HOST": "other"})


@pytest.mark.parametrize("setting", ["DTYPE", "MAX_BATCH_SIZE"])
def test_a_wrong_setting_in_the_environment_is_named(setting, monkeypatch):
    monkeypatch.setenv(setting, "many")
    done = gpuplan("serve", "a/model", "--port", 0)
    assert (done.returncode, setting in done.stderr) == (2, True)
