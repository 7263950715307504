"""The web application: who may come in, how errors read, and the routes that are about the server itself."""

import secrets
import time
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpuplan.errors import first_line
from gpuplan.launcher.frontend.api_errors import ApiError
from gpuplan.launcher.ipc.commands import ServerLimits
from gpuplan.launcher.server import openai_api
from gpuplan.launcher.server.async_client import AsyncPoolClient
from gpuplan.launcher.server.bloom_api import Bloom
from gpuplan.launcher.server.metrics import Metrics
from gpuplan.launcher.server.openai_replies import error_body
from gpuplan.launcher.server.transport.bodies import CLIENT_LEFT
from gpuplan.launcher.server.transport.connections import Listener
from gpuplan.launcher.server.transport.network import is_loopback
from gpuplan.launcher.server.transport.origins import foreign_sender

HEALTH = "/health"


def application(pool_client: AsyncPoolClient, metrics: Metrics, model: str, listener: Listener) -> ASGIApp:
    limits = pool_client.server_limits
    app = FastAPI(openapi_url=None)
    app.include_router(Bloom(pool_client).router)
    app.include_router(openai_api.OpenAI(pool_client, model).router)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.get(HEALTH)
    async def health() -> dict[str, str]:
        pool_client.require_ready()
        return {"state": pool_client.status.state}

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        """Check who is asking, and count the request by its route and status."""
        http = Request(scope)
        started = time.monotonic()
        status = CLIENT_LEFT  # unless a reply begins

        async def recording_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            refusal = None if scope["path"] == HEALTH else _refusal(http, limits, listener)
            answer = await _error_response(http, refusal) if refusal else app
            await answer(scope, receive, recording_send)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never a client's own text: labels are kept for ever
            metrics.requests.labels(route, status).inc()
            metrics.seconds.labels(route).observe(time.monotonic() - started)

    if not limits.allowed_origins:
        return guarded
    return CORSMiddleware(guarded, limits.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"])


def _refusal(http: Request, limits: ServerLimits, listener: Listener) -> ApiError | None:
    if not limits.api_key:
        if not limits.no_auth and tuple(http.scope["client"] or ()) not in listener.own_connections:
            return ApiError(403, "this server answers only its owner. For others, it needs an API key or --no-auth.")
        why = foreign_sender(http.headers, limits, is_loopback(listener.getsockname()[0]))
        return ApiError(403, why) if why else None
    if _has_key(http, limits.api_key):
        return None
    return ApiError(401, "the API key is missing or wrong. Send `Authorization: Bearer KEY`.")


def _has_key(http: Request, key: str) -> bool:
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())


async def _error_response(http: Request, error: Any) -> Response:
    """Any exception, as an error body in the protocol of the route."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. Try POST /generate/ or POST /v1/chat/completions.")
    elif not isinstance(error, ApiError):  # uvicorn logs the traceback
        error = ApiError(500, f"gpuplan failed: {type(error).__name__}: {first_line(error)}")
    if http.scope["path"].startswith("/v1/"):
        body = error_body(error)
    else:
        name = "Client Left" if error.status == CLIENT_LEFT else HTTPStatus(error.status).phrase
        query = {key: getattr(http.state, key, None) for key in ("query_id", "method")}
        body = {"error": name, "message": error.message, **query, **error.more}
    headers = {"Retry-After": str(error.retry_seconds)} if error.retry_seconds else None
    return JSONResponse(body, error.status, headers)
