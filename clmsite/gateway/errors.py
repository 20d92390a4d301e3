"""Refusals and failures, in the shape that OpenAI clients expect."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from django.http import HttpResponse

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        else:
            kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> HttpResponse:
        response = json_response(self.body(), self.status)
        if self.retry_after is not None:
            response["Retry-After"] = max(1, math.ceil(self.retry_after))
        if self.status == 401:
            response["WWW-Authenticate"] = "Bearer"
        return response


def no_worker() -> ApiError:
    message = "No worker is ready: the model may be loading. Try again in a few seconds."
    return ApiError(503, message, code="worker_unavailable", retry_after=2)


def database_away(message: str, cause: Exception) -> ApiError:
    """The cause goes to the log only, since it may name hosts and users."""
    logger.warning("%s (%s)", message, cause)
    return ApiError(503, message, code="database_unavailable", retry_after=5)


def internal_error() -> ApiError:
    return ApiError(500, "The server failed. Its log has the cause.", code="internal_error")


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request body is over {limit:,} bytes.", code="request_too_large")


def wrong_method(allowed: Sequence[str]) -> HttpResponse:
    refusal = ApiError(405, f"Use {allowed[0]}.", code="method_not_allowed").response()
    refusal["Allow"] = ", ".join(allowed)
    return refusal


def json_response(body: object, status: int = 200) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(body), status=status, content_type="application/json")
