"""Images in Ray's object store, so that the separate calls of a group send their pixels once."""

import asyncio
from dataclasses import replace
from typing import Any

from arctic_core.api.call import Call, Reply
from arctic_core.api.images import Image
from arctic_core.api.sized_cache import SizedCache
from arctic_core.ops.definitions import Generate

STORED_BYTES = 1 << 28


class StoredImages:
    def __init__(self) -> None:
        self._references: SizedCache[int, Any] = SizedCache(STORED_BYTES)

    def by_reference(self, call: Call[Any, Reply]) -> Call[Any, Any]:
        if not (isinstance(call, Generate) and any(row.images for row in call.sequences)):
            return call
        return Generate([replace(row, images=tuple(map(self._put, row.images))) for row in call.sequences])

    def _put(self, image: Image) -> Any:
        import ray

        if (reference := self._references.get(image.key)) is None:
            self._references.put(image.key, reference := ray.put(image), image.nbytes)
        return reference

    def clear(self) -> None:
        self._references.clear()


async def with_images(call: Call[Any, Reply]) -> Call[Any, Any]:
    """Undoes `by_reference`, on the worker that samples."""
    if not (isinstance(call, Generate) and any(row.images for row in call.sequences)):
        return call
    references: list[Any] = list({each: None for row in call.sequences for each in row.images})
    images = dict(zip(references, await asyncio.gather(*references), strict=True))
    return Generate(
        [replace(row, images=tuple(images[each] for each in row.images)) for row in call.sequences]
    )
