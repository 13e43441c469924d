import importlib.util
import warnings

import pytest

pytestmark = pytest.mark.verl

if importlib.util.find_spec("verl"):  # every environment loads this file
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # verl warns of every training engine that is not installed
        import verl.trainer.ppo.v1  # noqa: F401


@pytest.fixture(scope="session")
def verl_config(tiny_model):
    """verl's config for the arithmetic recipe on a tiny model, composed as `main_ppo` composes it."""
    from hydra import compose, initialize_config_module

    from arctic_core.cli.recipes import load_recipe

    def build(*overrides, recipe="verl/arithmetic"):
        loaded = load_recipe(recipe)
        command = loaded.framework.command(
            loaded.settings, [f"actor_rollout_ref.model.path={tiny_model()}", *overrides]
        )
        with initialize_config_module("verl.trainer.config", version_base=None):
            return compose("arctic_ppo", command[5:])

    return build
