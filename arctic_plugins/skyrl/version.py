"""Which SkyRL the adapter fits, and the key that selects it. Nothing here imports SkyRL."""

from importlib import metadata

from arctic_core import ConfigError

SUPPORTED_SERIES = "0.5."
ENTRY_POINT_KEY = "trainer.override_entrypoint"


def require_skyrl(extra: str = "skyrl") -> None:
    try:
        version = metadata.version("skyrl")
    except metadata.PackageNotFoundError:
        raise ConfigError(f"SkyRL is not installed. Install arctic-plugins[{extra}].") from None
    if not version.startswith(SUPPORTED_SERIES):
        raise ConfigError(
            f"skyrl {version} is installed, and this release of arctic-plugins works with "
            f"{SUPPORTED_SERIES}x. Install arctic-plugins[{extra}]."
        )
