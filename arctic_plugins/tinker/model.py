"""One Tinker model: its client, and the sampler checkpoints that it can still sample from."""

import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from arctic_core import (
    ArcticError,
    ArcticRLClient,
    ArcticRLClientConfig,
    CheckpointError,
    create_arctic_rl_client,
    folders,
)

STATE_FOLDER = "arctic_checkpoint"
# RL loops save unnamed sampler weights at every step, and asynchronous ones sample from the last few.
NUM_UNNAMED_KEPT = 8


@contextmanager
def _packed(archive: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes `archive` at once."""
    with folders.scratch(archive.parent, archive.name) as scratch:
        folder, draft = Path(scratch, "files"), Path(scratch, "archive")
        yield folder
        folder.mkdir(exist_ok=True)
        with tarfile.open(draft, "w:gz", compresslevel=0) as tar:  # weights do not compress
            for file in folder.iterdir():
                tar.add(file, file.name)
        folders.flush(draft)
        draft.replace(archive)


def _load(client: ArcticRLClient, archive: Path, *, weights_only: bool = False) -> None:
    with folders.scratch(archive.parent, archive.name) as scratch, tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
        if not Path(scratch, STATE_FOLDER).exists():
            raise CheckpointError(
                f"Only a model's last {NUM_UNNAMED_KEPT} unnamed sampler weights are kept. Give them a name."
            )
        client.load_checkpoint(Path(scratch, STATE_FOLDER), weights_only=weights_only).result()


class Model:
    def __init__(self, config: ArcticRLClientConfig) -> None:
        self._cleanup = ExitStack()
        self.client = self._cleanup.enter_context(create_arctic_rl_client(config))
        scratch = tempfile.TemporaryDirectory(prefix="arctic-tinker-")
        self._scratch = Path(self._cleanup.enter_context(scratch))
        self._unnamed: dict[str, Path] = {}
        # Which sampler checkpoint each holds. The empty name is the base model.
        self._in_sampler: str | None = ""
        self.in_trainer: str | None = ""
        self._older: tuple[ArcticRLClient, str | None] | None = None

    def save(self, archive: Path) -> None:
        with _packed(archive) as folder:
            self.client.save_checkpoint(folder / STATE_FOLDER).result()

    def load(self, archive: Path, *, weights_only: bool) -> None:
        self._in_sampler = self.in_trainer = None
        _load(self.client, archive, weights_only=weights_only)

    def save_for_sampler(self, archive: Path, *, named: bool) -> None:
        with _packed(archive) as folder:
            if named:
                self.client.export_hf(folder, adapter_only=bool(self.client.config.lora)).result()
                self.client.save_checkpoint(folder / STATE_FOLDER).result()
            else:
                saved = self.client.save_checkpoint(self._scratch / archive.name).result()
                self._unnamed[str(archive)] = Path(saved.path)
                self._drop_unnamed(keep=NUM_UNNAMED_KEPT)
        self._in_sampler = None
        self.client.sync_weights().result()
        self._in_sampler = self.in_trainer = str(archive)

    def _drop_unnamed(self, keep: int) -> None:
        while len(self._unnamed) > keep:
            self.client.delete_checkpoint(self._unnamed.pop(next(iter(self._unnamed)))).result()

    def client_with(self, archive: str, *, scoring: bool) -> ArcticRLClient:
        """A client whose sampler, and if `scoring` its trainer too, has that checkpoint's weights."""
        if archive == self._in_sampler and (not scoring or archive == self.in_trainer):
            return self.client
        if self._older is None:
            self._older = self._cleanup.enter_context(create_arctic_rl_client(self.client.config)), None
        older, holds = self._older
        if holds != archive:
            self._older = older, None
            if archive in self._unnamed:
                older.load_checkpoint(self._unnamed[archive]).result()
            else:
                _load(older, Path(archive))
            self._older = older, archive
        return older

    def close(self) -> None:
        with self._cleanup, suppress(ArcticError):  # the job may be gone already
            self._drop_unnamed(keep=0)
