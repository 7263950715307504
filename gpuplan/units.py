"""Sizes, durations and counts, to and from text."""

import re

KIB = 2**10
MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([kmgt]?)(i?b?)", re.IGNORECASE)
_DURATION = r"(\d+(?:\.\d+)?)(days?|d|hours?|h|minutes?|min|m|seconds?|s)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_bytes(text: str | int) -> int:
    """Parse `22.22 GiB`, `500MB`, `2G` (binary, as schedulers read it) or a number of bytes."""
    match = _SIZE.fullmatch(str(text).strip())
    if not match:
        raise ValueError(f"`{text}` is not a size; write it like 20GiB or 500MiB")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix.lower() == "b" else 1024
    exponent = ("", "k", "m", "g", "t").index(prefix.lower())
    return round(float(number) * base**exponent)


def parse_duration(text: str | float) -> float:
    """Parse `2h`, `1h30m`, `90min`, `1.5d`, `2:00:00` or a number of seconds."""
    written = str(text).lower().replace(" ", "")
    written = re.sub(r"^(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", written)
    if isinstance(text, int | float):
        written += "s"
    if not re.fullmatch(f"(?:{_DURATION})+", written):
        raise ValueError(f"`{text}` is not a duration; write it like 2h, 1h30m or 45m")
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_DURATION, written))


def size(n_bytes: float) -> str:
    """Format a size in binary units: `1.5 GiB`, `300 MiB`, `12 KiB`."""
    if abs(n_bytes) >= GIB:
        return f"{n_bytes / GIB:.1f} GiB"
    if abs(n_bytes) >= MIB:
        return f"{n_bytes / MIB:.0f} MiB"
    return f"{n_bytes / KIB:.0f} KiB"


def duration(seconds: float) -> str:
    """Format a duration in its two largest units: `45s`, `3m05s`, `2h10m`, `1d04h`."""
    whole = round(seconds)
    if whole < 60:
        return f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 86400:
        return f"{whole // 3600}h{whole % 3600 // 60:02}m"
    return f"{whole // 86400}d{whole % 86400 // 3600:02}h"


def count(n: int, noun: str) -> str:
    """Format a number with its noun: `1 row`, `1,200 rows`."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
