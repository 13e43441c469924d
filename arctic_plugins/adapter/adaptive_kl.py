"""Keeps the adaptive KL coefficient in a checkpoint. Both frameworks would reset it at a resume."""

import json
from pathlib import Path
from typing import Any

from arctic_core import folders

FILE = "arctic_kl.json"


class AdaptiveKL:
    def __init__(self, algorithm: Any, start: Path | None) -> None:
        """`algorithm` is that block of either framework's config, and `start` the checkpoint to resume."""
        self._is_on = algorithm.use_kl_in_reward and algorithm.kl_ctrl.type == "adaptive"
        self._saved: float | None = None
        if self._is_on and start and (start / FILE).exists():
            self._saved = float(json.loads((start / FILE).read_bytes())["kl_coef"])

    def restore(self, controller: Any) -> None:
        """Only the first call has an effect."""
        if self._saved is not None and controller is not None:
            controller.value, self._saved = self._saved, None

    def save(self, folder: Path, controller: Any) -> None:
        if self._is_on and controller is not None:
            state = {"format_version": 1, "kl_coef": float(self._saved or controller.value)}
            folders.write_file(folder / FILE, json.dumps(state))
