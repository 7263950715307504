"""HTTP errors, and the parsing of a request's body."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from gpuplan.units import MIB

MAX_BODY_BYTES = 4 * MIB
MAX_BODY_BYTES_WITH_IMAGES = 32 * MIB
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


class FieldError(ApiError):
    """One field of the request is wrong. `code` is OpenAI's name for how."""

    def __init__(self, field: str, message: str, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(status, message)
        self.field = field
        self.code = code


class TooLong(ApiError):
    """A prompt, or its answer with it, has more than `max_tokens`."""

    def __init__(self, max_tokens: int, message: str) -> None:
        super().__init__(400, message)
        self.max_tokens = max_tokens


def unsupported(field: str, why: str = "is not supported. Leave it out") -> FieldError:
    return FieldError(field, f"`{field}` {why}.", "unsupported_parameter")


class Body(BaseModel):
    """A request's JSON body. A field that is null counts as left out."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def refuse_unsupported(self, harmless: dict[str, tuple[object, ...]]) -> None:
        """Raise a 400 for a field that would change the answer: one of these, with a value that is not listed."""
        for name, value in (self.model_extra or {}).items():
            if name in harmless and value is not None and value not in harmless[name]:
                raise unsupported(name)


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
        first = error.errors(include_input=False)[0]
        if not first["loc"]:
            raise ApiError(400, f"the body: {first['msg']}.") from None
        field = str(first["loc"][0])[:60]
        raise FieldError(field, f"`{field}`: {first['msg']}.") from None
