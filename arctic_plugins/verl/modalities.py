"""Tells a recipe with images, video or audio, which the backend cannot train on, before any job starts."""

import re
from collections.abc import Collection
from pathlib import Path

from omegaconf import DictConfig

from arctic_plugins.adapter import remote_backend

COLUMN_KEYS = ("image_key", "video_key", "audio_key")
# The multimodal data sets that verl's own scripts prepare.
DATA_SETS = re.compile(r"geo3k|openr1mm|tinyllava", re.IGNORECASE)
ROWS_TO_READ = 8


def check_data(config: DictConfig) -> None:
    """Reads the first rows of each Parquet file. What that misses is refused when it arrives."""
    if not config.data.custom_cls.path:  # a data set of the user's own may drop the columns
        _refuse(_in_the_data(config, list(filter(_can_be_read, _files(config)))))


def check(config: DictConfig, stated: Collection[str], *, config_only: bool) -> None:
    """Where the data cannot be read, the keys that the command has `stated` and the files' names decide."""
    files = _files(config)
    if not (config_only or config.data.custom_cls.path) and all(map(_can_be_read, files)):
        check_data(config)
    else:
        _refuse([key for name in (*COLUMN_KEYS, "image_patch_size") if (key := f"data.{name}") in stated])
        _refuse([f"the name of {file}" for file in files if DATA_SETS.search(file)])


def _refuse(signs: list[str]) -> None:
    remote_backend.refuse(
        [f"vision and other multimodal data, as {sign} shows (use text)" for sign in signs[:1]]
    )


def _files(config: DictConfig) -> list[str]:
    return [
        str(file)
        for given in (config.data.train_files, config.data.val_files)
        for file in ([given] if isinstance(given, str) else given or ())
    ]


def _can_be_read(file: str) -> bool:
    return file.endswith(".parquet") and Path(file).expanduser().is_file()


def _in_the_data(config: DictConfig, files: list[str]) -> list[str]:
    from pyarrow import parquet

    signs = []
    for file in files:
        with parquet.ParquetFile(Path(file).expanduser()) as table:
            names = [
                name for key in COLUMN_KEYS if (name := config.data.get(key)) in table.schema_arrow.names
            ]
            if names and (rows := next(table.iter_batches(ROWS_TO_READ, columns=names), None)):
                signs += [f"the column {name!r} of {file}" for name in names if any(rows[name].to_pylist())]
    return signs
