"""Waiting out a busy Hub, and turning what its client raises into messages."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from gpuplan.errors import BadInput, GpuplanError, first_line

RETRY_SECONDS = (1, 2, 4, 8, 16)
MAX_RETRY_SECONDS = 300  # the Hub's rate limits are counted over five minutes
_BUSY = (429, 500, 502, 503, 504)
Value = TypeVar("Value")


def with_retries(call: Callable[[], Value]) -> Value:
    """Call the Hub, and again while it answers that it is busy. A network that is down is not waited for."""
    for seconds in RETRY_SECONDS:
        try:
            return call()
        except Exception as error:
            response = _response_of(error)
            if response is None or response.status_code not in _BUSY:
                raise
            asked = re.search(
                r"(?:^|;\s*t=)(\d+)", response.headers.get("Retry-After") or response.headers.get("RateLimit", "")
            )
            time.sleep(min(int(asked[1]), MAX_RETRY_SECONDS) if asked else seconds)
    return call()


@contextlib.contextmanager
def hub_errors(name: str, cache: Path) -> Iterator[None]:
    """Turn whatever the Hub client raises into a message."""
    from huggingface_hub import errors

    try:
        yield
    except GpuplanError:
        raise
    except errors.GatedRepoError:
        raise BadInput(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{name} has no such `revision`. Give a branch, tag or commit that it has.") from None
    except errors.OfflineModeIsEnabled:
        raise GpuplanError(
            f"{name} is not (or not wholly) in {cache}, and HF_HUB_OFFLINE is set. "
            "Unset it, or point HF_HOME at the cache that holds the model."
        ) from None
    except errors.HFValidationError:
        raise _no_such_model(name) from None
    except Exception as error:  # the HTTP library's errors differ between releases of the Hub client
        if (response := _response_of(error)) is not None and response.status_code >= 401:
            raise _refused(name, response) from None
        if isinstance(error, OSError) and error.errno and error.filename:
            raise GpuplanError(f"cannot write to {cache}: {error.strerror}. Point HF_HOME elsewhere.") from None
        raise GpuplanError(
            f"cannot fetch {name} from the Hub ({first_line(error)}). Check the network and run the same "
            f"command again, or download it to {cache} on a machine that has one."
        ) from None


def _refused(name: str, response: Any) -> GpuplanError:
    """The host that refused, in its own words, with the likely cure."""
    status = response.status_code
    url = urlsplit(str(response.request.url))
    words = response.headers.get("X-Error-Message", "")[:300].rstrip(".")
    said = f"{url.netloc.rpartition('@')[2]} answered {status}{f' ({words})' if words else ''}"
    if status in _BUSY:
        return GpuplanError(f"cannot fetch {name}: {said}, and goes on doing so. Run the same command again later.")
    if re.search("token|credentials|expired", words, re.IGNORECASE):
        return BadInput(f"cannot fetch {name}: {said}. Check HF_TOKEN and its permissions, or run `hf auth login`.")
    is_about_the_model = "/api/models/" in url.path and "/tree/" not in url.path and status in (401, 404)
    if is_about_the_model or response.headers.get("X-Error-Code") == "RepoNotFound":
        return _no_such_model(name)
    return GpuplanError(
        f"cannot fetch {name}: {said}. A firewall, proxy or mirror must pass both the Hub and its storage hosts."
    )


def _no_such_model(name: str) -> BadInput:
    return BadInput(
        f"there is no folder `{name}`, and the Hub has no model of that name that you may read. "
        "Check the spelling; for a private model, run `hf auth login`."
    )


def _response_of(error: BaseException | None) -> Any:
    """The HTTP response behind an error. The client wraps some in errors about its cache."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__cause__
    return None
