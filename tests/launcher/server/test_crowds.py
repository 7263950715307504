import contextlib
import resource
import socket
from functools import partial

import httpx

from tests.support.commands import until
from tests.support.servers import Server


def test_idle_connections_and_foreign_pages_do_not_get_the_better_of_it(tiny, tmp_path):
    few_descriptors = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))

    def is_healthy():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/health", trust_env=False).status_code == 200

    flags = ["--allow-origin", "https://ui.example"]
    with Server(tmp_path, tiny("llama"), *flags, preexec_fn=few_descriptors) as server, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(262)]  # while it loads
        until(is_healthy)
        assert {connection.recv(12) for connection in idle} == {b"", b"HTTP/1.1 503"}

        def post(**headers):
            return server.http.post("/generate/", json={"text": ["a"], "max_new_tokens": 1}, headers=headers)

        assert (post(Origin="https://other.example").status_code, post(Host="other.example").status_code) == (403, 403)
        assert post(Origin="https://ui.example").headers["access-control-allow-origin"] == "https://ui.example"
        assert len(server.post("/tokenize/", text=list("abcde"))["token_ids"]) == 5
        assert server.post("/generate/", 400, text=[])["method"] == "generate"
