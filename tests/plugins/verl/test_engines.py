"""Recipes for Megatron, VeOmni and TorchTitan, none of which is installed."""

import re

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from arctic_core import ConfigError, LoraConfig
from arctic_plugins.verl import optimizers
from arctic_plugins.verl.settings import client_config

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
TRANSFORMER = "actor.megatron.override_transformer_config"


@pytest.fixture(scope="module")
def recipe(tiny_model):
    """Composed once for each engine, since that takes most of the time."""
    composed = {}

    def build(engine, **changes):
        if engine not in composed:
            with initialize_config_module("verl.trainer.config", version_base=None):
                own = [
                    f"model_engine={engine}",
                    "algorithm.adv_estimator=grpo",
                    "critic.enable=false",
                    f"{MODEL}.path={tiny_model()}",
                ]
                composed[engine] = compose("arctic_ppo", own)
        config = composed[engine].copy()
        for key, value in changes.items():
            OmegaConf.update(config.actor_rollout_ref, key, value, merge=False, force_add=True)
        return config

    return build


def rates(kind, total, **keys):
    section = {"_target_": f"verl.workers.config.{kind}OptimizerConfig", "lr": 1.0, **keys}
    return list(map(optimizers.schedule(OmegaConf.create(section), total), range(total + 1)))


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        ("Mcore", {"lr_decay_style": "constant", "lr_warmup_steps": 2}, [0, 0.5, 1, 1, 1]),
        ("Mcore", {"lr_warmup_steps_ratio": 0.5, "lr_decay_steps": 3, "min_lr": 0.2}, [0, 1, 0.6, 0.2, 0.2]),
        ("Mcore", {"lr_decay_style": "cosine", "lr_decay_steps": 3}, [1, 0.75, 0.25, 0, 0]),
        ("Mcore", {"lr_decay_style": "inverse-square-root"}, [1, 1, 2**-0.5, 3**-0.5, 0.5]),
        ("Mcore", {"lr_decay_style": "WSD", "lr_wsd_decay_steps": 2}, [1, 1, 1, 2**0.5 - 1, 0]),
        (
            "VeOmni",
            {"lr_warmup_steps_ratio": 0.5, "lr_start": 0.5, "lr_warmup_steps": 4},
            [0.5, 0.75, 1, 1, 1],
        ),
        (
            "VeOmni",
            {"lr_scheduler_type": "cosine", "lr_decay_ratio": 0.5, "lr_min": 0.2},
            [1, 0.6, 0.2, 0.2, 0.2],
        ),
        ("VeOmni", {"lr_scheduler_type": "linear", "lr_min": 0.5}, [1, 0.75, 0.5, 0.25, 1e-7]),
        ("Automodel", {"lr_warmup_steps": 2}, [0.1, 0.55, 1, 0.505, 0.01]),
        ("Torchtitan", {"lr_warmup_steps": 2}, [0.5, 1, 1, 1, 1]),
    ],
)
def test_each_engine_has_its_own_schedule(kind, keys, expected):
    assert rates(kind, 4, **keys) == pytest.approx(expected)


def test_megatrons_optimizer_is_the_one_that_verl_builds(recipe, caplog):
    changes = {
        "actor.optim.lr": 1e-4,
        "actor.optim.betas": [0.5, 0.6],
        "actor.optim.clip_grad": 0.0,
        "actor.optim.override_optimizer_config": {"adam_beta2": 0.95, "optimizer_cpu_offload": True},
        f"{TRANSFORMER}.moe_permute_fusion": True,
        f"{TRANSFORMER}.moe_aux_loss_coeff": 0.01,  # verl has turned balancing off
    }
    config = client_config(recipe("megatron", **changes))
    adam = config.optimizer
    assert (adam.betas, adam.max_grad_norm, adam.decay_vectors) == ((0.9, 0.95), None, False)
    assert config.offload_optimizer
    assert caplog.messages == [f"These have no effect: {ACTOR}.optim.betas."]
    assert client_config(recipe("megatron", **{"actor.optim.lr": 1e-6})).optimizer.decay_vectors


