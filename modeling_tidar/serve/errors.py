"""The error that a client gets."""

from typing import Any

from starlette.responses import JSONResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A response with an HTTP `status`. `param` names the field at fault.

    Attributes:
        overflow: For a prompt that is too long, its tokens as far as they were counted, and the most that may be.
    """

    overflow: tuple[int, int] | None = None

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.headers = _HEADERS.get(status)

    def body(self) -> dict[str, Any]:
        """Returns it in OpenAI's shape."""
        client_kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else client_kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)
