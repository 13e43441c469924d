"""PPO's critic, against verl's own value loss on a plain transformers model, and in a whole run."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForTokenClassification
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_functional import get_cosine_schedule_with_warmup
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import response_from_nested

from arctic_core import ConfigError
from arctic_plugins.verl.critic import Critic
from arctic_plugins.verl.settings import client_config
from tests.plugins.verl.batches import jagged, make_batch
from tests.plugins.verl.launches import launcher_in
from tests.plugins.verl.test_actor import AGGREGATIONS, SCHEDULE, UPDATE
from tests.support import reference


@pytest.fixture
def ppo_config(verl_config, tiny_model):
    return partial(verl_config, f"critic.model.path={tiny_model('qwen3')}", recipe="verl/ppo")


@pytest.fixture
def start(ppo_config, make_client):
    """Our critic, verl's loss, and the client's model behind them."""

    def build(settings):
        config = ppo_config(*(f"critic.{key}={value}" for key, value in settings.items()))
        client = make_client(sampling_gpus=0, models=client_config(config).models)
        loss = partial(value_loss, config=omega_conf_to_dataclass(config.critic))
        return Critic(config.critic, client), loss, client.model("critic")

    return build


def plain_copy(model, folder):
    path = model.export_hf(folder).result().path
    return AutoModelForTokenClassification.from_pretrained(path, attn_implementation="eager").eval()


def plain_values(plain, data):
    """As verl's engines give them: one for each token of the row, unshifted."""
    return jagged([plain(row[None]).logits[0, :, 0] for row in data["input_ids"].unbind()])


def plain_loss(plain, loss, data):
    data = data.copy()
    tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=data["loss_mask"].values().sum().item())
    return loss(model_output={"values": plain_values(plain, data)}, data=data)


@pytest.fixture
def batch(tiny_model):
    def build(variant, **scalars):
        data, rng = (
            make_batch(reference.load(tiny_model()), variant, **UPDATE | scalars),
            np.random.default_rng(0),
        )
        for name in ("values", "returns"):
            data[name] = jagged([rng.normal(size=len(row)) for row in data["responses"].unbind()])
        return data

    return build


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_values_and_gradient_are_verls(aggregation, start, batch, tmp_path):
    # With beta1 = 0 and no clipping, Adam's first moment is the last gradient.
    adam = {"optim.betas": "[0,0.999]", "optim.clip_grad": "inf"}
    critic, loss, model = start(adam | {"loss_agg_mode": aggregation, "cliprange_value": 0.7})
    plain, data = plain_copy(model, tmp_path / "plain"), batch(0, mini_batch_size=8, epochs=1)
    found, expected = (
        response_from_nested(values, data["response_mask"]).values()
        for values in (critic.values(data)["values"], plain_values(plain, data))
    )
    torch.testing.assert_close(found, expected.detach(), atol=2e-5, rtol=0)

    total, own = plain_loss(plain, loss, data)
    metrics = tu.get(critic.train(data, loss), "metrics")
    assert 0 < own["critic/vf_clipfrac"] < 1
    for name, value in (own | {"critic/vf_loss": total.item()}).items():
        assert metrics[name] == pytest.approx([value], rel=1e-4)
    reference.assert_same_gradient(reference.last_gradient(model), reference.gradient_of(total, plain))


def test_mini_batches_epochs_and_schedule_give_verls_weights_across_a_resume(start, batch, tmp_path):
    settings = SCHEDULE | {"optim.weight_decay": 0.1, "optim.clip_grad": 0.5}
    critic, loss, model = start(settings)
    plain = plain_copy(model, tmp_path / "plain")
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, 1, 4)
    for step in range(3):
        if step == 2:
            critic.save(tmp_path / "saved")
            critic, loss, model = start(settings)
            critic.load(tmp_path / "saved")
        data, norms = batch(step), []
        for mini_batch in tu.make_iterator(data, 4, 2, 3, {"shuffle": True}):
            reference.gradient_of(plain_loss(plain, loss, mini_batch)[0], plain)
            norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item())
            optimizer.step()
        schedule.step()
        assert tu.get(critic.train(data, loss), "metrics")["grad_norm"] == pytest.approx(norms, rel=1e-4)
    state = reference.saved_state(model)
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(state[name], weight.detach(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("remote_backend.backend=cortex", "a critic on Cortex"),
        ("critic.enable=false", "gae with critic.enable=false"),
        ("critic.model.lora_rank=8", "critic.model.lora_rank=8"),
        ("critic.optim.optimizer=SGD", "critic.optim.optimizer=SGD"),
        ("algorithm.use_pf_ppo=true", "algorithm.use_pf_ppo=True"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, message, ppo_config):
    with pytest.raises(ConfigError, match=message):
        client_config(ppo_config(change))


def test_a_megatron_critic_has_its_own_optimizer_and_head(ppo_config):
    config = client_config(
        ppo_config("model_engine=megatron", "critic.optim.lr=3e-6", "critic.optim.weight_decay=0.1")
    )
    critic = config.models["critic"]
    assert (critic.optimizer.lr, critic.optimizer.decay_vectors, critic.head_bias) == (3e-6, False, False)


def test_a_run_warms_its_critic_up_and_prunes_each_model_by_its_own_limit(tiny_model, tmp_path):
    result, metrics = launcher_in(tmp_path, tiny_model)(
        *("algorithm.adv_estimator=gae", "critic.enable=true", f"critic.model.path={tiny_model()}"),
        *("actor_rollout_ref.actor.ppo_mini_batch_size=4", "critic.ppo_mini_batch_size=2"),
        *("trainer.critic_warmup=2", "trainer.total_training_steps=3", "trainer.val_before_train=false"),
        *("trainer.max_actor_ckpt_to_keep=1", "trainer.max_critic_ckpt_to_keep=2", "trainer.test_freq=-1"),
        "critic.checkpoint.save_contents=[model,optimizer,extra,hf_model]",
    )
    assert result.returncode == 0
    assert all(metrics[step]["critic/grad_norm"] > 0 for step in (1, 2, 3))
    assert [metrics[step].get("actor/grad_norm", 0) > 0 for step in (1, 2, 3)] == [False, True, True]
    kept = sorted(str(each.relative_to(tmp_path / "run")) for each in tmp_path.glob("run/global_step_*/*/"))
    assert kept == ["global_step_2/critic", "global_step_3/actor", "global_step_3/critic"]
    assert not (tmp_path / "run/global_step_1").exists()
    assert AutoModelForTokenClassification.from_pretrained(tmp_path / "run/global_step_3/critic/huggingface")
