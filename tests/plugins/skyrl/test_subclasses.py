"""A user's subclasses of SkyRL's experiment, trainer, generator and config take effect, or are refused."""

import inspect
import os
import sys
from dataclasses import dataclass
from functools import wraps

import pytest
import torch
from skyrl.train.config import AlgorithmConfig, make_config
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl.train.trainer import RayPPOTrainer

from arctic_core import ConfigError
from arctic_plugins.skyrl import main, settings
from arctic_plugins.skyrl.checkpoints import CheckpointingTrainer
from arctic_plugins.skyrl.experiment import ArcticExperiment
from arctic_plugins.skyrl.inference import ArcticGenerator
from arctic_plugins.skyrl.overrides import parse_overrides
from arctic_plugins.skyrl.trainer import REPLACED, ArcticAsyncTrainer, ArcticTrainer
from arctic_plugins.skyrl.upstream import TrainerHooks
from tests.plugins.skyrl import environments  # noqa: F401
from tests.support import reference

CHECKOUT = os.environ.get("SKYRL_CHECKOUT")
ONE_STEP = ("trainer.max_training_steps=1", "trainer.ckpt_interval=-1")
ASYNC = (
    "trainer.fully_async.enabled=true",
    "trainer.fully_async.num_parallel_generation_workers=4",
    "trainer.algorithm.policy_loss_type=rollout_is",
)


def experiment_with(trainer_class):
    return type("Exp", (ArcticExperiment,), {"get_trainer": lambda _, **keywords: trainer_class(**keywords)})


def spying_on(base, names, called):
    """A subclass whose overrides note their names and call on."""

    def spy(name):
        @wraps(getattr(base, name))
        def method(self, *arguments, **keywords):
            called.add(name)
            return getattr(super(kind, self), name)(*arguments, **keywords)

        return method

    kind = type("Mine", (base,), {name: spy(name) for name in names})
    return kind


def methods_of(*classes):
    return {name for kind in classes for name, value in vars(kind).items() if inspect.isroutine(value)}


@dataclass
class PenaltyAlgorithm(AlgorithmConfig):
    per_token: float = 0.0


def test_a_trainers_own_rewards_and_config_give_the_gradient(overrides, monkeypatch, tiny_model):
    seen = {}

    class Penalised(RayPPOTrainer):
        def postprocess_generator_output(self, output, uids):
            cost = self.cfg.trainer.algorithm.per_token
            output["rewards"] = [-cost * len(reply) for reply in output["response_ids"]]
            seen["rows"] = [
                output[key] for key in ("prompt_token_ids", "response_ids", "rewards", "loss_masks")
            ]
            return super().postprocess_generator_output(output, uids)

        def train_critic_and_policy(self, data):
            status = super().train_critic_and_policy(data)
            seen["gradient"] = reference.last_gradient(self._policy.client)
            return status

    class Exp(BasePPOExp):
        def get_trainer(self, *arguments, **keywords):
            return Penalised(*arguments, **keywords)

    adam, algorithm = "trainer.policy.optimizer_config", "trainer.algorithm"
    changes = [f"{adam}.adam_betas=[0.0,0.9]", f"{adam}.max_grad_norm=0", f"{algorithm}.per_token=0.25"]
    changes += [f"{algorithm}.{each}" for each in ("use_kl_loss=false", "loss_reduction=token_mean")]
    changes += ["generator.sampling_params.max_generate_length=30", f"{algorithm}.policy_loss_type=regular"]
    monkeypatch.setattr(sys, "argv", ["", *overrides(*ONE_STEP, *changes)])
    main(Exp, make_config(algorithm_cls=PenaltyAlgorithm))

    prompts, replies, rewards, masks = seen["rows"]
    assert rewards == [-0.25 * len(reply) for reply in replies]
    groups = torch.tensor(rewards).view(4, 4)
    model = reference.load(tiny_model())
    sums = [
        reference.logprobs(model, [*prompt, *reply])[len(prompt) :] @ torch.tensor(mask).float()
        for prompt, reply, mask in zip(prompts, replies, masks, strict=True)
    ]
    loss = -(groups - groups.mean(1, keepdim=True)).flatten() @ torch.stack(sums) / sum(map(sum, masks))
    reference.assert_same_gradient(seen["gradient"], reference.gradient_of(loss, model))


@pytest.mark.parametrize(("base", "changes"), [(RayPPOTrainer, ()), (FullyAsyncRayPPOTrainer, ASYNC)])
def test_every_trainer_method_that_we_override_too_still_takes_effect(base, changes, overrides):
    shared = methods_of(ArcticAsyncTrainer, ArcticTrainer, CheckpointingTrainer, TrainerHooks) & set(
        dir(base)
    )
    names, called = shared - set(REPLACED), set()
    saving = ("trainer.ckpt_interval=1", "trainer.hf_save_interval=1", "trainer.max_training_steps=1")
    in_reward = ("trainer.algorithm.use_kl_in_reward=true", "trainer.algorithm.use_kl_loss=false")
    experiment = experiment_with(spying_on(base, names, called))
    experiment = experiment(parse_overrides(overrides(*saving, *in_reward, *changes)))
    experiment.run()
    assert called == names
    assert isinstance(experiment.trainer, CheckpointingTrainer)


@pytest.mark.parametrize("name", REPLACED)
def test_a_trainer_method_that_cannot_take_effect_is_refused_by_name(name, overrides):
    with pytest.raises(ConfigError, match=rf"Mine\.{name} \(remove it"):
        experiment_with(spying_on(RayPPOTrainer, [name], set()))(parse_overrides(overrides())).run()


