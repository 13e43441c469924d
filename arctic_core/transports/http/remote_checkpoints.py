"""Checkpoints that live on the service. Locally, each is a folder with one small file that points to it."""

import asyncio
import importlib.util
import math
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urlsplit

import httpx

from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import BackendError, CheckpointError, UnsupportedError
from arctic_core.folders import ADAPTER_CONFIG, new_folder
from arctic_core.results import CheckpointResult
from arctic_core.settings import Settings
from arctic_core.transports.http.endpoint import is_loopback
from arctic_core.transports.http.lowering import number
from arctic_core.transports.http.remote_job import RemoteJob
from arctic_core.transports.http.rest import RefusedError, RestClient, http_client
from arctic_core.wire.frames import parse_json

POINTER = "arctic_remote_checkpoint.json"
DOWNLOAD_ATTEMPTS = 5


class Pointer(Settings):
    error_type = CheckpointError

    format_version: Literal[1] = 1
    job_id: str
    checkpoint_id: str
    global_step: int
    saved_at_ns: int

    @property
    def route(self) -> str:
        return f"/{quote(self.job_id, safe='')}/checkpoints/{quote(self.checkpoint_id, safe='')}"


def _read_pointer(folder: Path) -> Pointer:
    try:
        return Pointer.parse(parse_json((folder / POINTER).read_bytes()))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {folder / POINTER}: {error} Use another checkpoint.") from error


class RemoteCheckpoints:
    def __init__(self, job: RemoteJob, config: ArcticRLClientConfig) -> None:
        self._job = job
        self._config = config
        self._root = Path(config.checkpoint_path or "checkpoints").absolute()
        self._keep = config.keep_checkpoints
        self._saved: list[str] = []

    async def create(self, kind: str = "resumable") -> Pointer:
        result = await self._job.run("/save", {"checkpoint_type": kind})
        in_path = re.search(r"cp_[\w-]+", str(result.get("stage_path")))
        checkpoint_id = str(result.get("checkpoint_id") or (in_path and in_path[0]))
        listed = (await self._job.call("GET", "/checkpoints")).get("checkpoints", ())
        entry = next((entry for entry in listed if entry.get("checkpoint_id") == checkpoint_id), None)
        if entry is None:
            raise CheckpointError(
                f"The service saved, but does not list the checkpoint {checkpoint_id!r:.100}."
            )
        steps = int(number(entry, "global_steps") or 0)  # the service leaves zeros out
        return Pointer(
            job_id=self._job.id, checkpoint_id=checkpoint_id, global_step=steps, saved_at_ns=time.time_ns()
        )

    async def restore(self, pointer: Pointer, **options: Any) -> None:
        source = {} if pointer.job_id == self._job.id else {"source_job_id": pointer.job_id}
        await self._job.run("/load", {"checkpoint_id": pointer.checkpoint_id, **source, **options})

    async def discard(self, pointer: Pointer) -> None:
        try:
            await self._job.rest.call("DELETE", pointer.route)
        except RefusedError as error:
            if error.status != 404:  # which a repeat gets, after a lost reply
                raise

    async def save(self, path: str | None) -> CheckpointResult:
        if path and "://" in path:
            raise CheckpointError(
                f"Give a local folder to hold the checkpoint's pointer, not the URL {path!r}."
            )
        pointer = await self.create()
        folder = Path(path) if path else self._root / f"step_{pointer.global_step}-{self._job.id[:8]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f"{POINTER}.tmp"
            draft.write_text(pointer.model_dump_json(indent=2), encoding="utf-8")
            draft.replace(folder / POINTER)
        except OSError as error:
            raise CheckpointError(
                f"Saved as {pointer.route}, but cannot note that in {folder}: {error}."
            ) from error
        if path is None:
            self._saved = [*(saved for saved in self._saved if saved != str(folder)), str(folder)]
            while len(self._saved) > (self._keep or math.inf):
                with suppress(CheckpointError):  # the user has removed it already
                    await self.delete(self._saved.pop(0))
        return CheckpointResult(str(folder), pointer.global_step)

    def find(self, path: str | None) -> tuple[Path, Pointer]:
        """The checkpoint in `path`, or the most recently saved one among its subfolders."""
        root = Path(path) if path else self._root
        files = [root / POINTER] if (root / POINTER).exists() else list(root.glob(f"*/{POINTER}"))
        if not files:
            raise CheckpointError(
                f"There is no checkpoint of this service in {root}. Give a path that save_checkpoint "
                "returned on "
                "this backend; one that was saved in-process or on Ray cannot be uploaded."
            )
        return max(
            ((file.parent, _read_pointer(file.parent)) for file in files),
            key=lambda found: found[1].saved_at_ns,
        )

    async def delete(self, path: str) -> None:
        folder = Path(path)
        await self.discard(_read_pointer(folder))
        (folder / POINTER).unlink()
        with suppress(OSError):  # the user has put files of their own there
            folder.rmdir()

    async def export_hf(self, path: str, adapter_only: bool = False) -> CheckpointResult:
        with new_folder(path) as draft:
            pointer = await self.create("weights-only")
            try:
                await download(self._job.rest, pointer.route, draft)
            finally:
                await self.discard(pointer)
            # Which of the two the service exports under LoRA is not documented.
            is_adapter = (draft / ADAPTER_CONFIG).exists()
            if adapter_only and not is_adapter:
                raise UnsupportedError("The service exports no separate adapter. Pass adapter_only=False.")
            if is_adapter and not adapter_only:
                await asyncio.to_thread(self._merge, draft)
        return CheckpointResult(path, pointer.global_step)

    def _merge(self, folder: Path) -> None:
        if importlib.util.find_spec("peft") is None:
            raise UnsupportedError(
                "The adapter is merged on this machine. Install arctic-plugins[onprem], or pass "
                "adapter_only=True."
            )
        from arctic_core.engine.export import merge_adapter
        from arctic_core.engine.jobs import compute_thread

        compute_thread().submit(merge_adapter, self._config, folder).result()


async def download(rest: RestClient, route: str, folder: Path) -> None:
    for file in (await rest.call("POST", f"{route}:export")).get("files") or ():
        target = (folder / file["filename"]).resolve()
        if folder.resolve() not in target.parents:
            raise CheckpointError(f"The service named a file outside the folder: {file['filename']!r:.200}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        await _fetch(file["url"], target, int(float(file.get("size_bytes", 0))))


async def _fetch(url: str, target: Path, size: int) -> None:
    """On a connection of its own, which has no token: the address is signed, and is another host's."""
    async with http_client(url, local=is_loopback(urlsplit(url).hostname or "")) as http:
        for attempt in range(DOWNLOAD_ATTEMPTS):
            await asyncio.sleep(0.2 * (2**attempt - 1))
            with suppress(httpx.HTTPError), target.open("wb") as file:
                async with http.stream("GET", url) as response:
                    async for piece in response.raise_for_status().aiter_bytes():
                        if file.write(piece) and file.tell() > size:
                            break
                if file.tell() == size:
                    return
    raise BackendError(f"Could not download the {size} bytes of {target.name} from {urlsplit(url).hostname}.")
