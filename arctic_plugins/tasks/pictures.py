"""A row's pictures: where each is kept, and its place in the conversation."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from arctic_core import ConfigError, InputError, read_picture

IMAGE_COLUMNS = ("image", "images")
OTHER_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
MARKER = "<image>"

Message = dict[str, Any]


class Picture(NamedTuple):
    source: str
    """An absolute path or a `data:` URL, which both frameworks can carry as text."""
    message: int
    offset: int
    """In the text of that message."""


def read_cell(where: str, column: str, cell: Any, folder: Path) -> list[str]:
    """The sources of a cell's pictures, each of which has been read once. Paths start from `folder`."""
    try:
        if isinstance(cell, str) and cell.startswith('["'):  # a table's cell has its list as JSON
            cell = json.loads(cell)
        return [_source(each, folder) for each in (cell if isinstance(cell, list) else [cell])]
    except (InputError, ValueError) as error:
        raise ConfigError(f"{where}, column {column!r}: {error}") from error


def _source(given: Any, folder: Path) -> str:
    if isinstance(given, Mapping):  # as Hugging Face's data sets store an image
        given = given.get("bytes") or given.get("path")
    if isinstance(given, str) and not (given.startswith("data:") or "://" in given):
        given = str(folder.absolute() / Path(given).expanduser())
    picture = read_picture(given)
    return given if isinstance(given, str) else data_url(given if isinstance(given, bytes) else picture)


def data_url(picture: Any) -> str:
    """Of a file's bytes or a Pillow image."""
    if not isinstance(picture, bytes):
        picture.save(file := io.BytesIO(), "PNG")
        picture = file.getvalue()
    return f"data:image/*;base64,{base64.b64encode(picture).decode()}"


def placed(
    where: str, messages: Sequence[Message], sources: Sequence[str]
) -> tuple[list[Message], list[Picture]]:
    """Each goes to the next marker, which leaves the text, or else before the user's first message."""
    if not sources:
        return list(messages), []
    texts = [each.get("content") or "" for each in messages]
    pieces = [text.split(MARKER) for text in texts]
    places = [
        (index, sum(map(len, own[:count])))
        for index, own in enumerate(pieces)
        for count in range(1, len(own))
    ]
    if places and len(places) != len(sources):
        raise ConfigError(
            f"{where} has {len(sources)} images, and {MARKER} {len(places)} times in its prompt."
        )
    first = next(index for index, each in enumerate(messages) if each["role"] == "user")
    pairs = zip(sources, places or [(first, 0)] * len(sources), strict=True)
    unmarked = [
        each | {"content": "".join(own)} if len(own) > 1 else each
        for each, own in zip(messages, pieces, strict=True)
    ]
    return unmarked, [Picture(source, *place) for source, place in pairs]


def as_parts(messages: Sequence[Message], pictures: Sequence[Picture] = ()) -> list[Message]:
    """As a vision-language model's chat template takes them. Some would drop a content that is plain text."""
    chat = []
    for index, message in enumerate(messages):
        text, start = message.get("content") or "", 0
        parts: list[dict[str, str]] = []
        for picture in (each for each in pictures if each.message == index):
            parts += [{"type": "text", "text": text[start : picture.offset]}] * (picture.offset > start)
            parts.append({"type": "image", "image": picture.source})
            start = picture.offset
        parts += [{"type": "text", "text": text[start:]}] * (start < len(text) or not parts)
        chat.append(message | {"content": parts})
    return chat
