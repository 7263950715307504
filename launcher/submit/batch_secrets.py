"""How a batch job gets the submitter's variables. PBS and Grid Engine show every user those that are passed by name."""

import os
import secrets
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.planner.hardware.host import user_cache
from gpuplan.privacy import make_private_folder, write_file

API_KEY = "GPUPLAN_API_KEY"
NOTIFY_URL = "GPUPLAN_NOTIFY_URL"
_TOKENS = (API_KEY, "HF_TOKEN")
_PLAIN = (
    *(f"{API_KEY}_PATH", "GPUPLAN_CLAIMS_DIR", "GPUPLAN_CONFIG", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"),
    *("HF_TOKEN_PATH", "HF_HOME", "HF_HUB_OFFLINE", "no_proxy", "NO_PROXY", "SSL_CERT_FILE"),
)
_URLS = ("HF_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")  # they may hold a password


@dataclass
class JobVariables:
    by_name: list[str] = field(default_factory=list)  # that the scheduler is to pass on
    lines: list[str] = field(default_factory=list)  # of shell code, for the others


def job_variables(serves: bool, inherits: bool) -> JobVariables:
    """Save each secret in a file of its owner's, for a job that `inherits` no variables. Only a server gets the key."""
    variables = JobVariables(lines=[] if serves else [f"unset {API_KEY} {API_KEY}_PATH"])
    for name in () if inherits else (*_TOKENS, *_PLAIN, *_URLS, NOTIFY_URL):
        value = os.environ.get(name)
        if not value or (name.startswith(API_KEY) and not serves):
            continue
        if name in _TOKENS:
            variables.lines.append(f"export {name}_PATH={shlex.quote(str(_saved(name, value)))}")
        elif name == NOTIFY_URL or (name in _URLS and "@" in value):
            variables.lines += [f"{name}=$(cat {shlex.quote(str(_saved(name, value)))})", f"export {name}"]
        else:
            variables.by_name.append(name)
    return variables


def _saved(name: str, value: str) -> Path:
    """A file that holds the value. An earlier one is never changed, since a job in the queue may need it."""
    folder = user_cache().absolute() / "gpuplan" / "secrets"
    try:
        make_private_folder(folder)
        path = next((path for path in folder.glob(f"{name}-*") if path.read_bytes() == os.fsencode(value)), None)
        if path is None:
            write_file(path := folder / f"{name}-{secrets.token_hex(4)}", os.fsencode(value))
    except OSError as error:
        raise BadInput(f"cannot save {name} in {folder}: {error.strerror}. Point XDG_CACHE_HOME elsewhere.") from None
    return path
