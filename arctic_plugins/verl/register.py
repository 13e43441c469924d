"""verl's `verl.plugins` entry point.

verl loads this in every process and hides its errors, so it only makes our config visible. The real
work is imported by the resolvers, when a run selects us, and where errors do reach the user.
"""

import sys
from pathlib import Path
from typing import Any

from arctic_plugins.verl.upstream import RAY_CPUS_BESIDE_STORAGE, has_remote_backend

CORES_PER_WORKER, MAX_WORKERS = 4, 8
FOLDER = Path(__file__).parent


def add_configs(*, for_old_command: bool = False) -> None:
    from hydra.core.plugins import Plugins
    from hydra.plugins.search_path_plugin import SearchPathPlugin

    folders = ["common", "with_remote_backend" if has_remote_backend() else "released"]
    if for_old_command and not has_remote_backend():
        folders.append("old_command")

    def add(_: Any, search_path: Any) -> None:
        for folder in folders:
            # An old command may name arctic-platform's own folder, whose `arctic.yaml` must not win.
            place = search_path.prepend if for_old_command else search_path.append
            place("arctic", f"file://{FOLDER / 'config' / folder}")

    name = "OldArcticSearchPath" if for_old_command else "ArcticSearchPath"
    Plugins.instance().register(type(name, (SearchPathPlugin,), {"manipulate_search_path": add}))


def accept_old_command() -> None:
    add_configs(for_old_command=True)


def _checked(_root_: Any) -> bool:
    import ray
    from hydra.core.hydra_config import HydraConfig

    from arctic_plugins.verl import modalities, selection, settings

    settings.check_supported(_root_)
    if not ray.is_initialized():
        modalities.check_data(_root_)
        if not HydraConfig.initialized():  # a program that composes its own config runs no callback
            selection.fit_helpers(_root_)
    selection.select(_root_)
    return True


def _trainer_mode(mode: str, *, _root_: Any) -> str:
    from arctic_plugins.verl import async_trainer, modes, trainer  # noqa: F401 (they register the trainers)

    modes.check_is_v1(_root_)
    return modes.registered_name(mode)


def _ray_cpus(num_storage_units: int) -> int | None:
    """verl waits for ever when its reservations exceed Ray's CPUs. A running cluster takes no count."""
    from arctic_core.adapter_kit import existing_ray_address, usable_cores

    needed = num_storage_units + RAY_CPUS_BESIDE_STORAGE
    return None if existing_ray_address() else max(usable_cores(), needed)


def _num_workers() -> int:
    from arctic_core.adapter_kit import usable_cores

    return max(1, min(MAX_WORKERS, usable_cores() // CORES_PER_WORKER))


def _register() -> None:
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("arctic.checked", _checked, replace=True)
    OmegaConf.register_new_resolver("arctic.trainer_mode", _trainer_mode, replace=True)
    OmegaConf.register_new_resolver("arctic.ray_cpus", _ray_cpus, replace=True)
    OmegaConf.register_new_resolver("arctic.num_workers", _num_workers, replace=True, use_cache=True)
    OmegaConf.register_new_resolver("arctic.file", lambda name: str(FOLDER / name), replace=True)
    add_configs()


try:
    _register()
except Exception as error:
    print(f"arctic-plugins could not register with verl: {error!r}", file=sys.stderr)
    raise
