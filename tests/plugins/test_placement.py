"""A recipe's GPUs, as the backend's workers."""

import pytest

from arctic_plugins.adapter import placement
from arctic_plugins.adapter.placement import Placement
from arctic_plugins.adapter.remote_backend import client_config

RECIPE = Placement(16, 8, 4, 16, True, ("ep", 8), ("cp", 2), {"tp": 2, "pp": 1})
MODELS = {"critic": {"head": "value", "trained": True, "gpus": 16}, "teacher": {"gpus": 2}}


@pytest.fixture
def place(monkeypatch):
    def place(num_gpus, recipe=RECIPE, has_vllm=True, **block):
        monkeypatch.setattr(placement, "gpus_at_hand", lambda: num_gpus)
        monkeypatch.setattr(placement, "find_spec", lambda name: has_vllm)
        derived = {"model_name": "m", "log_prob_gpus": 1, "models": MODELS, "offload_optimizer": True}
        return client_config(block, derived, recipe)

    return place


@pytest.mark.parametrize(
    ("num_gpus", "block", "gpus", "width", "colocate"),
    [
        (16, {}, [8, 16, 16, 16, 2], 4, True),
        (0, {}, [1, 1, 1, 1, 1], 1, None),
        (16, {"device": "cpu"}, [1, 1, 1, 1, 1], 1, None),
        (16, {"comm_protocol": "inprocess"}, [1, 1, 1, 1, 1], 1, True),
        (6, {}, [6, 6, 6, 6, 2], 2, True),
        (16, {"has_vllm": False}, [8, 16, 16, 16, 2], 1, True),
        (16, {"sampler": "arctic"}, [8, 16, 16, 16, 2], 1, True),
        (16, {"training_gpus": 4, "sampling_gpus": 2, "colocate": False}, [2, 4, 4, 4, 2], 2, False),
        (16, {"sampling_tp_size": 3, "log_prob_gpus": 1}, [6, 1, 16, 16, 2], 3, True),
        (0, {"training_gpus": 2}, [1, 1, 2, 2, 1], 1, None),
        (0, {"backend": "cortex"}, [8, 16, 16, 16, 2], 4, None),
    ],
)
def test_the_recipes_gpus_are_fitted_to_those_at_hand(place, num_gpus, block, gpus, width, colocate):
    config = place(num_gpus, **block)
    assert [job.num_gpus for job in config.jobs.values()] == gpus
    assert (config.sampling_tp_size, config.colocate) == (width, colocate)
    assert config.comm_protocol == ("ray" if max(gpus) > 1 else "inprocess")


def test_models_that_the_recipe_keeps_apart_share_gpus_only_if_they_must(place):
    recipe = Placement(2, 2, colocate=False)
    assert [place(count, recipe).colocate for count in (23, 22)] == [False, None]


def test_parallel_sizes_go_to_cortex_or_are_named_as_unused(place, caplog):
    config = place(0, backend="cortex", cortex={"training_config": {"sp_size": 4}})
    assert config.cortex.training_config == {"ep_size": 8, "sp_size": 4}
    assert not config.offload_optimizer
    assert caplog.messages[-1].endswith(": tp=2.")
    assert place(16).cortex.training_config == {}
    assert caplog.messages[-1].endswith(": tp=2, ep=8, cp=2.")
