"""What a checkpoint belongs to, so that a run does not go on from another one's."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from arctic_core.api.config import ArcticRLClientConfig, LoraConfig
from arctic_core.api.validated import Settings
from arctic_core.errors import CheckpointError
from arctic_core.folders import ADAPTER_CONFIG

# A fine-tune changes whole matrices, so evenly spread samples tell two models apart at any size.
NUM_SAMPLES, SAMPLE_BYTES = 2048, 4096
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
# Saving a config again changes these, and not the model.
INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "base_model_name_or_path", "peft_version")


class Fingerprint(NamedTuple):
    weights: str
    config: str


class Fact(NamedTuple):
    """Something about a run's task, such as its data. Only the digests are compared."""

    label: str
    digest: str


def _local_folder(name: str, config_file: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, config_file)
    return Path(cached).parent if isinstance(cached, str) else None


def _sample_files(files: list[Path]) -> str:
    digest = hashlib.sha256()
    stride = max(SAMPLE_BYTES, sum(file.stat().st_size for file in files) // NUM_SAMPLES)
    for file in files:
        with file.open("rb", buffering=0) as stream:
            for offset in range(0, file.stat().st_size, stride):
                stream.seek(offset)
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def fingerprint(name: str, config_file: str = "config.json") -> Fingerprint | None:
    """Of the stored files, so that it holds when they are moved. None if they are not on this machine."""
    with suppress(OSError, ValueError):
        if folder := _local_folder(name, config_file):
            config = json.loads((folder / config_file).read_bytes())
            text = repr(sorted(item for item in config.items() if item[0] not in INCIDENTAL_KEYS))
            for pattern in WEIGHT_FILES:
                if files := sorted(folder.glob(pattern)):
                    return Fingerprint(_sample_files(files), hashlib.sha256(text.encode()).hexdigest()[:16])
    return None


def _adapter_settings(lora: LoraConfig | None) -> dict[str, str]:
    """Without `init`, since a load replaces what that gave."""
    if lora is None:
        return {"rank": "0"}
    values = lora.model_dump(include={"rank", "alpha", "target_modules", "exclude_modules", "fused"})
    if lora.adapter_path:  # its own config then says which layers it adapts
        found = fingerprint(lora.adapter_path, ADAPTER_CONFIG)
        values = {"rank": lora.rank, "alpha": lora.alpha}
        values["adapter_path"] = f"<files {found.weights[:8]}>" if found else lora.adapter_path
    values.setdefault("adapter_path", None)
    return {key: str(sorted(value) if isinstance(value, tuple) else value) for key, value in values.items()}


class Origin(Settings):
    error_type = CheckpointError

    model_name: str
    fingerprint: Fingerprint | None = None
    lora: dict[str, str]
    task: dict[str, Fact] = {}  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def of(cls, config: ArcticRLClientConfig, **task: Fact) -> Self:
        name = config.model_name
        return cls(
            model_name=os.path.abspath(name) if os.path.isdir(name) else name,
            fingerprint=fingerprint(name),
            lora=_adapter_settings(config.lora),
            task=task,
        )

    def differences(self, saved: "Origin | None") -> list[str]:
        """In words, from the checkpoint's side. What an older format did not record counts as the same."""
        if saved is None:
            return []
        found = [] if self._has_model_of(saved) else [self._model_difference(saved)]
        found += [
            f"its LoRA adapter has {key}={theirs}, and this run's has {self.lora[key]}"
            for key, theirs in saved.lora.items()
            if self.lora.get(key, theirs) != theirs
        ]
        for key, fact in saved.task.items():
            if (own := self.task.get(key, fact)).digest != fact.digest:
                changed = f"its {key} ({fact.label}) has changed"
                other = f"its {key} is {fact.label}, and this run's is {own.label}"
                found.append(changed if own.label == fact.label else other)
        return found

    def _has_model_of(self, saved: "Origin") -> bool:
        if saved.model_name == self.model_name:  # users edit a config, as to lengthen the context
            pair = self.fingerprint, saved.fingerprint
            return pair[0] is None or pair[1] is None or pair[0].weights == pair[1].weights
        if theirs := saved.fingerprint or fingerprint(saved.model_name):
            return theirs == self.fingerprint
        # Formats 1 and 2 have only the name. A folder may have moved since, or be a copy of a hub's model.
        return self.fingerprint is not None and any(map(os.path.isabs, (saved.model_name, self.model_name)))

    def _model_difference(self, saved: "Origin") -> str:
        if saved.model_name == self.model_name:
            return f"its model had other weights than {self.model_name!r} has now"
        return f"its model is {saved.model_name!r}, and this run's is {self.model_name!r}"
