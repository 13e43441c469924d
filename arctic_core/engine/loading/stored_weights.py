"""A source's tensors under their stored names, with quantized ones turned back into floats.

transformers can dequantize too, but only the tensors that its model uses, and an export needs them all.
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from arctic_core.engine.loading.deferred import Deferred
from arctic_core.engine.loading.source import Source
from arctic_core.errors import ModelError

# In transformers' order of preference.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")
ACTIVATION_SCALE_SUFFIXES = ("activation_scale", "input_scale")
# The four-bit floats of the OCP microscaling formats; the high bit is the sign.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E8M0_BIAS = 127


def _refusal(source: Source, cause: str) -> ModelError:
    return ModelError(
        f"model_name={source.repository or str(source.folder)!r} is quantized in a form that cannot be "
        f"trained: {cause}. Use the unquantized model that it was made from, and quantize the export."
    )


def quantization(source: Source) -> dict[str, Any]:
    """The config's block, which is empty for a plain model. Refuses a method that we cannot undo."""
    config = json.loads(source.file("config.json").read_bytes())
    block = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not block:
        return {}
    method = block.get("quant_method")
    if method != "fp8" and (method, config.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise _refusal(
            source, f"its quant_method is {method!r}, and only 'fp8' and gpt-oss's 'mxfp4' are read"
        )
    return dict(block)


def _weight_files(source: Source) -> list[Path]:
    named = json.loads(source.file("config.json").read_bytes()).get("transformers_weights")
    entry = source.first_of(*([named] if named else ENTRY_FILES))
    if entry is None:
        raise FileNotFoundError(f"{source.folder} has none of {', '.join(ENTRY_FILES)}")
    if entry.suffix != ".json":
        return [entry]
    return [source.file(name) for name in sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))]


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return load_file(file)
    pickled = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {name: value for name, value in pickled.items() if isinstance(value, Tensor)}


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Each byte holds two values, the low half first. gpt-oss stores its experts transposed."""
    values = torch.tensor([*E2M1, *(-value for value in E2M1)])
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    scaled = values[codes.int()] * torch.exp2(exponents.float() - E8M0_BIAS)[..., None]
    return scaled.flatten(-2).mT.contiguous()


def _from_fp8(weight: Tensor, scales: Tensor, block_size: list[int] | None) -> Tensor:
    """One scale for each block, of which the last may be partial; or for each row, expert or tensor."""
    scales = scales.float()
    if block_size and scales.ndim >= 2:
        for axis, size in zip((-2, -1), block_size, strict=True):
            if scales.shape[axis] != -(-weight.shape[axis] // size):
                raise ValueError(
                    f"scales of {tuple(scales.shape)} do not fit a weight of {tuple(weight.shape)}"
                )
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    return weight.float() * scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))


class StoredWeights(Mapping[str, Tensor]):
    """The files are mapped, so a tensor takes memory only when it is read."""

    def __init__(self, source: Source) -> None:
        block = quantization(source)
        self.files = _weight_files(source)
        self._tensors = {name: tensor for file in self.files for name, tensor in _mapped(file).items()}
        self._block_size = block.get("weight_block_size")
        self._scales: dict[str, Tensor] = {}
        if block:
            self._pair_with_scales()
        for name, tensor in self._tensors.items():
            is_weight = tensor.is_floating_point() or name.endswith("weight")
            if is_weight and tensor.dtype not in PLAIN_DTYPES and name not in self._scales:
                raise _refusal(source, f"{name} is stored as {tensor.dtype}, with no scales that we can read")

    def _pair_with_scales(self) -> None:
        tensors = self._tensors
        for name, tensor in list(tensors.items()):
            stem = name.removesuffix("_blocks")
            if stem != name and f"{stem}_scales" in tensors:
                tensors[stem], self._scales[stem] = tensors.pop(name), tensors.pop(f"{stem}_scales")
            elif name.endswith(ACTIVATION_SCALE_SUFFIXES):
                del tensors[name]
            elif tensor.dtype in FP8_DTYPES:
                for own in (name + suffix for suffix in FP8_SCALE_SUFFIXES):
                    if own in tensors and tensors[own].is_floating_point():
                        self._scales[name] = tensors.pop(own)

    def is_quantized(self, name: str) -> bool:
        return name in self._scales

    def __getitem__(self, name: str) -> Tensor:
        return self._as_floats(self._tensors[name], self._scales.get(name))

    def deferred(self, name: str) -> Deferred:
        tensor, scales = self._tensors[name], self._scales.get(name)
        with torch.device("meta"):
            like = self._as_floats(tensor.to("meta"), None if scales is None else scales.to("meta"))
        return Deferred.of(like, partial(self._as_floats, tensor, scales))

    def _as_floats(self, tensor: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return tensor
        if tensor.dtype in FP8_DTYPES:
            return _from_fp8(tensor, scales, self._block_size)
        return _from_mxfp4(tensor, scales)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
