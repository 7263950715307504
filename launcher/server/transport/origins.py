"""Keeping web pages out of a server that has no API key. A browser on this machine would let any page post to it."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from gpuplan.launcher.ipc.commands import ServerLimits

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def foreign_sender(headers: Headers, limits: ServerLimits, on_loopback: bool) -> str | None:
    """Why a request is refused for where it comes from, or None."""
    origin = headers.get("origin")
    if origin is not None and not _is_local(_hostname(origin)) and not {"*", origin} & {*limits.allowed_origins}:
        return "web pages of other sites may not use this server. Start it with --allow-origin, or with an API key."
    # A page can point its own name at this machine, but its posts then carry an Origin, which a proxy's do not.
    is_proxied = origin is None and any(name in headers for name in _PROXY_HEADERS)
    if on_loopback and not is_proxied and not _is_our_host(_hostname(f"//{headers.get('host', 'localhost')}"), limits):
        return "this server does not answer to that host name. Start it with --allow-host, or with an API key."
    return None


def _is_our_host(name: str, limits: ServerLimits) -> bool:
    own = socket.gethostname().lower()
    allowed = {_hostname(f"//{host}") for host in limits.allowed_hosts}
    if "*" in allowed or name in (own, own.partition(".")[0], *_CONTAINER_HOSTS, *allowed):
        return bool(name)
    return _is_local(name) or _address(name) is not None


def _is_local(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
