"""Reading a request's body, within limits of size and time."""

import asyncio
from typing import TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from gpuplan.launcher.frontend.api_errors import ApiError, Body, invalid_body
from gpuplan.units import MIB

MAX_BODY_BYTES = 4 * MIB
MAX_BODY_BYTES_WITH_IMAGES = 32 * MIB
BODY_SECONDS = 60
CLIENT_LEFT = 499  # nginx's status; it shows only in the metrics


Parsed = TypeVar("Parsed", bound=Body)


async def parsed(http: Request, kind: type[Parsed], max_bytes: int = MAX_BODY_BYTES) -> Parsed:
    """Parse the body as JSON, whatever type it declares: `curl -d` declares a form."""
    too_large = ApiError(413, f"the request is larger than {max_bytes // MIB} MiB. Send fewer or shorter prompts.")
    if int(http.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
        return kind.model_validate_json(body)
    except TimeoutError:
        raise ApiError(408, f"the request's body did not arrive within {BODY_SECONDS} s.") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client has left.") from None
    except ValidationError as error:
        raise invalid_body(error) from None
