"""Saves what a framework's run has learnt since its last checkpoint, when an error is about to end it."""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arctic_core import ArcticError, ArcticRLClient
from arctic_plugins.adapter.notices import notify

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _StepEnd:
    step: int
    loader_state: Any
    kl_coef: float | None


class Rescue:
    """The next step draws prompts and adapts KL before it trains, so both are noted at each step's end."""

    def __init__(self) -> None:
        self.is_saving = False
        self._has_unsaved_update = False
        self._last_end: _StepEnd | None = None

    @contextmanager
    def updating(self, step: int, loader: Any, kl_controller: Any) -> Iterator[None]:
        """Around an update of the weights. `loader` is None if the run could not be resumed after it."""
        self._last_end = None
        yield
        self._has_unsaved_update = True
        if loader is not None:
            self._last_end = _StepEnd(
                step, deepcopy(loader.state_dict()), getattr(kl_controller, "value", None)
            )

    def mark_saved(self) -> None:
        self._has_unsaved_update = False

    def save(
        self,
        client: ArcticRLClient,
        folder: Path,
        loader: Any,
        kl_controller: Any,
        save_as: Callable[[int], Path],
    ) -> None:
        """`save_as` is the framework's own save, as of a step. Nothing here hides the run's own error."""
        if not self._has_unsaved_update:
            return
        if end := self._last_end:
            self.is_saving, loader.state_dict = True, lambda: end.loader_state
            if end.kl_coef is not None:
                kl_controller.value = end.kl_coef
            try:
                saved = save_as(end.step)
            except Exception as error:
                logger.warning("Could not save step %d: %s", end.step, error)
            else:
                notify(
                    logger, f"The run ends with an error. Step {end.step} is saved in {saved}, for a resume."
                )
                return
            finally:
                self.is_saving = False
                del loader.state_dict
        try:
            weights = client.save_checkpoint(folder / f"rescued-{uuid.uuid4().hex[:8]}").result()
        except ArcticError as error:
            notify(logger, f"The run ends with an error, and its latest weights could not be saved: {error}")
        else:
            notify(
                logger,
                "The run ends with an error, at no point that a resume could start from. Its weights and "
                f"optimizer are saved in {weights.path}, which the client's load_checkpoint takes.",
            )
