"""verl's `verl.plugins` entry point.

verl loads this in every process and hides its errors, so it only makes our config visible. The real
work is imported by the resolvers, when a run selects us, and where errors do reach the user.
"""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

# TransferQueue's controller, the forwarder, and room for the actors that need a CPU only to start.
RAY_CPUS_BESIDE_STORAGE = 3
CORES_PER_HELPER, MAX_HELPERS = 4, 8


class ArcticSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="arctic", path="pkg://arctic_plugins.verl/config")


def _trainer_mode() -> str:
    from arctic_plugins.verl.trainer import TRAINER_MODE

    return TRAINER_MODE


def _ray_cpus(num_storage_units: int) -> int | None:
    """verl waits for ever when its reservations exceed Ray's CPUs. A running cluster takes no count."""
    from arctic_core import existing_ray_address, usable_cores

    return (
        None if existing_ray_address() else max(usable_cores(), num_storage_units + RAY_CPUS_BESIDE_STORAGE)
    )


def _helpers() -> int:
    from arctic_core import usable_cores

    return max(1, min(MAX_HELPERS, usable_cores() // CORES_PER_HELPER))


Plugins.instance().register(ArcticSearchPath)
OmegaConf.register_new_resolver("arctic.trainer_mode", _trainer_mode, replace=True)
OmegaConf.register_new_resolver("arctic.ray_cpus", _ray_cpus, replace=True)
OmegaConf.register_new_resolver("arctic.helpers", _helpers, replace=True, use_cache=True)
