"""Saves what a framework's run has learnt since its last checkpoint, when an error is about to end it."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from arctic_core import ArcticError, ArcticRLClient
from arctic_plugins.adapter.notices import logger, notify


class Rescue:
    """The next step draws prompts and adapts KL before it trains, so both are noted at each step's end."""

    def __init__(self, folder: Path) -> None:
        self.is_saving = self.has_unsaved_update = False
        self._folder = folder
        self._step: int | None = None

    @contextmanager
    def updating(self, step: int, loader: Any, kl_controller: Any) -> Iterator[None]:
        """Around an update of the weights. `loader` is None if the run could not be resumed after it."""
        self._step = None
        yield
        self.has_unsaved_update = True
        if loader is not None:
            self._loader, self._loader_state = loader, deepcopy(loader.state_dict())
            self._kl_controller, self._kl_coef = kl_controller, getattr(kl_controller, "value", None)
            self._step = step

    def save(self, client: ArcticRLClient, save_as: Callable[[int], Path | None]) -> None:
        """`save_as` is the framework's own save, as of a step. Nothing here hides the run's own error."""
        if not self.has_unsaved_update:
            return
        if (step := self._step) is not None:
            self.is_saving, self._loader.state_dict = True, lambda: self._loader_state
            if self._kl_coef is not None:
                self._kl_controller.value = self._kl_coef
            try:
                saved = save_as(step)
            except Exception as error:
                logger.warning("Could not save step %d: %s", step, error)
            else:
                notify(f"The run ends with an error. Step {step} is saved in {saved}, for a resume.")
                return
            finally:
                self.is_saving = False
                del self._loader.state_dict
        folder = self._folder / f"rescued-{uuid.uuid4().hex[:8]}"
        others = [name for name, model in client.config.models.items() if model.trained]
        try:
            weights = client.save_checkpoint(folder).result()
            beside = {
                name: client.model(name).save_checkpoint(f"{folder}-{name}").result() for name in others
            }
        except ArcticError as error:
            notify(f"The run ends with an error, and its latest weights could not be saved: {error}")
        else:
            notify(
                "The run ends with an error, at no point that a resume could start from. Its weights and "
                f"optimizer are saved in {weights.path}, which the client's load_checkpoint takes."
                + "".join(f" The {name}'s are in {saved.path}." for name, saved in beside.items())
            )
