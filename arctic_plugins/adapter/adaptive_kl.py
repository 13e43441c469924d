"""Keeps the adaptive KL coefficient in a checkpoint. Both frameworks would reset it at a resume."""

import json
from pathlib import Path

from arctic_core import folders

FILE = "arctic_kl.json"


def save(folder: Path, coefficient: float) -> None:
    folders.write_file(folder / FILE, json.dumps({"format_version": 1, "kl_coef": float(coefficient)}))


def load(folder: Path) -> float | None:
    return float(json.loads((folder / FILE).read_bytes())["kl_coef"]) if (folder / FILE).exists() else None
