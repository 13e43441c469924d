"""PPO's critic, against SkyRL's own critic model and worker, and in whole runs."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from skyrl.backends.skyrl_train.utils.ppo_utils import ppo_critic_loss
from skyrl.backends.skyrl_train.workers.worker import CriticWorkerBase
from transformers import AutoModelForTokenClassification

from arctic_core import ConfigError
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.skyrl import critic_settings
from arctic_plugins.skyrl.dispatch import ArcticDispatch
from arctic_plugins.skyrl.overrides import parse_overrides
from arctic_plugins.skyrl.trainer import ArcticTrainer
from tests.plugins.skyrl.test_losses import make_batch
from tests.plugins.skyrl.test_rescue import failing_at_call
from tests.plugins.skyrl.test_subclasses import ASYNC
from tests.support import reference

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")

# With beta1 = 0 and no clipping, Adam's first moment is the last gradient.
OPTIMIZER = {"betas": (0.0, 0.999), "max_grad_norm": None}


def our_name(theirs):
    return theirs.removeprefix("base_model.model.").replace("value_head", "score")


def skyrl_critic(model, monkeypatch):
    with monkeypatch.context() as patches:  # flash_attn needs a GPU, and padded rows never reach it
        patches.setitem(
            sys.modules, "flash_attn.bert_padding", SimpleNamespace(pad_input=None, unpad_input=None)
        )
        from skyrl.backends.skyrl_train.workers.model_wrapper import get_llm_for_sequence_regression
    adapter = {
        "lora_rank": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "target_modules": model.lora.target_modules,
    }
    return get_llm_for_sequence_regression(model.path, "critic", bf16=False, **adapter)


def skyrl_backward(model, cfg, batch, monkeypatch):
    """The worker's own loop over micro-batches and its own scaling, with no optimizer behind them."""
    worker = SimpleNamespace(
        cfg=cfg.trainer,
        model=model,
        optimizer=None,
        critic_loss_fn=ppo_critic_loss,
        scheduler=SimpleNamespace(get_last_lr=lambda: [0.0]),
        strategy=SimpleNamespace(
            backward=lambda loss, *_: loss.backward(),
            all_reduce=lambda values, **_: values,
            optimizer_step=lambda *_, **__: None,
        ),
        _micro_batches_accumulated=0,
    )
    worker._forward_backward_micro = partial(CriticWorkerBase._forward_backward_micro, worker)
    with monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "current_device", lambda: "cpu")
        metrics = CriticWorkerBase.forward_backward(worker, batch).metrics
        CriticWorkerBase.optim_step(worker)
    weights = model.named_parameters()
    return metrics, {our_name(name): weight.grad for name, weight in weights if weight.requires_grad}


@pytest.mark.parametrize(
    "change",
    [
        "trainer.micro_train_batch_size_per_gpu=3",
        "trainer.max_tokens_per_microbatch=40",
        "trainer.algorithm.value_clip=null",
        "trainer.critic.model.lora.rank=2",
    ],
)
def test_values_and_gradient_are_those_of_skyrls_own_critic(
    change, make_client, tiny_model, tmp_path, monkeypatch
):
    path = tiny_model("qwen3")
    cfg = parse_overrides([f"trainer.critic.model.path={path}", change])
    client = make_client(sampling_gpus=0, models=critic_settings.models(cfg, OPTIMIZER, 1))
    dispatch = ArcticDispatch(cfg, Policy(client), client, float)
    dispatch.add_critic(lambda _: 1e-2)
    batch = make_batch(reference.load(tiny_model()), cfg)
    batch["values"] = dispatch.values(batch) + batch["advantages"].sign() * 0.3
    batch["returns"] = batch["action_log_probs"] - batch["rollout_logprobs"]
    theirs = skyrl_critic(cfg.trainer.critic.model, monkeypatch)
    exported = client.model("critic").export_hf(tmp_path / "export").result().path
    dispatch.forward_backward_from_staged("critic", batch)
    dispatch.optim_step("critic")  # a new adapter's first matrices have no gradient before a step
    state = reference.saved_state(client.model("critic"))
    with torch.no_grad():
        theirs.value_head.weight.copy_(AutoModelForTokenClassification.from_pretrained(exported).score.weight)
        for name, weight in theirs.named_parameters():
            weight.copy_(state[our_name(name)] if weight.requires_grad else weight)
        values = theirs(batch["sequences"], 20, batch["attention_mask"]) * batch["response_mask"]
    torch.testing.assert_close(dispatch.values(batch), values, atol=1e-4, rtol=0)

    metrics = dispatch.forward_backward_from_staged("critic", batch).metrics
    expected, gradient = skyrl_backward(theirs, cfg, batch, monkeypatch)
    assert 0 < expected.get("values_clipfrac", 0.5) < 1
    assert metrics.pop("shared_tokens") > 0
    assert metrics == pytest.approx(expected | {"critic_lr": 1e-2}, rel=1e-4, abs=1e-5)
    reference.assert_same_gradient(reference.take_gradient(client.model("critic")), gradient)


