"""Runs unmodified SkyRL on any Arctic backend: `trainer.override_entrypoint=arctic_plugins.skyrl`."""

import sys
from typing import Any

from arctic_core import ConfigError, UnsupportedError
from arctic_plugins.skyrl.version import require_skyrl


def main(experiment: Any = None) -> None:
    """`experiment` is a subclass of `ArcticExperiment`, for a generator or data set of your own."""
    try:
        require_skyrl()
        from arctic_plugins.skyrl.experiment import ArcticExperiment
        from arctic_plugins.skyrl.overrides import parse_overrides

        (experiment or ArcticExperiment)(parse_overrides(sys.argv[1:])).run()
    except (ConfigError, UnsupportedError) as error:
        sys.exit(f"arctic: {error}")
