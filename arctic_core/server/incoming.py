"""Reading a request within limits, and answering for whoever is at fault when it cannot be served."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from arctic_core.errors import ArcticError, BackendError, InputError
from arctic_core.server.options import MAX_JSON_BYTES, STALLED_BODY_S, UPLOAD_TIMEOUT_S, HttpError
from arctic_core.server.request_table import error_fields
from arctic_core.wire.cortex import INVALID_REQUEST
from arctic_core.wire.frames import MAX_DEPTH, parse_json

logger = logging.getLogger(__name__)

Handler = Callable[[Request], Awaitable[Mapping[str, Any] | Response]]


async def read_body(request: Request, limit: int) -> bytearray:
    too_large = f"The request's body is over {limit} bytes. Send it in chunks."
    if int(request.headers.get("content-length", 0)) > limit:
        raise HttpError(413, too_large)
    body, clock = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S), asyncio.timeout(STALLED_BODY_S) as stall:
            async for piece in request.stream():
                stall.reschedule(clock() + STALLED_BODY_S)
                body += piece
                if len(body) > limit:
                    raise HttpError(413, too_large)
    except (TimeoutError, ClientDisconnect):
        num_bytes = len(body)
        body.clear()
        raise HttpError(408, f"The request's body stalled after {num_bytes} bytes. Send it again.") from None
    return body


async def read_json(request: Request) -> dict[str, Any]:
    value = parse_json(await read_body(request, MAX_JSON_BYTES) or b"{}", bounded=True)
    if not isinstance(value, dict):
        raise HttpError(400, "The request's body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
    if level:
        raise HttpError(400, f"The request's JSON is nested over {MAX_DEPTH} deep.")
    return value


def query_number(request: Request, key: str) -> int | None:
    text = request.query_params.get(key)
    if text and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise HttpError(400, f"{key}={text!r:.40} must be a whole number, 0 or more.")
    return int(text) if text else None


@contextmanager
def parsing() -> Iterator[None]:
    """Around code that indexes a stranger's structures, where these errors mean a bad shape."""
    try:
        yield
    except ArcticError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        logger.warning("Could not parse a request.", exc_info=True)
        raise InputError(f"The request is malformed ({type(error).__name__}: {error}).") from None


def answering(handler: Handler, *, typed_errors: bool) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            reply = await handler(request)
            return reply if isinstance(reply, Response) else JSONResponse(reply)
        except HttpError as error:
            headers = {"Connection": "close"} if error.status == 408 else None
            body = {"message": str(error), "code": error.code, **error.fields}
            return JSONResponse(body, error.status, headers)
        except ArcticError as error:
            fields = error_fields(error, "message", typed=typed_errors)
            return JSONResponse(fields | {"message": fields["message"][:2000], "code": INVALID_REQUEST}, 400)
        except Exception as error:
            logger.exception("Failed on %s %r.", request.method, request.url.path)
            fault = BackendError(f"The server failed, and its output has the traceback: {error!r:.1000}")
            return JSONResponse(error_fields(fault, "message", typed=typed_errors), 500)

    return answer
