"""Requests between one user's processes on one machine, over a Unix socket.

Messages are pickles, so both ends insist on a folder that only this user can enter.
"""

import asyncio
import itertools
import os
import pickle
import shutil
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from arctic_core.errors import ArcticError, BackendError, portable
from arctic_core.ops.definitions import Request

HEADER = struct.Struct("<QQ")  # message number, and size; a size of 0 cancels that message


def _write(writer: asyncio.StreamWriter, number: int, message: object) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    if not writer.is_closing():
        writer.writelines([HEADER.pack(number, len(payload)), payload])


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
            yield number, await reader.readexactly(size)


class SocketServer:
    def __init__(self, path: str, handle: Callable[[str, Request | None], Awaitable[Any]]) -> None:
        self.path = path
        self._handle = handle
        self._listening: asyncio.Task[asyncio.Server] | None = None
        self._connections: set[asyncio.StreamWriter] = set()

    async def listen(self) -> None:
        if self._listening is None:
            os.mkdir(os.path.dirname(self.path), 0o700)
            self._listening = asyncio.create_task(asyncio.start_unix_server(self._serve, self.path))
        await self._listening

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        answering: dict[int, asyncio.Task[None]] = {}
        async for number, payload in _messages(reader):
            if payload:
                answering[number] = asyncio.create_task(self._answer(writer, number, payload))
                answering[number].add_done_callback(partial(answering.pop, number))
            elif number in answering:
                answering[number].cancel()
        for task in answering.values():
            task.cancel()
        self._connections.discard(writer)
        writer.close()

    async def _answer(self, writer: asyncio.StreamWriter, number: int, payload: bytes) -> None:
        try:
            _write(writer, number, await self._handle(*pickle.loads(payload)))
        except Exception as error:
            _write(writer, number, portable(error))

    async def close(self) -> None:
        if self._listening is not None:
            (await self._listening).close()
            for writer in self._connections:
                writer.close()
            shutil.rmtree(os.path.dirname(self.path), ignore_errors=True)


class SocketClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._receiving = asyncio.create_task(self._receive(reader))

    @classmethod
    async def connect(cls, path: str) -> Self:
        try:
            folder = os.lstat(os.path.dirname(path))
            if folder.st_uid != os.getuid() or folder.st_mode & 0o077:
                raise PermissionError("its folder is not private to this user")
            return cls(*await asyncio.open_unix_connection(path))
        except OSError as error:
            raise BackendError(
                f"Cannot attach to the in-process jobs at {path}: {error}. Their owner must be running on "
                'this machine; across machines, use comm_protocol="ray".'
            ) from error

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        async for number, payload in _messages(reader):
            if (reply := self._replies.get(number)) is not None:
                reply.set_result(payload)

    async def send(self, job_id: str, request: Request | None) -> Any:
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            _write(self._writer, number, (job_id, request))
            either: list[asyncio.Future[Any]] = [reply, self._receiving]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if not self._writer.is_closing():
                self._writer.write(HEADER.pack(number, 0))
            raise
        finally:
            del self._replies[number]
        if not reply.done():
            raise BackendError(f"Job {job_id} is gone: the client that created it has ended.")
        result = pickle.loads(reply.result())
        if isinstance(result, ArcticError):
            raise result
        return result

    async def close(self) -> None:
        self._writer.close()
        await self._receiving
