"""A cache with a limit in bytes."""

from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class SizedCache(Generic[Key, Value]):
    """The least recently used entry goes first, and the latest stays whatever its size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self._entries: dict[Key, tuple[Value, int]] = {}
        self._num_bytes = 0

    def get(self, key: Key) -> Value | None:
        if key not in self._entries:
            return None
        entry = self._entries[key] = self._entries.pop(key)
        return entry[0]

    def put(self, key: Key, value: Value, num_bytes: int) -> None:
        """For a key that it does not have."""
        self._num_bytes += num_bytes
        while self._entries and self._num_bytes > self._max_bytes:
            self._num_bytes -= self._entries.pop(next(iter(self._entries)))[1]
        self._entries[key] = value, num_bytes
