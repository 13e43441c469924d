"""Checkpoints that live on the service. Locally, each is a folder with one small file that points to it."""

import asyncio
import hashlib
import importlib.util
import logging
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from arctic_core import folders
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.results import CheckpointResult
from arctic_core.checkpoints import Catalogue, Entry, Origin, Record
from arctic_core.errors import ArcticError, BackendError, CheckpointError, UnsupportedError
from arctic_core.transports.http.connection.clients import http_client
from arctic_core.transports.http.connection.rest import RefusedError, RestClient
from arctic_core.transports.http.job.remote_job import RemoteJob
from arctic_core.wire.cortex import is_loopback

logger = logging.getLogger(__name__)

DOWNLOAD_ATTEMPTS = 5
# Cortex exports a LoRA job as the base model, with the adapter in this folder.
ADAPTER_FOLDER = "default"
BASE_FILE = re.compile(r"config\.json|.*\.(safetensors|bin|pt)(\.index\.json)?")
# A draft of this kind is a journal: it lists the checkpoints on the service that a save may orphan.
JOURNAL_KIND = "pending"


class Pointer(Record):
    file_name = "arctic_remote_checkpoint.json"
    present_format = 2
    if_missing = "One that was saved in-process or on Ray cannot be uploaded to a service."

    job_id: str
    checkpoint_id: str
    num_training_gpus: int | None = None
    step_offset: int = 0
    """What `global_step` is over the service's own count, which a load without the optimizer restarts."""

    @classmethod
    def migrate(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"run_id": str(values.get("job_id"))[:8]}

    @property
    def route(self) -> str:
        return _route(self.job_id, self.checkpoint_id)


def _route(job_id: str, *checkpoint_id: str) -> str:
    return "/" + "/".join(quote(name, safe="") for name in (job_id, "checkpoints", *checkpoint_id))


def _routes_named_near(folder: Path) -> dict[str, str]:
    """A user's copy of a checkpoint's folder, or of the folder around it, points to the same checkpoint."""
    near = [folder, *folder.glob("*"), *folder.parent.glob("*")]
    near += [each / folder.name for each in folder.parent.parent.glob("*")]
    routes = {}
    for each in near:
        with suppress(CheckpointError):
            routes[os.path.realpath(each)] = Pointer.read(each).route
    return routes


def _add_to_journal(journal: Path, line: str) -> None:
    with (journal / "routes").open("a", encoding="utf-8") as file:
        print(line, file=file)


