"""Runs unmodified SkyRL on any Arctic backend: `trainer.override_entrypoint=arctic_plugins.skyrl`."""

import sys
from typing import Any

from arctic_core import ConfigError, UnsupportedError
from arctic_plugins.skyrl.version import require_skyrl


def main(experiment: Any = None, config: Any = None) -> None:
    """Takes your own subclasses of `ArcticExperiment` or `BasePPOExp`, and of `SkyRLTrainConfig`."""
    try:
        require_skyrl()
        from arctic_plugins.skyrl.experiment import ArcticExperiment, with_backend
        from arctic_plugins.skyrl.overrides import parse_overrides

        with_backend(experiment or ArcticExperiment)(parse_overrides(sys.argv[1:], config)).run()
    except (ConfigError, UnsupportedError) as error:
        sys.exit(f"arctic: {error}")
