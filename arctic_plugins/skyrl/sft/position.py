"""A run's place in its data."""

from collections.abc import Callable
from typing import Any

GENERATOR_KEY = "arctic_generator"


class Position:
    """SkyRL restores the present epoch only. With the loader's generator, later ones repeat too."""

    def __init__(self, loader: Any, loader_state: Callable[[], dict[str, Any]]) -> None:
        self._loader, self._loader_state = loader, loader_state

    def state_dict(self) -> dict[str, Any]:
        state, generator = self._loader_state(), self._loader.generator
        return state if generator is None else state | {GENERATOR_KEY: generator.get_state()}

    def finish_loading(self) -> None:
        """Call this once SkyRL has given the loader a saved `state_dict`."""
        if (saved := (self._loader.next_iter_state or {}).pop(GENERATOR_KEY, None)) is not None:
            self._loader.state_dict()  # which makes the epoch's iterator, and so draws from the generator
            self._loader.generator.set_state(saved)
