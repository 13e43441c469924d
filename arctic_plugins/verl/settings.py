"""Reads verl's config: what becomes the client's config, and what must be refused."""

from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass

from arctic_core import ArcticRLClientConfig, Feature, SamplingParams, scoring_features
from arctic_plugins import block

NAME = "arctic"
ADAMW_OVERRIDES = {"eps", "fused", "foreach"}

# Keys that would change the result, each with the values that we can honour. A missing key is fine.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "actor_rollout_ref.actor.calculate_sum_pi_squared": (False,),
    "actor_rollout_ref.actor.checkpoint.async_save": (False,),
    "actor_rollout_ref.actor.fsdp_config.dtype": ("bfloat16", "bf16", "float32", "fp32"),
    "actor_rollout_ref.actor.fsdp_config.qat.enable": (False,),
    "actor_rollout_ref.actor.optim.optimizer": ("AdamW",),
    "actor_rollout_ref.actor.optim.optimizer_impl": ("torch.optim",),
    "actor_rollout_ref.actor.qat.enable": (False,),
    "actor_rollout_ref.actor.strategy": ("fsdp", "fsdp2"),
    "actor_rollout_ref.model.external_lib": (),
    "actor_rollout_ref.model.hf_config_path": (),
    "actor_rollout_ref.model.lora.rank": (0,),
    "actor_rollout_ref.model.mtp.enable": (False,),
    "actor_rollout_ref.model.override_config": ({},),
    "actor_rollout_ref.model.target_parameters": (),
    "actor_rollout_ref.ref.model": (),
    "actor_rollout_ref.rollout.disaggregation.enabled": (False,),
    "actor_rollout_ref.rollout.enable_rollout_routing_replay": (False,),
    "actor_rollout_ref.rollout.logprobs_mode": ("processed_logprobs",),
    "actor_rollout_ref.rollout.quantization": (),
    "distillation.enabled": (False,),
    "global_profiler.steps": (),
    "reward.reward_model.enable": (False,),
    "reward.reward_model.enable_resource_pool": (False,),
    "trainer.default_hdfs_dir": (),
}

# verl would use these to place its own engines. Here it runs one forwarder and one rollout server.
PLACEMENT = {
    "trainer.nnodes": 1,
    "trainer.n_gpus_per_node": 1,
    "actor_rollout_ref.rollout.name": NAME,
    "actor_rollout_ref.rollout.n_gpus_per_node": 1,
    "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
    "actor_rollout_ref.rollout.data_parallel_size": 1,
    "actor_rollout_ref.rollout.expert_parallel_size": 1,
    "actor_rollout_ref.rollout.pipeline_model_parallel_size": 1,
}


def check_supported(config: DictConfig) -> None:
    problems = block.unsupported(SUPPORTED, partial(OmegaConf.select, config))
    if need_critic(config):
        problems.append(
            f"a critic, from algorithm.adv_estimator={config.algorithm.adv_estimator} or critic.enable "
            "(use an estimator such as grpo)"
        )
    if config.actor_rollout_ref.rollout.temperature <= 0:
        problems.append("actor_rollout_ref.rollout.temperature=0 in training (use a value above 0)")
    overrides = config.actor_rollout_ref.actor.optim.get("override_optimizer_config") or {}
    if unknown := sorted(set(overrides) - ADAMW_OVERRIDES):
        problems.append(
            f"actor_rollout_ref.actor.optim.override_optimizer_config with {unknown} (remove them)"
        )
    block.refuse(problems)


def client_config(config: DictConfig) -> ArcticRLClientConfig:
    check_supported(config)
    given: Any = OmegaConf.to_container(config.remote_backend, resolve=True)
    return block.client_config(given, _derived_settings(config))


def _lora(model: DictConfig) -> dict[str, Any] | None:
    """As in verl's FSDP engine, a saved adapter brings its own shape."""
    if path := model.get("lora_adapter_path"):
        from peft import PeftConfig

        saved: Any = PeftConfig.from_pretrained(path)
        return {"rank": saved.r, "alpha": saved.lora_alpha, "adapter_path": path}
    if not model.lora_rank:
        return None
    names = {key: model[key] for key in ("target_modules", "exclude_modules")}
    plain: Any = OmegaConf.to_container(OmegaConf.create(names))
    return {"rank": model.lora_rank, "alpha": model.lora_alpha, **plain}


def _derived_settings(config: DictConfig) -> dict[str, Any]:
    actor, rollout, model = (config.actor_rollout_ref[part] for part in ("actor", "rollout", "model"))
    optim = omega_conf_to_dataclass(actor.optim)
    settings = {
        "model_name": model.path,
        "trust_remote_code": model.trust_remote_code,
        "log_prob_gpus": int(need_reference_policy(config)),
        # bfloat16 is verl's default and meant for GPUs, so it becomes float32 on a CPU.
        "dtype": "float32" if actor.fsdp_config.dtype in ("float32", "fp32") else "auto",
        "max_seq_len": rollout.max_model_len or rollout.prompt_length + rollout.response_length,
        "seed": rollout.seed,
        "optimizer": {
            "lr": optim.lr,
            "betas": tuple(optim.betas),
            "eps": (optim.override_optimizer_config or {}).get("eps", 1e-8),
            "weight_decay": optim.weight_decay,
            "max_grad_norm": None if optim.clip_grad == float("inf") else optim.clip_grad,
        },
        "max_tokens_per_micro_batch": actor.ppo_max_token_len_per_gpu,
        "activation_checkpointing": model.enable_gradient_checkpointing,
        "max_concurrent_sequences": rollout.max_num_seqs,
    }
    return settings | {"lora": _lora(model), "requires": _required_features(config)}


def _required_features(config: DictConfig) -> set[Feature]:
    """Stated up front, so that a backend that lacks one refuses the run rather than its first step."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    entropy = bool(actor.entropy_coeff or actor.calculate_entropy)
    features = scoring_features(rollout.temperature, entropy=entropy)
    if need_reference_policy(config):
        features |= scoring_features(rollout.temperature, reference=True)
    for sampling in (rollout, rollout.val_kwargs):
        keys = {key: sampling[key] for key in ("temperature", "top_p", "top_k")}
        features |= SamplingParams(**keys, logprobs_mode="processed").features
    return features
