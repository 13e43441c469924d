"""Reads verl's config: what becomes the client's config, and what must be refused."""

from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy

from arctic_core import ArcticRLClientConfig, Feature, SamplingParams
from arctic_core.adapter_kit import scoring_features
from arctic_plugins.adapter import images, remote_backend, vllm_settings
from arctic_plugins.verl import critic_settings, frozen_models, gpus, modalities, modes, old_keys, upstream
from arctic_plugins.verl.engines import Engine
from arctic_plugins.verl.selection import NAME, ROLLOUT_NAME, SAMPLERS

TOKEN_BASELINES = ("optimal_token_baseline", "tir_optimal_token_baseline")
ACTOR, REF, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "ref", "model"))
# SGLang's and TensorRT-LLM's arguments that change what is sampled.
OTHER_SAMPLERS_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "json_model_override_args": ("{}",),
    "preferred_sampling_params": (),
    "quant_config": (),
}
HYBRID_SWITCH = "trainer.v1.separate_async.hybrid_rollout.enable_switch"

# Keys that would change the result, each with the values that we can honour. A missing key is fine.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "actor_rollout_ref.actor.checkpoint.async_save": (False,),
    "actor_rollout_ref.actor.qat.enable": (False,),
    "actor_rollout_ref.model.model_type": ("language_model",),
    "actor_rollout_ref.ref.model": (),
    "actor_rollout_ref.rollout.disaggregation.enabled": (False,),
    "actor_rollout_ref.rollout.dtype": ("bfloat16", "float32"),
    "actor_rollout_ref.rollout.enable_rollout_routing_replay": (False,),
    "actor_rollout_ref.rollout.logprobs_mode": ("processed_logprobs",),
    "actor_rollout_ref.rollout.qat.enable": (False,),
    "actor_rollout_ref.rollout.quantization": (),
    "global_profiler.steps": (),
    "trainer.default_hdfs_dir": (),
}
# Keys that look as if they changed the result, with their defaults. verl ignores them too.
NO_EFFECT = {
    "actor_rollout_ref.actor.grad_clip": 1.0,
    "actor_rollout_ref.rollout.agent.custom_async_server.path": None,
    "actor_rollout_ref.rollout.checkpoint_manager_class": None,
    "actor_rollout_ref.rollout.do_sample": True,
    "actor_rollout_ref.rollout.over_sample_rate": 0,
    "algorithm.use_pf_ppo": False,
    "critic.grad_clip": 1.0,
}

# The keys of `rollout` that verl hands to vLLM under the same names, with their defaults.
VLLM_DEFAULTS = {
    "cudagraph_capture_sizes": None,
    "disable_log_stats": True,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "enforce_eager": False,
    "gpu_memory_utilization": 0.5,
    "max_num_batched_tokens": 8192,
}


def _engines(config: DictConfig) -> list[Engine]:
    """The actor's, and those of the other models that the run has."""
    engines = [Engine.of_role(config, ACTOR, MODEL)]
    if need_reference_policy(config):
        engines.append(Engine.of_role(config, REF, MODEL, trained=False))
    if need_critic(config):
        engines.append(critic_settings.engine(config))
    return engines


def check_supported(config: DictConfig) -> None:
    modes.check_is_v1(config)
    if sections := [name for name in modes.EXPERIMENTAL_SECTIONS if name in config]:
        cause = f"the trainers of verl.experimental, with their {' and '.join(sections)} keys"
        remote_backend.refuse([f"{cause} ({modes.EXPERIMENTAL_REMEDY})"])
    problems = remote_backend.unsupported(SUPPORTED, partial(OmegaConf.select, config))
    problems += [problem for engine in _engines(config) for problem in engine.problems()]
    problems += _algorithm_problems(config) + frozen_models.problems(config)
    if modes.trainer_mode(config) != modes.SYNC:
        problems += _async_problems(config)
    if (name := OmegaConf.select(config, ROLLOUT_NAME, default=NAME)) not in SAMPLERS:
        problems.append(f"{ROLLOUT_NAME}={name} (use {NAME}: the backend does the sampling)")
    problems += critic_settings.problems(config)
    if config.actor_rollout_ref.rollout.temperature <= 0:
        problems.append("actor_rollout_ref.rollout.temperature=0 in training (use a value above 0)")
    remote_backend.refuse(problems)


def _algorithm_problems(config: DictConfig) -> list[str]:
    algorithm, problems = config.algorithm, []
    estimator, correction = algorithm.adv_estimator, algorithm.rollout_correction
    refills = OmegaConf.select(config, "trainer.v1.sampler.sync_refill_failed_groups")
    if estimator == "remax" and (refills or OmegaConf.select(algorithm, "filter_groups.enable")):
        problems.append("remax with filter_groups or sync_refill_failed_groups (turn those off)")
    if estimator == "gdpo" and not algorithm.get("gdpo_reward_keys"):
        problems.append("gdpo without +algorithm.gdpo_reward_keys (list the parts of the reward)")
    corrects = correction.bypass_mode or correction.rollout_is or correction.rollout_rs
    if corrects and not config.actor_rollout_ref.rollout.calculate_log_probs:
        problems.append(
            "rollout_correction without actor_rollout_ref.rollout.calculate_log_probs (turn that on)"
        )
    if correction.bypass_mode and estimator in TOKEN_BASELINES:
        problems.append(f"{estimator} in bypass_mode (turn that off)")
    loss_mode = config.actor_rollout_ref.actor.policy_loss.loss_mode
    if _needs_bypass_loss(config) and loss_mode not in ("vanilla", "bypass_mode"):
        problems.append(f"bypass_mode's loss_type or rollout_rs with loss_mode={loss_mode} (use vanilla)")
    return problems


