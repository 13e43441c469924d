from arctic_core.cli.recipes import load_recipe
from arctic_plugins.skyrl.launcher import client_config

ENGINE = "generator.inference_engine"


def test_what_a_recipe_sets_for_vllm_reaches_it():
    recipe = load_recipe("skyrl/arithmetic").settings
    assert client_config(recipe, []).sampler_options == {}
    tuned = [f"{ENGINE}.enforce_eager=true", f"{ENGINE}.engine_init_kwargs.block_size=32"]
    tuned += [f"{ENGINE}.gpu_memory_utilization=0.6"]
    own = ["remote_backend.sampler_options.gpu_memory_utilization=0.7"]
    found = client_config(recipe, [*tuned, *own]).sampler_options
    assert found == {"enforce_eager": True, "block_size": 32, "gpu_memory_utilization": 0.7}
    assert client_config(recipe, [*tuned, "remote_backend.sampler=arctic"]).sampler_options == {}
