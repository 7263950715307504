"""HTTP errors, and the parsing of a request's body."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60
CLIENT_LEFT = 499  # nginx's status; it shows only in the metrics


class ApiError(Exception):
    """An error to send to the client. `more` holds further fields of its body."""

    def __init__(self, status: int, message: str, retry_seconds: int | None = None, **more: Any) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_seconds = retry_seconds
        self.more = more


class Body(BaseModel):
    """A request's JSON body. A field that is null counts as left out."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def refuse_unsupported(self, harmless: dict[str, tuple[object, ...]]) -> None:
        """Raise a 400 for a field that would change the answer: one of these, with a value that is not listed."""
        for name, value in (self.model_extra or {}).items():
            if name in harmless and value is not None and value not in harmless[name]:
                raise ApiError(400, f"`{name}` is not supported. Leave it out.")


Parsed = TypeVar("Parsed", bound=Body)


async def parsed(http: Request, kind: type[Parsed]) -> Parsed:
    """Parse the body as JSON, whatever type it declares: `curl -d` declares a form."""
    too_large = ApiError(413, f"the request is larger than {MAX_BODY_BYTES >> 20} MiB. Send fewer or shorter prompts.")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
        return kind.model_validate_json(body)
    except TimeoutError:
        raise ApiError(408, f"the request's body did not arrive within {BODY_SECONDS} s.") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client has left.") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = f"`{str(first['loc'][0])[:60]}`" if first["loc"] else "the body"
        raise ApiError(400, f"{where}: {first['msg']}.") from None
