"""Errors in OpenAI's shape."""

from typing import Any

from openai.types import ErrorObject


class ApiError(Exception):
    """An answer with an HTTP `status`. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        error = ErrorObject(message=str(self), type=kind or "invalid_request_error", param=self.param, code=self.code)
        return {"error": error.model_dump(exclude_unset=True)}
