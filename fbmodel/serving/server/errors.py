"""Every way in which a request can fail, as each protocol and the metrics tell it."""

from typing import Any

from fbmodel.serving.store import log

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 504: "timeout"}


class RequestError(Exception):
    """`status` is HTTP's and `code` is gRPC's. `parameter` names the field at fault, for OpenAI's clients."""

    status, code, outcome = 500, "INTERNAL", "failed"

    def __init__(self, message: str, parameter: str | None = None) -> None:
        # A client's text may be of any length, and need not be valid Unicode.
        super().__init__(message[:4000].encode(errors="backslashreplace").decode())
        self.parameter = parameter

    @staticmethod
    def of(error: Exception) -> "RequestError":
        if isinstance(error, RequestError):
            return error
        if isinstance(error, MemoryError):
            log.warning("a request lacked memory: %s", str(error))
            return Unavailable(f"out of memory: {error}".removesuffix(": "))
        log.error("a request failed", exc_info=error)
        return RequestError(f"internal error ({type(error).__name__}); see the server's log")


class BadRequest(RequestError):
    status, code, outcome = 400, "INVALID_ARGUMENT", "invalid"


class ContextExceeded(BadRequest):
    """Clients know it by its code, and may then shorten a conversation."""


class Unauthorized(RequestError):
    status, code = 401, "UNAUTHENTICATED"


class Forbidden(RequestError):
    status, code = 403, "PERMISSION_DENIED"


class NotFound(RequestError):
    status, code, outcome = 404, "NOT_FOUND", "not_found"


class TooLarge(RequestError):
    status, code, outcome = 413, "RESOURCE_EXHAUSTED", "invalid"


class UnsupportedEncoding(RequestError):
    status = 415


class Overloaded(RequestError):
    # gRPC's clients take RESOURCE_EXHAUSTED for a message that is too large, and try this one again.
    status, code, outcome = 429, "UNAVAILABLE", "refused"


class Unimplemented(RequestError):
    status, code = 501, "UNIMPLEMENTED"


class Unavailable(RequestError):
    status, code = 503, "UNAVAILABLE"


class DeadlineExceeded(RequestError):
    status, code, outcome = 504, "DEADLINE_EXCEEDED", "timed_out"


def error_body(failure: RequestError) -> dict[str, Any]:
    """As OpenAI's clients read it."""
    status = failure.status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "model_not_found" if (status, failure.parameter) == (404, "model") else _ERROR_CODES.get(status)
    if isinstance(failure, ContextExceeded):
        code = "context_length_exceeded"
    return {"error": {"message": str(failure), "type": kind, "param": failure.parameter, "code": code}}
