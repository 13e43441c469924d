"""Which SkyRL the adapter fits, and how to read its command line. Nothing here imports SkyRL."""

from collections.abc import Sequence
from importlib import metadata

from arctic_core import ConfigError

SUPPORTED_SERIES = "0.5."
MAIN_BASE = "skyrl.train.entrypoints.main_base"
ENTRY_POINT_KEY = "trainer.override_entrypoint"
BLOCKS = ("remote_backend", "task")


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The program's own arguments, and the keys of our blocks, without a "+"."""
    theirs, ours = [], []
    for argument in arguments:
        key, equals, _ = argument.lstrip("+").partition("=")
        if equals and key.partition(".")[0] in BLOCKS:
            ours.append(argument.lstrip("+"))
        else:
            theirs.append(argument)
    return theirs, ours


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
