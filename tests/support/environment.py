"""Watches this process's environment."""

import os
import threading
from contextlib import contextmanager


@contextmanager
def unchanged_environment(but=None):
    """Fails if another thread sees any variable change during the block, or one has changed after it."""
    before, changed, done = set(os.environ.items()), set(), threading.Event()

    def look():
        changed.update(name for name, _ in before ^ set(os.environ.items()))

    def watch():
        while not done.wait(0.002):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    look()
    assert not changed - {but}, changed
