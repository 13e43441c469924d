"""Starts SkyRL's API process, which starts our engine process."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from skyrl.tinker import api
from skyrl.tinker.config import EngineConfig

from arctic_core import ConfigError, serving
from arctic_core.adapter_kit import read_overrides
from arctic_plugins.tinker import upstream
from arctic_plugins.tinker.settings import client_config

HOST = "127.0.0.1"
# Not ARCTIC_RL_TOKEN, which opens the backend behind this server.
KEY_VARIABLE = "ARCTIC_RL_TINKER_KEY"
MAX_SPARSE_VALUES = 1 << 24


def _make_dense(tensor: Any, dtype: Any) -> None:
    """The SDK sends [N, K] targets and weights that are mostly 0 in a sparse form, which SkyRL refuses."""
    if tensor.WhichOneof("encoding") == "sparse_csr":
        sparse, shape = tensor.sparse_csr, tuple(tensor.shape)
        if len(shape) != 2 or math.prod(shape) > MAX_SPARSE_VALUES:
            raise ValueError(
                f"A sparse tensor of shape {shape} must be 2-D, within {MAX_SPARSE_VALUES} values."
            )
        values = np.frombuffer(sparse.values, dtype)
        starts = np.frombuffer(sparse.crow_indices, np.int64)
        columns = np.frombuffer(sparse.col_indices, np.int64)
        rows = np.searchsorted(starts, np.arange(len(columns)), side="right") - 1
        dense = np.zeros(shape, values.dtype)
        dense.flat[np.ravel_multi_index((rows, columns), shape)] = values
        tensor.dense = dense.tobytes()


def _shared_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not (key.startswith("tml-") and len(key) >= len("tml-") + serving.MIN_TOKEN_LENGTH):
        raise ConfigError(
            f"{KEY_VARIABLE} must be tml-, which the SDK insists on, and then a secret of at least "
            f"{serving.MIN_TOKEN_LENGTH} characters."
        )
    return key or None


def serve(model: str, overrides: Sequence[str], port: int, data_dir: Path) -> int:
    given = read_overrides(list(overrides))
    client_config(model, given)
    app = serving.guarded(api.app, _shared_key(), KEY_VARIABLE)
    api.app.state.engine_config = EngineConfig(
        base_model=model,
        backend="arctic",
        backend_config={"settings": given},
        checkpoints_base=data_dir.absolute() / "checkpoints",
        database_url=f"sqlite:///{data_dir.absolute() / 'tinker.db'}",
    )
    upstream.set_engine_command([sys.executable, "-m", "arctic_plugins.tinker.engine"])
    upstream.preprocess_tensors(_make_dense)
    with serving.lock_data_dir(data_dir):
        return serving.run_server(app, HOST, port, banner="Serving the Tinker API on")
