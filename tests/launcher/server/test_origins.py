import pytest
from starlette.datastructures import Headers

from gpuplan.launcher.ipc.commands import ServerLimits
from gpuplan.launcher.server.transport.origins import foreign_sender

LIMITS = ServerLimits(allowed_origins=("https://ui.example",), allowed_hosts=("llm.example",))


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"host": "localhost:8888"}, None),
        ({"host": "[::1]:5000", "origin": "http://127.0.0.1:3000"}, None),
        ({"host": "llm.example", "origin": "https://ui.example"}, None),
        ({"host": "gate.example", "x-forwarded-for": "10.0.0.7"}, None),
        ({"host": "rebound.example:5000"}, "--allow-host"),
        ({"host": "localhost.rebound.example"}, "--allow-host"),
        ({"host": "rebound.example", "origin": "http://rebound.example", "via": "x"}, "--allow-origin"),
        ({"host": "localhost", "origin": "null"}, "--allow-origin"),
        ({"host": "localhost", "origin": "http://203.0.113.7"}, "--allow-origin"),
    ],
)
def test_who_may_use_a_server_with_no_key(headers, flag):
    why = foreign_sender(Headers(headers), LIMITS, on_loopback=True)
    assert flag in why if flag else why is None
