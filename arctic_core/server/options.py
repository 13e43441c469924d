"""The server's settings and its fixed limits."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from arctic_core.errors import ArcticError
from arctic_core.wire.cortex import INVALID_REQUEST

MAX_JSON_BYTES = 16 << 20
MAX_CORTEX_RESULT_BYTES = 128 << 20
MAX_OPEN_UPLOADS = 8
STALLED_BODY_S, UPLOAD_TIMEOUT_S = 60, 600
# The second is room that generation cannot take, so that it never keeps a training op out.
MAX_PENDING_REQUESTS, RESERVED_REQUESTS = 32768, 1024
MAX_SUB_JOBS = 4

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class HttpError(ArcticError):
    def __init__(self, status: int, message: str, code: str = INVALID_REQUEST, **fields: int) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.fields = fields


@dataclass(frozen=True)
class ServerOptions:
    data_dir: Path
    cortex_only: bool = False
    models: tuple[str, ...] = ()
    """The ids and folders that jobs may use. If empty, any model on the hub, and no folder."""
    max_jobs: int = 4
    token: str | None = field(default=None, repr=False)
    sampler: str = "auto"
    sampler_options: Mapping[str, Any] = field(default_factory=dict)
    """A job's own override these."""

    @property
    def model_names(self) -> list[str]:
        return [os.path.abspath(model) if os.path.isdir(model) else model for model in self.models]

    def check_model(self, name: str) -> None:
        if self.models:
            # Folders are compared as text, so that a request cannot find out what exists.
            if name in self.models or os.path.abspath(name) in self.model_names:
                return
        elif HUB_ID.fullmatch(name) and not os.path.exists(name):
            return
        raise HttpError(
            400, f"The model {name!r:.200} is not allowed here. Start the server with --model for it."
        )
