"""Recipes with `trainer.strategy=megatron`, which is not installed."""

import pytest
import torch
from safetensors.torch import load_file

from arctic_core import ConfigError
from arctic_plugins.skyrl import placement, settings
from arctic_plugins.skyrl.overrides import parse_overrides
from arctic_plugins.skyrl.trainer import ArcticTrainer
from tests.support import reference

MEGATRON, ADAM = "trainer.strategy=megatron", "trainer.policy.optimizer_config"
BLOCK, LORA = "trainer.policy.megatron_config", "trainer.policy.model.lora"


def saved(tmp_path, step):
    return load_file(next(tmp_path.glob(f"run/global_step_{step}/policy/model*.safetensors")))


def config_of(*changes):
    settings.prepare(cfg := parse_overrides([MEGATRON, *changes]))
    return settings.client_config(cfg, {})


def test_a_step_takes_megatrons_adam_and_its_reference_has_the_temperature(
    train, tiny_model, tmp_path, monkeypatch
):
    gradients, step = [], ArcticTrainer.train_critic_and_policy

    def recording(self, data):
        status = step(self, data)
        gradients.append(reference.last_gradient(self.dispatch.policy.client))
        return status

    monkeypatch.setattr(ArcticTrainer, "train_critic_and_policy", recording)
    own = "adam_beta1=0.0", "adam_beta2=0.5", "adam_eps=1e-3", "clip_grad=0"
    logs, _ = train(
        *(MEGATRON, f"{ADAM}.weight_decay=20", f"{ADAM}.num_warmup_steps=2", f"{ADAM}.max_grad_norm=1e-6"),
        *(f"{BLOCK}.optimizer_config_kwargs.{each}" for each in own),
        "generator.sampling_params.temperature=0.6",
    )
    assert logs[1]["policy/policy_kl"] == pytest.approx(0, abs=1e-6)

    weights = dict(reference.load(tiny_model()).named_parameters())
    groups = [
        {
            "params": [each for each in weights.values() if (each.ndim > 1) == decays],
            "weight_decay": 20 * decays,
        }
        for decays in (True, False)
    ]
    adam = torch.optim.AdamW(groups, betas=(0.0, 0.5), eps=1e-3)
    for rate, gradient in zip((0, 5e-4), gradients, strict=True):
        for name, weight in weights.items():
            weight.grad = gradient[name]
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
    torch.testing.assert_close(saved(tmp_path, 2), weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["lora", "canonical_lora"])
def test_a_fused_layer_has_one_adapter(kind, train, tmp_path):
    train(MEGATRON, f"{LORA}.rank=4", f"{BLOCK}.lora_config.lora_type={kind}")
    found = {
        name.split(".")[-4]: weight
        for name, weight in saved(tmp_path, 2).items()
        if ".0." in name and "lora_A" in name
    }
    assert found.keys() == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert (
        found["q_proj"].equal(found["v_proj"])
        == found["gate_proj"].equal(found["up_proj"])
        == (kind == "lora")
    )


def test_what_depends_on_a_mixture_of_experts_is_checked_against_it(tiny_model):
    sizes = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
    moe = f"trainer.policy.model.path={tiny_model('deepseek_v3', first_k_dense_replace=1, **sizes)}"
    with pytest.raises(ConfigError, match="moe_router_bias_update_rate=0"):
        config_of(moe)
    moe = moe, f"{BLOCK}.transformer_config_kwargs.moe_router_bias_update_rate=0"
    config_of(
        *moe, f"{BLOCK}.moe_router_score_function=sigmoid", f"{BLOCK}.moe_router_enable_expert_bias=true"
    )
    with pytest.raises(ConfigError, match=r"moe_router_score_function=softmax \(use sigmoid"):
        config_of(*moe, f"{BLOCK}.moe_router_score_function=softmax")
    with pytest.raises(ConfigError, match="share_expert_adapters=false"):
        config_of(*moe, f"{LORA}.rank=4")
    targets = config_of(*moe, f"{LORA}.rank=4", f"{LORA}.share_expert_adapters=false").lora.target_modules
    assert set(targets) == {
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
        "experts.gate_up_proj",
        "experts.down_proj",
    }


def test_sizes_and_offloading_are_passed_on(overrides):
    sizes = "tensor_model_parallel_size=2", "context_parallel_size=4", "expert_model_parallel_size=8"
    asked = placement.of_trainer(parse_overrides([MEGATRON, *(f"{BLOCK}.{each}" for each in sizes)]))
    assert (asked.ep_size[1], asked.sp_size[1]) == (8, 4)
    assert asked.other_sizes == {f"{BLOCK}.tensor_model_parallel_size": 2}
    offload = (
        f"{BLOCK}.optimizer_config_kwargs={{optimizer_cpu_offload: true, optimizer_offload_fraction: 1}}"
    )
    recompute = f"{BLOCK}.transformer_config_kwargs.recompute_num_layers=2"
    assert config_of(*overrides(offload, recompute)).offload_optimizer
    assert not config_of(*overrides()).offload_optimizer


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ((f"{ADAM}.scheduler=cosine",), "scheduler=cosine"),
        ((f"{BLOCK}.optimizer_config_kwargs.optimizer=sgd",), "optimizer=sgd"),
        ((f"{BLOCK}.optimizer_config_kwargs.exp_avg_dtype=bf16",), "exp_avg_dtype=bf16"),
        ((f"{BLOCK}.optimizer_config_kwargs.lr=1",), r"optimizer_config_kwargs\.lr=1"),
        ((f"{BLOCK}.transformer_config_kwargs.num_layers=2",), "num_layers"),
        (("trainer.ref.megatron_config.fp8=e4m3",), r"trainer\.ref.*fp8=e4m3"),
        ((f"{BLOCK}.moe_router_enable_expert_bias=true",), "moe_router_bias_update_rate=0"),
        ((f"{BLOCK}.freeze_moe_router=true",), "freeze_moe_router"),
        ((f"{BLOCK}.moe_router_load_balancing_type=aux_loss", f"{BLOCK}.moe_aux_loss_coeff=0.1"), "aux_loss"),
        ((f"{LORA}.rank=4", f"{LORA}.target_modules=[q_proj]"), "choose from linear_qkv"),
    ],
)
def test_what_would_change_the_maths_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        config_of(*changes)
