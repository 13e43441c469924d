"""verl's `verl.plugins` entry point.

verl loads this in every process and hides its errors, so it only makes our config visible. The real
work is imported by the resolvers, when a run selects us, and where errors do reach the user.
"""

import os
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
    from omegaconf import OmegaConf

    from arctic_core.adapter_kit import RUN_FOLDER_VARIABLE
    from arctic_plugins.verl.settings import check_supported

    check_supported(_root_)
    _select_our_trainer(_root_)
    # A running cluster's workers do not inherit it, and verl does not resolve this part of its config.
    if folder := os.environ.get(RUN_FOLDER_VARIABLE):
        key = f"ray_kwargs.ray_init.runtime_env.env_vars.{RUN_FOLDER_VARIABLE}"
        OmegaConf.update(_root_, key, folder, force_add=True)
    return True


def _select_our_trainer(config: Any) -> None:
    """A mode that the user names would otherwise start verl's own trainer, on its own engines."""
    import ray
    from omegaconf import OmegaConf

    from arctic_core import ConfigError
    from arctic_plugins.verl import modes

    if modes.names_verls_trainer(config):
        ours = modes.resolver_for(modes.trainer_mode(config))
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            raise ConfigError(f"verl has chosen its own trainer already. Set {modes.KEY} to '{ours}'.")
        OmegaConf.update(config, modes.KEY, ours)


def _trainer_mode(mode: str, *, _root_: Any) -> str:
    from arctic_core import ConfigError
    from arctic_plugins.verl import async_trainer, modes, trainer  # noqa: F401 (they register the trainers)

    if not _root_.trainer.use_v1:
        raise ConfigError("The Arctic backend needs verl's V1 trainer. Leave trainer.use_v1 out.")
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
