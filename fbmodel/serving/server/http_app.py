"""The HTTP application: its routes, whom it lets in, and its errors."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from fbmodel.serving.server.bodies import header, json_response
from fbmodel.serving.server.errors import RequestError, error_body
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.kserve.routes import TensorRoutes
from fbmodel.serving.server.openai.routes import openai_routes
from fbmodel.serving.server.origins import Origins

# A load balancer's probes carry no key.
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_OPENAI = "/v1/"
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class HttpApp:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._openai = Router(openai_routes(gateway))
        self._others = Router([*TensorRoutes(gateway).routes(), Route("/metrics", self._metrics)])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # The router then raises its errors, and does not answer them in plain text.
        path = _own_path(scope)
        try:
            self._origins(scope).check(scope["headers"])
            if (keys := self._gateway.keys) and path not in _OPEN_PATHS:
                keys.check(header(Request(scope), b"authorization") or "")
            await (self._openai if path.startswith(_OPENAI) else self._others)(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(scope, error)(scope, receive, send)

    def _origins(self, scope: Scope) -> Origins:
        return self._gateway.origins

    async def _metrics(self, request: Request) -> Response:
        def response() -> Response:
            from fbmodel.serving.server import metrics  # Prometheus would slow the start.

            return Response(metrics.report(self._gateway.workers), media_type=metrics.MEDIA_TYPE)

        await self._gateway.scheduler.health.review_briefly()
        return await asyncio.to_thread(response)


def _own_path(scope: Scope) -> str:
    """Without the prefix under which Ray serves the routes."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def error_response(scope: Scope, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        failure, headers = RequestError(error.detail), error.headers
        failure.status = error.status_code
    else:
        failure = RequestError.of(error)
        headers = _HEADERS.get(failure.status)
    body = error_body(failure) if _own_path(scope).startswith(_OPENAI) else {"error": str(failure)}
    return json_response(body, failure.status, headers)
