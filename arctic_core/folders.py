"""Exports appear whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from arctic_core.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"


@contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """A draft to fill, which then takes the place of `path`. That must be absent or empty."""
    folder = Path(path)
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex}.tmp").resolve()
    try:
        if "://" in str(path) or (folder.exists() and any(folder.iterdir())):
            raise FileExistsError("it is not empty, or no folder")
        draft.mkdir(parents=True)
        yield draft
        draft.replace(folder)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot export to {path}: {error}. Give a new or empty folder on a disk with room."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
