"""Keeps the adaptive KL coefficient in a checkpoint. Both frameworks would reset it at a resume."""

import json
from pathlib import Path

FILE = "arctic_kl.json"


def save(folder: Path, coefficient: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE).write_text(json.dumps({"format_version": 1, "kl_coef": float(coefficient)}))


def load(folder: Path) -> float | None:
    return float(json.loads((folder / FILE).read_bytes())["kl_coef"]) if (folder / FILE).exists() else None