def test_every_hook_of_the_experiment_takes_effect(overrides):
    names, called = methods_of(BasePPOExp) - {"get_colocate_pg"}, set()
    spying_on(ArcticExperiment, names, called)(parse_overrides(overrides(*ONE_STEP))).run()
    assert called == names


class OwnSampler(ArcticExperiment):
    def get_inference_client(self):
        return object()


class OwnSetUp(ArcticExperiment):
    def _setup_trainer(self):
        return object()


@pytest.mark.parametrize(
    ("experiment", "changes", "message"),
    [
        (OwnSampler, (), r"OwnSampler\.get_inference_client \(call super"),
        (OwnSetUp, (), r"OwnSetUp\._setup_trainer \(call super"),
        (spying_on(ArcticExperiment, ["get_colocate_pg"], set()), (), r"Mine\.get_colocate_pg \(remove it"),
        (
            type("Exp", (ArcticExperiment, spying_on(BasePPOExp, ["get_trainer"], set())), {}),
            (),
            r"Mine\.get_trainer \(list its class before",
        ),
        (experiment_with(RayPPOTrainer), ASYNC, "Derive it from FullyAsyncRayPPOTrainer"),
    ],
)
def test_a_hook_that_cannot_take_effect_is_refused_by_name(experiment, changes, message, overrides):
    with pytest.raises(ConfigError, match=message):
        experiment(parse_overrides(overrides(*changes))).run()


def test_own_rows_are_scored_and_a_generator_and_late_config_take_effect(overrides, tiny_model):
    called, seen = set(), {}
    generator_class = spying_on(SkyRLGymGenerator, ["_post_process_agent_loop_output"], called)

    class Rewriting(RayPPOTrainer):
        def fwd_logprobs_values_reward(self, batch):
            batch["sequences"] = batch["sequences"].clamp(min=7)
            seen.update(super().fwd_logprobs_values_reward(batch))
            other = batch.select(list(batch), list(batch.metadata))
            other["sequences"] = batch["sequences"].clamp(min=20)
            seen["other"] = super().fwd_logprobs_values_reward(other)["action_log_probs"]
            return batch

    class Exp(experiment_with(Rewriting)):
        def __init__(self, cfg):
            super().__init__(cfg)
            cfg.trainer.policy.optimizer_config.weight_decay = 0.5

        def get_generator(self, cfg, tokenizer, inference_engine_client):
            return generator_class(
                cfg.generator, cfg.environment.skyrl_gym, inference_engine_client, tokenizer
            )

    (
        experiment := Exp(parse_overrides(overrides(*ONE_STEP, "trainer.algorithm.policy_loss_type=regular")))
    ).run()
    assert called
    assert isinstance(experiment.trainer.generator, ArcticGenerator)
    assert experiment.trainer._policy.client.config.optimizer.weight_decay == 0.5
    model, length = reference.load(tiny_model()), int(seen["response_mask"][0].sum())
    row = seen["sequences"][0][seen["attention_mask"][0].bool()]
    for name, tokens in (("action_log_probs", row), ("other", row.clamp(min=20))):
        expected = reference.logprobs(model, tokens.tolist())[-length:]
        torch.testing.assert_close(seen[name][0, -length:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        ("trainer.bf16=false", "auto"),
        ("trainer.policy.fsdp_config.mixed_precision.param_dtype=float32", "float32"),
        ("trainer.ref.fsdp_config.mixed_precision.param_dtype=fp32", "float32"),
        ("generator.inference_engine.model_dtype=float32", "float32"),
    ],
)
def test_precision_comes_from_the_keys_that_set_it_in_skyrl(change, dtype, overrides, caplog):
    settings.prepare(cfg := parse_overrides(overrides(change)))
    assert settings.client_config(cfg, {}).dtype == dtype
    assert ("These have no effect: trainer.bf16." in caplog.messages) == (dtype == "auto")


@pytest.mark.skipif(not CHECKOUT, reason="SKYRL_CHECKOUT is not set")
@pytest.mark.parametrize("is_async", [False, True])
def test_skyrls_own_dapo_examples_apply_their_length_penalty(is_async, overrides, monkeypatch):
    monkeypatch.syspath_prepend(f"{CHECKOUT}/examples/train/algorithms")
    from dapo import main_dapo

    monkeypatch.setitem(sys.modules, "examples.train.algorithms.dapo.main_dapo", main_dapo)
    from dapo.main_dapo_fully_async import FullyAsyncDAPOExp

    batches, compute = [], RayPPOTrainer.compute_advantages_and_returns

    def recording(self, data):
        batches.append((data["rewards"].sum(1), data["response_mask"].sum(1)))
        return compute(self, data)

    monkeypatch.setattr(RayPPOTrainer, "compute_advantages_and_returns", recording)
    changes = ASYNC if is_async else ("generator.batched=true",)
    for factor in (0, 100):
        penalty = "trainer.algorithm.overlong_buffer_"
        own = (f"{penalty}len=4", f"{penalty}penalty_factor={factor}")
        monkeypatch.setattr(sys, "argv", ["", *overrides(*ONE_STEP, *changes, *own)])
        main(FullyAsyncDAPOExp if is_async else main_dapo.DAPOExp, main_dapo.DAPOConfig)
    (plain, _), (penalised, lengths) = batches
    restored = penalised + (lengths - 8).clamp(min=0) / 4 * 100
    assert penalised.min() < -50
    torch.testing.assert_close(restored.sort().values, plain.sort().values, atol=1e-4, rtol=0)
