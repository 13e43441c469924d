"""The adapter's maths against verl's own functions."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY, agg_loss, register_policy_loss
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import Metric
from verl.utils.torch_functional import get_cosine_schedule_with_warmup
from verl.workers.utils.padding import response_from_nested

from arctic_core import CheckpointError
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.verl.actor import Actor
from arctic_plugins.verl.loss import ActorLoss
from arctic_plugins.verl.settings import actor_config, client_config
from arctic_plugins.verl.tensors import response_samples
from tests.plugins.verl.batches import TEMPERATURE, jagged, make_batch, model_output, verl_loss
from tests.support import reference

AGGREGATIONS = [
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "seq-mean-token-mean",
]
KL_TYPES = ["kl", "abs", "mse", "low_var_kl", "k1+", "k3+"]
FULL = {
    "use_kl_loss": True,
    "kl_loss_coef": 0.1,
    "entropy_coeff": 0.05,
    "clip_ratio_high": 0.28,
    "clip_ratio_c": 2,
}
UPDATE = {
    "mini_batch_size": 4,
    "global_batch_size": 4,
    "epochs": 2,
    "seed": 3,
    "dataloader_kwargs": {"shuffle": True},
}
SCHEDULE = {
    "optim.lr": 1e-3,
    "optim.lr_scheduler_type": "cosine",
    "optim.lr_warmup_steps": 1,
    "optim.total_training_steps": 4,
}


def overrides(settings):
    return [f"actor_rollout_ref.actor.{key}={value}" for key, value in settings.items()]


@pytest.fixture
def model(tiny_model):
    return reference.load(tiny_model())


@register_policy_loss("users_own")
def users_own(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights):
    terms = -advantages * (2 * (log_prob - old_log_prob)).tanh()
    return agg_loss(terms, response_mask, loss_agg_mode, **config.global_batch_info), {}


@pytest.fixture
def compare(make_client, model):
    def check(config, scored_before=False):
        actor, data = omega_conf_to_dataclass(config), make_batch(model)
        policy = Policy(make_client(sampling_gpus=0, max_tokens_per_micro_batch=30))
        if scored_before:
            policy.score(response_samples(data), TEMPERATURE)
        torch.manual_seed(0)  # clip_cov picks tokens at random
        loss, expected = verl_loss(model, actor, data)
        torch.manual_seed(0)
        metrics = ActorLoss(actor).backward(policy, data)
        expected = {
            name: item.aggregate() if isinstance(item, Metric) else item for name, item in expected.items()
        }
        assert metrics == pytest.approx(expected | {"loss": loss.item()}, rel=1e-4, abs=1e-5)
        reference.assert_same_gradient(
            reference.take_gradient(policy.client), reference.gradient_of(loss, model)
        )

    return check


@pytest.fixture(scope="module")
def actor_with(verl_config):
    """Composing verl's config takes half a second, so it is done once."""
    base = actor_config(verl_config())

    def build(settings):
        config = base.copy()
        for key, value in settings.items():
            OmegaConf.update(config, key, value)
        return config

    return build


@pytest.mark.parametrize("mode", AGGREGATIONS)
@pytest.mark.parametrize("loss", sorted(POLICY_LOSS_REGISTRY))
def test_every_policy_loss_and_aggregation_equals_verls(loss, mode, compare, actor_with):
    compare(
        actor_with(FULL | {"loss_agg_mode": mode, "policy_loss.loss_mode": loss, "policy_loss.dro_beta": 0.1})
    )


@pytest.mark.parametrize("scored_before", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_agg_mode": "seq-mean-token-sum-norm", "loss_scale_factor": 50},
        *(FULL | {"kl_loss_type": kind} for kind in KL_TYPES),
    ],
    ids=lambda settings: settings.get("kl_loss_type") or str(len(settings)),
)
def test_vanilla_equals_verls_on_the_backend_and_from_known_scores(
    settings, scored_before, compare, actor_with
):
    compare(actor_with(settings), scored_before)


@pytest.mark.parametrize("settings", [["loss_type=reinforce", "rollout_is=token"], ["rollout_rs=token_k1"]])
def test_bypass_modes_settings_reach_the_loss(settings, compare, verl_config):
    keys = ["bypass_mode=true", "rollout_rs_threshold='0.5_2.0'", *settings]
    config = actor_config(verl_config(*(f"algorithm.rollout_correction.{key}" for key in keys)))
    assert config.policy_loss.loss_mode == "bypass_mode"
    compare(config)


