"""Generated pictures, with a question that cannot be answered without looking."""

import random
from typing import Any

from arctic_core import ConfigError
from arctic_core.adapter_kit import require_vision_extra

SHAPES = "shapes"
# The model knows the colours, and has to learn their numbers.
COLOURS = ("red", "green", "blue")
QUESTION = "Is the shape red (1), green (2) or blue (3)? Reply with its number."
SIZES = {"train": 96, "test": 48}
SHUFFLED = "shuffled"
SIDE = 128


def rows(split: str) -> list[dict[str, Any]]:
    """`shuffled` is `test` with each answer's pictures dealt evenly to all rows, so looking is no help."""
    name = "test" if split == SHUFFLED else split
    if name not in SIZES:
        raise ConfigError(f"The shapes task has no split {split!r}. Use one of {[*SIZES, SHUFFLED]}.")
    require_vision_extra()
    draws, numbers = random.Random(name), [index % len(COLOURS) for index in range(SIZES[name])]
    pictures = [_picture(draws, COLOURS[number]) for number in numbers]
    if split == SHUFFLED:
        pictures = [picture for start in range(len(COLOURS)) for picture in pictures[start :: len(COLOURS)]]
    pairs = zip(pictures, numbers, strict=True)
    return [{"prompt": QUESTION, "image": picture, "answer": number + 1} for picture, number in pairs]


def _picture(draws: random.Random, colour: str) -> Any:
    from PIL import Image, ImageDraw

    picture, radius = Image.new("RGB", (SIDE, SIDE), "white"), draws.randint(SIDE // 6, SIDE // 3)
    x, y = (draws.randint(radius, SIDE - radius) for _ in "xy")
    corners = draws.choice((3, 4, 6, 64))
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), corners, draws.randrange(360), fill=colour)
    return picture