@pytest.fixture
def ppo(train, tiny_model):
    settings = [
        *("trainer.algorithm.advantage_estimator=gae", f"trainer.critic.model.path={tiny_model()}"),
        *("trainer.critic_mini_batch_size=2", "trainer.update_epochs_per_batch=2", "trainer.epochs=2"),
        *("trainer.critic.optimizer_config.lr=1e-3", "trainer.critic.optimizer_config.scheduler=linear"),
        "trainer.ckpt_interval=99",
    ]
    return partial(train, *settings)


def test_a_run_that_fails_resumes_as_the_unbroken_one_goes_on(ppo, tmp_path, monkeypatch):
    saves = "trainer.ckpt_interval=1", "trainer.max_ckpts_to_keep=1", "trainer.hf_save_interval=4"
    unbroken, (first, *_) = ppo(f"trainer.ckpt_path={tmp_path}/unbroken", *saves)
    assert 0 < first["values"].abs().max() < 0.7  # SkyRL's small head; the usual one gives about 3
    # The mean rate of each step's 4 updates, out of 16.
    rates = [1e-3 * (1 - (4 * step + 1.5) / 16) for step in range(4)]
    assert [unbroken[step]["critic/critic_lr"] for step in (1, 2, 3, 4)] == pytest.approx(rates)
    assert [each.name for each in (tmp_path / "unbroken").glob("global_step_*")] == ["global_step_4"]
    assert AutoModelForTokenClassification.from_pretrained(tmp_path / "exports/global_step_4/critic")

    scoring = failing_at_call(2, ArcticTrainer.fwd_logprobs_values_reward)
    monkeypatch.setattr(ArcticTrainer, "fwd_logprobs_values_reward", scoring)
    with pytest.raises(ConnectionError):
        ppo()
    assert list(ppo()[0]) == [2, 3, 4]
    for model in ("policy", "critic"):
        (found,), (expected,) = (
            (tmp_path / run).glob(f"global_step_4/{model}/model*.safetensors") for run in ("run", "unbroken")
        )
        torch.testing.assert_close(load_file(found), load_file(expected), atol=1e-6, rtol=0)


def test_an_error_in_an_update_saves_the_critic_too(ppo, tmp_path, monkeypatch):
    monkeypatch.setattr(ArcticDispatch, "optim_step", failing_at_call(8, ArcticDispatch.optim_step))
    with pytest.raises(ConnectionError):
        ppo()
    policy, critic = sorted((tmp_path / "run").glob("rescued-*"))
    assert critic.name == f"{policy.name}-critic"
    assert "score.weight" in load_file(next(critic.glob("model*.safetensors")))


def test_the_asynchronous_trainer_trains_the_critic(ppo):
    logs, _ = ppo(*ASYNC, "trainer.epochs=1")
    assert all(logs[step]["critic/grad_norm"] > 0 for step in (1, 2))


def test_a_checkpoint_without_a_critic_is_refused(train, ppo):
    train("trainer.max_training_steps=1")
    with pytest.raises(ConfigError, match=r"has a critic, and .*global_step_1 holds none"):
        ppo()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("remote_backend.backend=cortex", "a critic on Cortex"),
        ("trainer.critic.model_config_kwargs.vocab_size=9", "trainer.critic.model_config_kwargs"),
        ("trainer.critic.optimizer_config.scheduler=none", "trainer.critic.optimizer_config.scheduler"),
        ("trainer.algorithm.value_head_prefix=mine", "value_head_prefix=mine"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, message, ppo):
    with pytest.raises(ConfigError, match=message):
        ppo(change)
