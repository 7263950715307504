"""Whose process is at the other end of a connection. On a shared machine, loopback is every user's."""

import ipaddress
import os
import struct
from collections.abc import Iterator
from pathlib import Path

Address = tuple[str, int]
_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_READINGS = 3  # a reading may miss a socket while others come and go


class OwnConnections:
    """The connections to one listening socket that come from this user's processes, by the kernel's table of sockets.

    The far end of an SSH tunnel is a process of the user who opened it.
    """

    def __init__(self, server: Address) -> None:
        self._server = server
        self._clients: set[Address] = set()

    def note_new(self, client: Address) -> None:
        """A connection has been accepted. Its address may have been another's before."""
        self._clients.discard(client)

    def __contains__(self, client: Address) -> bool:
        for _ in range(_READINGS):
            if client in self._clients:
                return True
            owners = dict(self._owners())
            self._clients = {address for address, uid in owners.items() if uid == os.geteuid()}
            if client in owners:
                break
        return client in self._clients

    def _owners(self) -> Iterator[tuple[Address, int]]:
        port = f":{self._server[1]:04X} "
        for table in filter(Path.exists, _TABLES):
            for line in table.read_text().splitlines():
                if port in line:
                    _, local, remote, *_, uid, _, inode = line.split()[:10]
                    if _address(remote) == self._server and inode != "0":  # a closed socket is listed as root's
                        yield _address(local), int(uid)


def _address(text: str) -> Address:
    """The kernel writes an address as 32-bit words in hex, each in the machine's own byte order."""
    host, _, port = text.partition(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    ip = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(ip, "ipv4_mapped", None) or ip), int(port, 16)