def test_rows_that_the_present_weights_have_scored_are_not_scored_again(
    actor_with, client, model, monkeypatch
):
    actor = Actor(actor_with({"policy_loss.loss_mode": "gspo"}), client)
    data, sizes = make_batch(model, **UPDATE | {"epochs": 1}), []
    forward = client._forward
    monkeypatch.setattr(
        client, "_forward", lambda job, op: sizes.append(len(op.batch.lengths)) or forward(job, op)
    )
    actor.log_probs(data, reference=False)
    actor.update(data)
    assert sizes == [8, 4]  # the second mini-batch comes after a step


def test_each_response_token_is_trained_on_its_own_logprob(verl_config, client, model):
    loss = ActorLoss(
        omega_conf_to_dataclass(
            verl_config(*overrides({"policy_loss.loss_mode": "gpg"})).actor_rollout_ref.actor
        )
    )
    data = make_batch(model).exclude("rollout_is_weights")
    lengths = [len(row) for row in data["responses"].unbind()]
    data["advantages"] = jagged(map(np.ones, lengths))
    for chosen in range(4):
        expected = reference.logprobs(model, data["input_ids"][chosen].tolist(), 0.8)[
            -lengths[chosen] :
        ].tolist()
        for position in range(lengths[chosen]):
            mask = [
                np.arange(length) == (position if row == chosen else -1) for row, length in enumerate(lengths)
            ]
            data["loss_mask"] = data["response_mask"] = jagged(mask, torch.int64)
            assert loss.backward(Policy(client), data)["loss"] == pytest.approx(-expected[position], abs=1e-4)


def test_log_probs_are_laid_out_as_verl_reads_them(verl_config, make_client, model):
    client, data = make_client(log_prob_gpus=1), make_batch(model, calculate_entropy=True)
    actor = Actor(verl_config().actor_rollout_ref.actor, client)
    with torch.no_grad():
        expected = model_output(model, data, entropy=True)
    before = actor.log_probs(data, reference=False)
    reference.train(client, 1)
    for found in (before, actor.log_probs(data, reference=True)):
        for name, column in expected.items():
            pair = [
                response_from_nested(rows, data["response_mask"]).values() for rows in (found[name], column)
            ]
            torch.testing.assert_close(*pair, atol=1e-4, rtol=0)


def test_mini_batches_epochs_and_schedule_give_verls_weights(verl_config, make_client, model):
    config = verl_config(*overrides(FULL | SCHEDULE | {"optim.weight_decay": 0.1, "optim.clip_grad": 0.5}))
    client = make_client(optimizer=client_config(config).optimizer)
    actor, verls_config = (
        Actor(config.actor_rollout_ref.actor, client),
        omega_conf_to_dataclass(config.actor_rollout_ref.actor),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, 1, 4)
    for step in range(3):
        data, norms = make_batch(model, step, **UPDATE), []
        for mini_batch in tu.make_iterator(data, 4, 2, 3, {"shuffle": True}):
            reference.gradient_of(verl_loss(model, verls_config, mini_batch)[0], model)
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
        schedule.step()
        metrics = tu.get(actor.update(data), "metrics")
        assert metrics["grad_norm"] == pytest.approx(norms, rel=1e-4)
        assert metrics["lr"] == pytest.approx(schedule.get_last_lr())
    state = reference.saved_state(client)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(state[name], weight.detach(), atol=2e-5, rtol=0)


def test_resume_restores_the_schedule_and_retention_waits_for_verl(verl_config, make_client, model, tmp_path):
    contents = {"checkpoint.save_contents": "[model,optimizer,extra,hf_model]"}
    config = verl_config(*overrides(SCHEDULE | contents)).actor_rollout_ref.actor
    clients = make_client(), make_client()
    unbroken, resumed = (Actor(config, client) for client in clients)
    for step in (1, 2):
        unbroken.update(make_batch(model, step, **UPDATE))
        unbroken.save(tmp_path / f"step_{step}", num_to_keep=1)
    assert (tmp_path / "step_1").exists()
    unbroken.prune()
    assert not (tmp_path / "step_1").exists()
    assert reference.load(tmp_path / "step_2" / "huggingface")

    resumed.load(tmp_path / "step_2")
    for actor in (unbroken, resumed):
        actor.update(make_batch(model, 3, **UPDATE))
    reference.assert_same_state(*map(reference.saved_state, clients))
    with pytest.raises(CheckpointError, match="resume_mode=disable"):
        resumed.load(tmp_path / "step_1")
