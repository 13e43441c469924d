"""The adapter overrides private methods of SkyRL's trainer, which change between releases."""

from importlib import metadata

from arctic_core import ConfigError

SUPPORTED_SERIES = "0.5."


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
