"""Keeping a crowd of connections from using up the process's file descriptors."""

import contextlib
import resource
import socket
import time
from typing import Any

import uvicorn

from gpuplan.launcher.server.transport.peers import OwnConnections

RESERVED_DESCRIPTORS = 256  # for workers' pipes, the log and model files
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that it is they who close it
FIRST_REQUEST_SECONDS = 10
CROWDED_IDLE_SECONDS = 1  # while others are being turned away
_BUSY = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Listener(socket.socket):
    """A listening socket that turns a connection away rather than give it one of the last descriptors."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(fileno=descriptor)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_descriptor = max(limit - RESERVED_DESCRIPTORS, limit // 2)
        self.turned_away_at = -float("inf")
        self.own_connections = OwnConnections(self.getsockname()[:2])

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self.own_connections.note_new(address[:2])
        if connection.fileno() < self._max_descriptor:  # a new one is always the lowest that is free
            return connection, address
        self.turned_away_at = time.monotonic()
        with connection, contextlib.suppress(OSError):
            connection.send(_BUSY, socket.MSG_DONTWAIT)
        raise ConnectionAbortedError  # asyncio takes this for a client that left in the queue


class HttpServer(uvicorn.Server):
    """Closes idle connections. uvicorn times one only between a reply and the next byte."""

    def __init__(self, config: uvicorn.Config, listener: Listener) -> None:
        super().__init__(config)
        self.listener = listener
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by connection, and its last request

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # there are ten ticks a second
            self._close_idle()
        return await super().on_tick(counter)

    def _close_idle(self) -> None:
        now = time.monotonic()
        is_crowded = now < self.listener.turned_away_at + 2 * CROWDED_IDLE_SECONDS
        connections: list[Any] = list(self.server_state.connections)
        idle = [(one, one.cycle) for one in connections if one.cycle is None or one.cycle.response_complete]
        self._idle_since = {key: self._idle_since.get(key, now) for key in idle}
        for (connection, last_request), since in self._idle_since.items():
            patience = KEEP_ALIVE_SECONDS if last_request else FIRST_REQUEST_SECONDS
            if now - since > (CROWDED_IDLE_SECONDS if is_crowded else patience):
                connection.transport.close()
