"""Generated pictures, with a question that cannot be answered without looking."""

import random
from typing import Any

from arctic_core import ConfigError
from arctic_core.adapter_kit import require_vision_extra

SHAPES = "shapes"
QUESTION = "How many circles are there?"
MAX_CIRCLES = 3
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SIZES = {"train": 72, "test": 36}
SHUFFLED = "shuffled"
# A picture has two rows of two cells, and each circle is in one of its own.
CELL = 64


def rows(split: str) -> list[dict[str, Any]]:
    """`shuffled` is `test` with each answer's pictures dealt evenly to all rows, so looking is no help."""
    name = "test" if split == SHUFFLED else split
    if name not in SIZES:
        raise ConfigError(f"The shapes task has no split {split!r}. Use one of {[*SIZES, SHUFFLED]}.")
    require_vision_extra()
    draws, counts = random.Random(name), [1 + index % MAX_CIRCLES for index in range(SIZES[name])]
    pictures = [_picture(draws, count) for count in counts]
    if split == SHUFFLED:
        pictures = [picture for start in range(MAX_CIRCLES) for picture in pictures[start::MAX_CIRCLES]]
    pairs = zip(pictures, counts, strict=True)
    return [{"prompt": QUESTION, "image": picture, "answer": count} for picture, count in pairs]


def _picture(draws: random.Random, count: int) -> Any:
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (2 * CELL, 2 * CELL), "white")
    for cell in draws.sample(range(4), count):
        size = draws.randint(CELL // 2, CELL * 3 // 4)
        left, top = (CELL * place + draws.randint(2, CELL - size - 2) for place in divmod(cell, 2))
        ImageDraw.Draw(picture).ellipse((left, top, left + size, top + size), draws.choice(COLOURS))
    return picture