def _async_problems(config: DictConfig) -> list[str]:
    mode, estimator, problems = modes.trainer_mode(config), config.algorithm.adv_estimator, []
    if upstream.has_remote_backend():
        problems.append(f"{modes.KEY}={mode} on a verl that has verl.remote_backend (use {modes.SYNC})")
    if estimator == "remax":
        problems.append(f"remax with {modes.KEY}={mode} (use {modes.SYNC}, or another estimator)")
    num_updates, key = modes.updates_per_sync(config), f"trainer.v1.{mode}.parameter_sync_step"
    if num_updates > 1 and estimator in TOKEN_BASELINES:
        problems.append(f"{estimator} with {key}={num_updates} (use 1)")
    if mode == "separate_async":
        batch, mini_batch = config.data.train_batch_size, config.actor_rollout_ref.actor.ppo_mini_batch_size
        if batch != num_updates * mini_batch:
            problems.append(
                f"{key}={num_updates} (as in verl, data.train_batch_size={batch} must be that many times "
                f"actor_rollout_ref.actor.ppo_mini_batch_size={mini_batch})"
            )
        if config.actor_rollout_ref.hybrid_engine:  # verl ignores the switch otherwise
            problems += remote_backend.unsupported(
                {HYBRID_SWITCH: (False,)}, partial(OmegaConf.select, config)
            )
    return problems


def _needs_bypass_loss(config: DictConfig) -> bool:
    correction = config.algorithm.rollout_correction
    return bool(correction.bypass_mode and (correction.loss_type != "ppo_clip" or correction.rollout_rs))


def actor_config(config: DictConfig) -> Any:
    """verl's older trainer hands bypass mode's settings to the loss, and its V1 trainer drops them."""
    actor: Any = OmegaConf.create(OmegaConf.to_container(config.actor_rollout_ref.actor, resolve=True))
    if _needs_bypass_loss(config) and "rollout_correction" not in actor.policy_loss:
        actor.policy_loss.loss_mode = "bypass_mode"
        actor.policy_loss.rollout_correction = OmegaConf.to_container(config.algorithm.rollout_correction)
    return actor


def client_config(config: DictConfig, *, config_only: bool = False) -> ArcticRLClientConfig:
    """With `config_only`, it reads no file of a model or an adapter."""
    check_supported(config)
    given: Any = OmegaConf.to_container(config.remote_backend, resolve=True)
    chosen, ignored = old_keys.translate(given)
    ignored += [
        key for key, usual in NO_EFFECT.items() if OmegaConf.select(config, key, default=usual) != usual
    ]
    engines = _engines(config)
    ignored += [key for engine in engines for key in engine.ignored()]
    if need_critic(config) and not config_only:
        engines[-1].check_against_the_model()
    derived = engines[0].settings(config_only=config_only) | _derived_settings(config)
    if config.actor_rollout_ref.rollout.dtype == "float32" or any(engine.is_fp32 for engine in engines):
        derived["dtype"] = "float32"
    derived["models"] |= frozen_models.models(config, config_only=config_only)
    derived |= modalities.settings(config, config_only=config_only)
    derived["sampler_options"] = options = _sampler_options(config.actor_rollout_ref.rollout, chosen)
    for engine, arguments in config.actor_rollout_ref.rollout.engine_kwargs.items():
        name, arguments = f"engine_kwargs.{engine}", arguments or {}
        remote_backend.refuse(remote_backend.unsupported(OTHER_SAMPLERS_SUPPORTED, arguments.get, f"{name}."))
        settings, ignored_by_sampler = vllm_settings.engine_settings(
            name, arguments, options if engine == "vllm" else ()
        )
        derived |= settings
        ignored += ignored_by_sampler
    remote_backend.name_ignored(ignored)
    found = remote_backend.client_config(chosen, derived, gpus.placement(config, chosen, *engines))
    images.check_models(found, config_only=config_only)
    return found


def _sampler_options(rollout: DictConfig, block: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    given = {key: plain(rollout[key]) for key in VLLM_DEFAULTS}
    return vllm_settings.sampler_options(
        block, given, VLLM_DEFAULTS, plain(rollout.engine_kwargs.get("vllm")) or {}
    )


def _derived_settings(config: DictConfig) -> dict[str, Any]:
    rollout = config.actor_rollout_ref.rollout
    return {
        "log_prob_gpus": int(need_reference_policy(config)),
        "models": critic_settings.models(config),
        "max_seq_len": rollout.max_model_len or rollout.prompt_length + rollout.response_length,
        "seed": rollout.seed,
        "max_tokens_per_micro_batch": config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu,
        "max_concurrent_sequences": rollout.max_num_seqs,
        "requires": _required_features(config),
    }


def _required_features(config: DictConfig) -> set[Feature]:
    """Stated up front, so that a backend that lacks one refuses the run rather than its first step."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    entropy = bool(actor.entropy_coeff or actor.calculate_entropy)
    features = scoring_features(rollout.temperature, entropy=entropy) | frozen_models.features(config)
    if config.algorithm.adv_estimator in TOKEN_BASELINES:
        features |= scoring_features(rollout.temperature / 2)
    if need_reference_policy(config):
        features |= scoring_features(rollout.temperature, reference=True)
    if modes.trainer_mode(config) != modes.SYNC:
        features.add(Feature.IN_FLIGHT_SYNC)
    for sampling in (rollout, rollout.val_kwargs):
        keys = {key: sampling[key] for key in ("temperature", "top_p", "top_k")}
        features |= SamplingParams(**keys, logprobs_mode="processed").features
    return features
