"""What a user registers with verl takes effect."""

import pytest
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY, agg_loss
from verl.utils.config import omega_conf_to_dataclass

from arctic_plugins.adapter.policy import Policy
from arctic_plugins.verl.loss import ActorLoss
from arctic_plugins.verl.settings import actor_config
from tests.plugins.verl.batches import make_batch, verl_loss
from tests.support import reference


def test_a_loss_registered_under_verls_own_name_is_the_one_that_runs(
    verl_config, client, tiny_model, monkeypatch
):
    def squared(log_prob, response_mask, loss_agg_mode, config, **_):
        return agg_loss(log_prob.square(), response_mask, loss_agg_mode, **config.global_batch_info), {}

    monkeypatch.setitem(POLICY_LOSS_REGISTRY, "vanilla", squared)
    model, actor = reference.load(tiny_model()), omega_conf_to_dataclass(actor_config(verl_config()))
    data = make_batch(model)
    found = ActorLoss(actor).backward(Policy(client), data)
    loss, _ = verl_loss(model, actor, data)
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-4)
    reference.assert_same_gradient(reference.take_gradient(client), reference.gradient_of(loss, model))
