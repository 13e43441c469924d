"""Makes SkyRL's merged `integrations/arctic_rl` run, and train on what its config says.

Its own trainer crashes on released SkyRL, cannot resume or export, and drops the loss, the reduction, KL,
mini-batches and LoRA. So its experiment gets our trainer, and keeps its entry point and generator.
"""

from typing import Any

from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import off_policy_correction_enabled
from skyrl.train.trainer import RayPPOTrainer

from arctic_core import ArcticRLClient, ArcticRLClientConfig, ConfigError
from arctic_plugins.adapter import remote_backend, vllm_settings
from arctic_plugins.adapter.placement import announce
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.legacy import upstream
from arctic_plugins.legacy.config import LegacyConfig
from arctic_plugins.skyrl import settings
from arctic_plugins.skyrl.trainer import on_backend

WAY_OUT = "trainer.override_entrypoint=arctic_plugins.skyrl honours it"
# What its single-turn generator drops.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "generator.apply_overlong_filtering": (False,),
    "generator.chat_template.name_or_path": (),
    "generator.chat_template_kwargs": ({},),
    "generator.max_turns": (1,),
    "generator.step_wise_trajectories": (False,),
    "generator.zero_reward_on_non_stop": (False,),
    "trainer.algorithm.cispo.cispo_anchor": ("old",),
    "trainer.critic.model.path": (),
    "trainer.fully_async.enabled": (False,),
}


def client_config(cfg: Any, old: LegacyConfig) -> ArcticRLClientConfig:
    algorithm = cfg.trainer.algorithm
    lost = remote_backend.unsupported(SUPPORTED, lambda key: settings.read(cfg, key))
    corrects = off_policy_correction_enabled(algorithm.off_policy_correction)
    if algorithm.policy_loss_type == "rollout_is" or corrects:
        lost.append("a loss or off_policy_correction that needs the sampler's log-probs")
    if settings.has_separate_reference(cfg):
        lost.append("trainer.ref.model.path")
    if lost:
        raise ConfigError(f"SkyRL's integrations.arctic_rl drops {'; '.join(lost)}. {WAY_OUT}.")
    if tuple(cfg.trainer.arctic_rl.optimizer_betas) != (0.9, 0.999):
        cfg.trainer.policy.optimizer_config.adam_betas = list(cfg.trainer.arctic_rl.optimizer_betas)
    settings.prepare(cfg)
    old.translate()  # refuses, or names, its DeepSpeed and vLLM settings
    upstream.skip_peer_access_check()
    # It took its counts from `cfg`, which gives them as the recipe's and not as the user's last word.
    counts = {"training_gpus": None, "sampling_gpus": None, "log_prob_gpus": old.log_prob_gpus or None}
    cfg.trainer.placement.colocate_all = old.colocate
    from_vllm, _ = vllm_settings.engine_settings("vllm_config", cfg.trainer.arctic_rl.vllm_config or {})
    config = settings.client_config(cfg, old.placement() | counts).replace(**from_vllm)
    settings.switch_off_workers(cfg)
    announce(config)
    return config


def build_trainer(client: ArcticRLClient, cfg: Any, **keywords: Any) -> Any:
    trainer = on_backend(RayPPOTrainer(cfg=cfg, **keywords), Policy(client), client)
    own, adam = cfg.trainer.arctic_rl, cfg.trainer.policy.optimizer_config
    adam.num_warmup_steps = round(own.lr_warmup_ratio * trainer.num_optimizer_steps) or adam.num_warmup_steps
    adam.scheduler = "cosine" if own.lr_scheduler_type == "cosine" else adam.scheduler
    return trainer
