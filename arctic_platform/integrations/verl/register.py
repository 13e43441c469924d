"""What `VERL_USE_EXTERNAL_MODULES` names in old commands; see `arctic_plugins.legacy.aliases`."""

from arctic_plugins.legacy.aliases import run_on_import

run_on_import(__name__)
