"""The folder or Hugging Face repository that a model came from, and which of its files an export keeps."""

import logging
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

logger = logging.getLogger(__name__)

TENSOR_SUFFIX = r"\.(safetensors|bin|pt|pth|ckpt|npz|distcp)(\.index)?(\.[\w-]+\.json|\.json)?"
# Whole models in other formats, a trainer's state, and the settings of quantizers.
STALE_FILE = re.compile(
    rf"(model|pytorch_model|consolidated|adapter_model|openvino_model|optimizer)([.-].*)?{TENSOR_SUFFIX}"
    r"|.*\.(gguf|ggml|onnx|onnx_data|tflite|h5|msgpack|ot|mlmodel|nemo|keras)(\.index\.json)?"
    r"|(hf_quant|quant|quantize|quantization)_config\.json"
)
# Even at four bits, a copy of the weights is over this share of their files' size.
SMALLEST_COPY = 0.1


@dataclass(frozen=True)
class Source:
    folder: Path
    """For a repository, its revision's folder in the cache, which has only what was downloaded."""
    repository: str | None = None

    @classmethod
    def of(cls, model_name: str) -> "Source":
        if os.path.isdir(model_name):
            return cls(Path(model_name))
        file = huggingface_hub.try_to_load_from_cache(model_name, "config.json")
        if not isinstance(file, str):
            file = huggingface_hub.hf_hub_download(model_name, "config.json")
        return cls(Path(file).parent, model_name)

    def file(self, name: str) -> Path:
        if self.repository and not (self.folder / name).exists():
            huggingface_hub.hf_hub_download(self.repository, name, revision=self.folder.name)
        return self.folder / name

    def first_of(self, *names: str) -> Path | None:
        """The first of these files that is at hand or, failing that, can be downloaded."""
        for name in sorted(names, key=lambda name: not (self.folder / name).exists()):
            try:
                if (file := self.file(name)).exists():
                    return file
            except EntryNotFoundError:
                continue
        return None

    def copy_other_files(self, target: Path, weight_files: list[Path]) -> None:
        """All but the weights, their copies in other formats, and the folders that hold such copies."""
        sizes = self._sizes()
        too_large = SMALLEST_COPY * sum(file.stat().st_size for file in weight_files)
        stale = {
            name.parts[0]
            for name, size in sizes.items()
            if self.folder / name in weight_files
            or STALE_FILE.fullmatch(name.name)
            or (re.fullmatch(f".*{TENSOR_SUFFIX}", name.name) and size > too_large)
        }
        for name in sizes:
            if name.parts[0] not in stale:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.file(str(name)), target / name)

    def _sizes(self) -> dict[PurePosixPath, int]:
        if self.repository:
            try:
                listed = huggingface_hub.model_info(
                    self.repository, revision=self.folder.name, files_metadata=True
                )
                sizes = {PurePosixPath(each.rfilename): each.size or 0 for each in listed.siblings or ()}
                return {name: size for name, size in sizes.items() if not any(map(_is_hidden, name.parts))}
            except Exception as error:  # the trained weights matter more than the model's licence file
                logger.warning(
                    "Cannot list the files of %s (%s). The export gets only those that are in the cache; "
                    "copy any others, such as a processor's, into it.",
                    self.repository,
                    error,
                )
        found = {}
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if not _is_hidden(name)]
            for file in (Path(parent, name) for name in files if not _is_hidden(name)):
                if file.is_file():
                    found[PurePosixPath(file.relative_to(self.folder))] = file.stat().st_size
        return found


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"