def test_megatrons_lora_adapts_the_same_layers(recipe):
    fused = client_config(recipe("megatron", **{"model.lora.rank": 4})).lora
    layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    assert fused == LoraConfig(rank=4, alpha=32, target_modules=layers, init="xavier", fused=True)
    keys = {"rank": 4, "type": "canonical_lora", "target_modules": ["linear_q", "linear_v"]}
    apart = client_config(recipe("megatron", **{f"model.lora.{key}": keys[key] for key in keys})).lora
    assert (apart.target_modules, apart.fused) == (("q_proj", "v_proj"), False)


def test_experts_that_would_share_an_adapter_are_found_in_the_model(recipe, tiny_model):
    changes = {"model.lora.rank": 4, "model.path": tiny_model("gpt_oss")}
    with pytest.raises(ConfigError, match="share_expert_adapters=false"):
        client_config(recipe("megatron", **changes))
    assert client_config(recipe("megatron", **changes, **{"model.lora.share_expert_adapters": False})).lora


def test_an_expert_bias_that_megatron_would_move_is_refused(recipe, tmp_path):
    (tmp_path / "config.json").write_text('{"topk_method": "noaux_tc"}')
    changes = {"model.path": str(tmp_path)}
    with pytest.raises(ConfigError, match="moe_router_bias_update_rate=0"):
        client_config(recipe("megatron", **changes))
    client_config(recipe("megatron", **changes, **{f"{TRANSFORMER}.moe_router_bias_update_rate": 0}))


def test_the_number_of_positions_matters_only_where_they_are_scaled(recipe, tiny_model):
    changes = {"model.override_config.max_position_embeddings": 512}
    client_config(recipe("veomni", **changes))
    with pytest.raises(ConfigError, match="scaled positions"):
        client_config(recipe("veomni", **changes, **{"model.path": tiny_model("phi3")}))


@pytest.mark.parametrize(
    ("engine", "changes", "message"),
    [
        ("megatron", {"actor.optim.optimizer": "muon"}, "optimizer=muon (use adam)"),
        ("megatron", {"actor.optim.override_optimizer_config.decoupled_weight_decay": False}, "decoupled"),
        ("megatron", {"actor.megatron.dtype": "float16"}, "dtype=float16"),
        ("megatron", {"actor.megatron.router_replay.mode": "R2"}, "router_replay.mode=R2"),
        ("megatron", {f"{TRANSFORMER}.moe_z_loss_coeff": 0.001}, "moe_z_loss_coeff=0.001 (use 0)"),
        ("megatron", {f"{TRANSFORMER}.moe_router_load_balancing_type": "aux_loss"}, "load balancing"),
        (
            "megatron",
            {f"{TRANSFORMER}.moe_aux_loss_coeff": 1, "actor.megatron.vanilla_mbridge": True},
            "load",
        ),
        ("megatron", {f"{TRANSFORMER}.num_layers": 1}, "with ['num_layers']"),
        ("megatron", {"model.lora.rank": 4, "model.lora.dropout": 0.1}, "dropout=0.1"),
        ("megatron", {"model.lora.rank": 4, "model.lora.target_modules": ["router"]}, "choose from"),
        ("megatron", {"model.lora_rank": 4}, "lora_rank=4"),
        ("veomni", {"model.lora_rank": 4}, "lora_rank=4"),
        ("veomni", {"actor.veomni.qat_implementation": "fp8"}, "qat_implementation"),
        ("torchtitan", {}, "min_lr_factor=0.0 (use 1)"),
        ("dp", {"actor.strategy": "megatron"}, "model_engine=megatron"),
    ],
)
def test_what_changes_the_maths_is_refused(engine, changes, message, recipe):
    with pytest.raises(ConfigError, match=re.escape(message)):
        client_config(recipe(engine, **changes))