class RemoteCheckpoints:
    def __init__(self, job: RemoteJob, config: ArcticRLClientConfig) -> None:
        self._job = job
        self._config = config
        self.step_offset = 0
        run_id = hashlib.sha256(job.id.encode()).hexdigest()[:8]  # which attached clients share
        self.catalogue = Catalogue(Pointer, config.checkpoint_path, Origin.of(config), run_id)

    async def create(self, kind: str = "resumable", **options: Any) -> Pointer:
        result = await self._job.run("/save", {"checkpoint_type": kind, **options})
        in_path = re.search(r"cp_[\w-]+", str(result.get("stage_path")))
        checkpoint_id = str(result.get("checkpoint_id") or (in_path and in_path[0]))
        listed = (await self._job.call("GET", "/checkpoints")).get("checkpoints", ())
        entry = next((entry for entry in listed if entry.get("checkpoint_id") == checkpoint_id), None)
        if entry is None:
            raise CheckpointError(
                f"The service saved, but does not list the checkpoint {checkpoint_id!r:.100}."
            )
        steps = int(float(entry.get("global_steps") or 0))  # the service leaves zeros out
        return self.catalogue.new_record(
            steps + self.step_offset,
            job_id=self._job.id,
            checkpoint_id=checkpoint_id,
            num_training_gpus=self._config.training_gpus,
            step_offset=self.step_offset,
        )

    async def restore(self, pointer: Pointer, **options: Any) -> None:
        source = {} if pointer.job_id == self._job.id else {"source_job_id": pointer.job_id}
        await self._job.run("/load", {"checkpoint_id": pointer.checkpoint_id, **source, **options})

    async def _unless_gone(self, method: str, route: str) -> dict[str, Any]:
        try:
            return await self._job.rest.call(method, route)
        except RefusedError as error:
            if error.status != 404:  # which a repeat gets, after a lost reply
                raise
        return {}

    async def discard(self, pointer: Pointer) -> None:
        await self._unless_gone("DELETE", pointer.route)

    @asynccontextmanager
    async def _journalled(self, folder: Path, kind: str) -> AsyncIterator[tuple[Pointer, Path]]:
        """A new checkpoint and its journal. It is discarded, now or later, unless a folder names it."""
        with folders.draft(folder, "checkpoint", JOURNAL_KIND, stays=True) as journal:
            _add_to_journal(journal, _route(self._job.id))
            # Our own server keeps a label, by which a save can be found even if its reply was never read.
            label = {"arctic_options": {"label": journal.name}} if self._job.extended else {}
            pointer = await self.create(kind, **label)
            _add_to_journal(journal, pointer.route)
            try:
                yield pointer, journal
                failure = None
            except Exception as error:
                failure = error
        await self._delete_orphans([folder, *folder.parent.glob("*")])
        if failure:
            raise failure

    async def _delete_orphans(self, parents: list[Path]) -> None:
        try:
            for journal in folders.abandoned_drafts(dict.fromkeys(parents), JOURNAL_KIND):
                lines = (journal / "routes").read_text("utf-8").split() if any(journal.iterdir()) else []
                routes = set(lines[1:])
                if len(lines) == 1:
                    listed = (await self._unless_gone("GET", lines[0])).get("checkpoints", ())
                    labelled = [each["checkpoint_id"] for each in listed if each.get("label") == journal.name]
                    routes = {f"{lines[0]}/{quote(each, safe='')}" for each in labelled}
                for route in routes - set(_routes_named_near(journal.parent).values()):
                    await self._unless_gone("DELETE", route)
        except (ArcticError, OSError) as error:
            logger.warning("Could not delete a replaced checkpoint; the next save tries again: %s", error)

    async def save(self, path: str | None) -> CheckpointResult:
        if path and "://" in path:
            raise CheckpointError(
                f"Give a local folder to hold the checkpoint's pointer, not the URL {path!r}."
            )
        folder = Path(path) if path else self.catalogue.root
        try:
            async with self._journalled(folder, "resumable") as (pointer, journal):
                folder = self.catalogue.folder_for(pointer, path)
                with suppress(CheckpointError):
                    _add_to_journal(journal, Pointer.read(folder).route)
                if folder.exists():
                    pointer.write(folder)
                else:
                    (whole := journal / folder.name).mkdir()
                    pointer.write(whole)
                    whole.rename(folder)
        except CheckpointError:
            raise
        except OSError as error:
            raise CheckpointError(
                f"Cannot save to {folder}: {error}. Earlier checkpoints are intact; give another path."
            ) from error
        for older in () if path else self.catalogue.surplus(folder, self._config.keep_checkpoints):
            await self.delete(str(older))
        return CheckpointResult(str(folder), pointer.global_step)

    def find(self, path: str | None) -> Entry[Pointer]:
        entry = self.catalogue.find(path)
        self.catalogue.check_origin(entry)
        return entry

    async def load(self, entry: Entry[Pointer], *, weights_only: bool, **options: Any) -> None:
        await self.restore(entry.record, **options)
        self.catalogue.continue_from(entry, weights_only=weights_only)

    async def delete(self, path: str) -> None:
        folder = Path(path)
        await self._delete_orphans([folder])
        try:
            pointer = Pointer.read(folder)
            if list(_routes_named_near(folder).values()).count(pointer.route) == 1:
                await self.discard(pointer)
            (folder / Pointer.file_name).unlink()
        finally:
            folders.remove_if_empty(folder)

    async def export_hf(self, path: str, adapter_only: bool = False) -> CheckpointResult:
        if self._config.lora and not adapter_only and "external_stage_path" in self._config.cortex.source:
            raise UnsupportedError(
                "The adapter was trained on weights in a stage, which this machine does not have to merge it "
                "with. Pass adapter_only=True."
            )
        with folders.new_folder(path) as draft:
            async with self._journalled(draft.parent, "weights-only") as (pointer, _):
                is_adapter = await download(self._job.rest, pointer.route, draft, adapter_only=True)
            # Beside an adapter stand the weights that it was trained on, which are not the trained model.
            if self._config.lora and self._config.head == "lm" and not is_adapter:
                raise CheckpointError("The service's export of this LoRA job holds no adapter.")
            if is_adapter and not adapter_only:
                await asyncio.to_thread(self._merge, draft)
        return CheckpointResult(path, pointer.global_step)

    def _merge(self, folder: Path) -> None:
        if importlib.util.find_spec("peft") is None:
            raise UnsupportedError(
                "The adapter is merged on this machine. "
                "Install arctic-plugins[onprem], or pass adapter_only=True."
            )
        from arctic_core.engine.checkpoint.export import merge_adapter
        from arctic_core.engine.runner import compute_thread

        compute_thread().submit(merge_adapter, self._config, folder).result()


def _adapter_files(files: dict[str, Any]) -> dict[str, Any] | None:
    """The adapter under its usual names, with the tokenizer but none of the base model."""
    if f"{ADAPTER_FOLDER}/{folders.ADAPTER_CONFIG}" not in files:
        return files if folders.ADAPTER_CONFIG in files else None
    beside = {name: file for name, file in files.items() if "/" not in name and not BASE_FILE.fullmatch(name)}
    inside = {name.removeprefix(f"{ADAPTER_FOLDER}/"): file for name, file in files.items()}
    return beside | {name: file for name, file in inside.items() if name != file["filename"]}


async def download(rest: RestClient, route: str, folder: Path, *, adapter_only: bool = False) -> bool:
    """With `adapter_only`, a checkpoint that has a LoRA adapter gives just that. Returns whether it did."""
    listed = (await rest.call("POST", f"{route}:export")).get("files") or ()
    files = {file["filename"]: file for file in listed}
    adapter = _adapter_files(files) if adapter_only else None
    for name, file in (adapter or files).items():
        target = (folder / name).resolve()
        if folder.resolve() not in target.parents:
            raise CheckpointError(f"The service named a file outside the folder: {file['filename']!r:.200}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        await _fetch(rest, file["url"], target, int(float(file.get("size_bytes", 0))))
    return adapter is not None


async def _fetch(rest: RestClient, url: str, target: Path, size: int) -> None:
    """On a connection of its own, which has no token: the address is signed, and is another host's."""
    local = is_loopback(urlsplit(url).hostname or "")
    async with http_client(url, local=local, proxy=rest.connection.proxy(url)) as http:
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
