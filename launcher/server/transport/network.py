"""A server's socket, and how to reach it from elsewhere."""

import contextlib
import errno
import getpass
import ipaddress
import os
import shlex
import socket
from collections.abc import Mapping

from gpuplan.errors import BadInput

BACKLOG = 2048
_SUBMIT_HOSTS = ("SLURM_SUBMIT_HOST", "SGE_O_HOST", "PBS_O_HOST")


def listen(host: str, port: int, guarded: bool) -> socket.socket:
    """Open the listening socket. Only loopback is allowed unless `guarded`: by an API key, or by `--no-auth`."""
    if not 0 <= port <= 65535:
        raise BadInput(f"--port {port} is no port. Give one from 1 to 65535, or 0 for any that is free.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not guarded and not is_loopback(str(address[0])):
            raise BadInput(
                f"--host {host} lets anyone who can reach this machine use the model. "
                "Set GPUPLAN_API_KEY, or pass --no-auth if that is what you want."
            )
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise BadInput(f"port {port} is in use or not allowed. Choose another with --port; 0 finds one.") from None
        raise BadInput(f"--host {host} is not an address of this machine. Leave it out for loopback.") from None


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def authority(listener: socket.socket) -> str:
    """The HOST:PORT of a URL that reaches the socket."""
    ip, port = listener.getsockname()[:2]
    if ipaddress.ip_address(ip).is_unspecified:
        return f"{socket.gethostname()}:{port}"
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def tunnel_command(listener: socket.socket, login_node: str | None, environment: Mapping[str, str] = os.environ) -> str:
    """The ssh command that reaches the server. Under a scheduler, the submitting host is taken for the login node."""
    node = socket.gethostname()
    user = ""
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = f"{getpass.getuser()}@"
    login = login_node or next(filter(None, map(environment.get, _SUBMIT_HOSTS)), node)
    jump = []
    if login.split(".")[0] != node.split(".")[0]:
        jump = ["-J", login if "@" in login else user + login]
    return shlex.join(["ssh", "-N", "-L", f"{listener.getsockname()[1]}:{authority(listener)}", *jump, user + node])
