"""What both ends of a run's socket share. The run sends lines of JSON; a viewer sends one word a line."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def is_own_user(connection: socket.socket) -> bool:
    """The kernel's word on the other end, for file systems that ignore a folder's mode."""
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())
