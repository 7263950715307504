"""What can be wrong with a request in OpenAI's form, whether a client sends it or a batch file holds it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError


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


def invalid_body(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    if not first["loc"]:
        return ApiError(400, f"the body: {first['msg']}.")
    field = str(first["loc"][0])[:60]
    return FieldError(field, f"`{field}`: {first['msg']}.")
