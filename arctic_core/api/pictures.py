"""Reads a picture on the caller's machine, and refuses a bad one before any work is spent on it."""

import base64
import importlib.util
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from arctic_core.errors import ConfigError, InputError

MAX_PIXELS = 50_000_000
# Pillow's other readers include some that run outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def require_vision_extra() -> None:
    if missing := [name for name in ("PIL", "torchvision") if importlib.util.find_spec(name) is None]:
        raise ConfigError(f"Images need {' and '.join(missing)}. Install arctic-plugins[vision].")


def read_picture(source: Any) -> Any:
    """A Pillow image in RGB, from one, a file's bytes, a path, a `data:` URL, or a data set's cell."""
    require_vision_extra()
    from PIL import Image, ImageOps

    if isinstance(source, Mapping):  # as Hugging Face's data sets store an image
        source = source.get("bytes") or source.get("path")
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))
    name = f"The image {os.fspath(source)!r:.200}" if is_path else "The image"
    try:
        if isinstance(source, Image.Image):
            _check_size(name, source)
            return source.convert("RGB")
        with Image.open(_file(source), formats=FORMATS) as picture:
            _check_size(name, picture)
            if picture.format != "MPO" and getattr(picture, "is_animated", False):  # that is a camera's JPEG
                raise InputError(f"{name} has several frames, and video is not supported. Give one frame.")
            return ImageOps.exif_transpose(picture).convert("RGB")
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{name} does not exist.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has over {MAX_PIXELS:,} pixels. Make it smaller.") from None
    except Exception as error:  # each of Pillow's readers has its own ways to fail
        raise InputError(f"{name} is damaged, or is none of {', '.join(FORMATS)}: {error!s:.200}") from error


def _file(source: Any) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An image must be a Pillow image, a file's bytes or a path, got {source!r:.80}.")
    text = os.fspath(source)
    if text.startswith("data:"):
        return io.BytesIO(base64.b64decode(text.partition(",")[2]))
    if re.match(r"\w+://", path := text.removeprefix("file://")):
        raise InputError(f"The image {text!r:.200} is a URL, and none is fetched. Download it first.")
    return os.path.expanduser(path)


def _check_size(name: str, picture: Any) -> None:
    width, height = picture.size
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"{name} has {width} x {height} pixels, and must have from 1 to {MAX_PIXELS:,}.")
