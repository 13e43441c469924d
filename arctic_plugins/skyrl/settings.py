"""Reads SkyRL's config: what becomes the client's config, and what must be refused."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.utils.lora_targets import check_lora_group_flags
from skyrl.train.utils import validate_cfg
from transformers import get_scheduler

from arctic_core import ArcticRLClientConfig, ConfigError, Feature, InputError, model_position_limit
from arctic_core.adapter_kit import scoring_features
from arctic_plugins.adapter import remote_backend, vllm_settings
from arctic_plugins.adapter.images import check_models
from arctic_plugins.adapter.policy import rate_by_step
from arctic_plugins.skyrl import critic_settings, images, megatron, megatron_lora, placement, teacher
from arctic_plugins.skyrl.host import config_only, reason
from arctic_plugins.skyrl.lora import target_modules

# Keys that would change the result, each with the values that we can honour.
POLICY_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "trainer.mtp.enabled": (False,),
    "trainer.policy.fsdp_config.mixed_precision.param_dtype": remote_backend.PRECISIONS,
    "trainer.policy.inference_only_init": (False,),
    "trainer.policy.model.fake_int4_qat.bf16_base_path": (),
    "trainer.policy.model.fake_int4_qat.enabled": (False,),
    "trainer.policy.model.lora.dropout": (0,),
    "trainer.policy.model_config_kwargs": ({},),
    "trainer.policy.torch_profiler_config.enable": (False,),
    "trainer.strategy": ("fsdp", "fsdp2", "megatron"),
}
FSDP_SUPPORTED = {"trainer.policy.model.lora.init_method": ("kaiming", "gaussian")}
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "generator.inference_engine.backend": ("vllm",),
    "generator.inference_engine.decode_init_kwargs": ({},),
    "generator.inference_engine.enable_return_routed_experts": (False,),
    "generator.inference_engine.enable_return_sample_support_set": (False,),
    "generator.inference_engine.external_proxy_url": (),
    "generator.inference_engine.external_server_urls": (),
    "generator.inference_engine.fp8_weight_sync_mode": (),
    "generator.inference_engine.model_dtype": ("bfloat16", "float32"),
    "generator.inference_engine.prefill_init_kwargs": ({},),
    "generator.inference_engine.speculative_config": (),
    "trainer.algorithm.enable_sample_support_replay": (False,),
    "trainer.fully_async.simulate_training": (False,),
    "trainer.ref.fsdp_config.mixed_precision.param_dtype": remote_backend.PRECISIONS,
    "trainer.ref.model_config_kwargs": ({},),
    "trainer.update_ref_every_epoch": (False,),
}
# They choose how SkyRL's own engines divide the work and get their weights. The samples stay the same.
NO_EFFECT = ("generator.inference_engine.delta_weight_sync", "generator.inference_engine.enable_pd")
# The keys of `inference_engine` that SkyRL hands to vLLM under the same names, with their defaults.
VLLM_DEFAULTS = {
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "enforce_eager": False,
    "fully_sharded_loras": False,
    "gpu_memory_utilization": 0.8,
    "max_num_batched_tokens": 8192,
}
# What would make SkyRL's trainer reach for workers and GPUs of its own, with the values that do not.
SWITCHED_OFF = {
    "generator.inference_engine.enable_ray_prometheus_stats": False,
    "trainer.enable_ray_gpu_monitor": False,
    "trainer.log_mfu": False,
    "trainer.placement.colocate_all": False,
    "trainer.policy.megatron_config.optimizer_offload_to_disk.dir": None,
}


def read(cfg: Any, key: str) -> Any:
    return reduce(lambda node, name: None if node is None else getattr(node, name), key.split("."), cfg)


def policy_problems(cfg: Any) -> list[str]:
    """What we cannot honour of the policy's own settings."""
    table = POLICY_SUPPORTED | ({} if megatron.is_used(cfg) else FSDP_SUPPORTED)
    problems = remote_backend.unsupported(table, lambda key: read(cfg, key))
    if megatron.is_used(cfg):
        problems += megatron.problems(cfg, "policy") + megatron_lora.problems(cfg.trainer.policy)
    return problems


def prepare(cfg: Any) -> None:
    """Refuse what cannot be honoured."""
    problems = policy_problems(cfg) + remote_backend.unsupported(SUPPORTED, lambda key: read(cfg, key))
    problems += critic_settings.problems(cfg) + images.problems(cfg)
    if megatron.is_used(cfg) and uses_reference(cfg):
        problems += megatron.problems(cfg, "ref")
    problems += [
        f"{key}={read(cfg, key)} (use a folder)"
        for key in ("trainer.ckpt_path", "trainer.export_path", "trainer.resume_path")
        if "://" in str(read(cfg, key))
    ]
    if cfg.trainer.algorithm.temperature <= 0:
        problems.append("a temperature of 0 in training (use a value above 0)")
    remote_backend.refuse(problems)
    for params in (cfg.generator.sampling_params, cfg.generator.eval_sampling_params):
        if params.repetition_penalty != 1:  # SkyRL passes it on only from here
            extra = params.additional_kwargs or {}
            params.additional_kwargs = {"repetition_penalty": params.repetition_penalty, **extra}
    for model in ("policy", *["critic"] * critic_settings.is_used(cfg)):
        learning_rate(cfg, 1 + read(cfg, f"trainer.{model}.optimizer_config.num_warmup_steps"), model)


def validate(cfg: Any) -> None:
    """SkyRL's own check. What it asks only of the layout of its own workers does not bind the backend."""
    try:
        validate_cfg(cfg)
    except (AssertionError, ValueError, NotImplementedError) as error:
        try:
            with placement.one_worker_each(cfg):
                validate_cfg(cfg)
        except (AssertionError, ValueError, NotImplementedError):
            raise ConfigError(f"SkyRL refuses this config: {reason(error)}") from error


def switch_off_workers(cfg: Any) -> None:
    """Only after `client_config`, which reads some of these keys."""
    for key, value in SWITCHED_OFF.items():
        parent, _, name = key.rpartition(".")
        setattr(read(cfg, parent), name, value)


def learning_rate(cfg: Any, total_steps: int, model: str = "policy") -> Callable[[int], float]:
    """By the number of optimizer steps taken, out of `total_steps`."""
    adam = read(cfg, f"trainer.{model}.optimizer_config")
    try:
        return rate_by_step(
            adam.lr,
            lambda optimizer: get_scheduler(adam.scheduler, optimizer, adam.num_warmup_steps, total_steps),
        )
    except (ValueError, TypeError) as error:
        raise ConfigError(f"trainer.{model}.optimizer_config.scheduler={adam.scheduler}: {error}") from error


def uses_reference(cfg: Any) -> bool:
    return bool(cfg.trainer.algorithm.use_kl_loss or cfg.trainer.algorithm.use_kl_in_reward)


def has_separate_reference(cfg: Any) -> bool:
    return uses_reference(cfg) and cfg.trainer.ref.model.path != cfg.trainer.policy.model.path


def _optimizer(adam: Any, **changes: Any) -> dict[str, Any]:
    chosen = {
        "lr": adam.lr,
        "betas": adam.adam_betas,
        "weight_decay": adam.weight_decay,
        "max_grad_norm": adam.max_grad_norm,
    } | changes
    return chosen if 0 < chosen["max_grad_norm"] < float("inf") else chosen | {"max_grad_norm": None}


def policy_settings(cfg: Any) -> dict[str, Any]:
    """The client's settings that follow from the policy's own."""
    trainer, policy, is_megatron = cfg.trainer, cfg.trainer.policy, megatron.is_used(cfg)
    if is_megatron and not config_only.get():
        megatron.check_routers(cfg, "policy")
    derived = {
        "model_name": policy.model.path,
        # bfloat16 is SkyRL's default and meant for GPUs, so it becomes float32 on a CPU.
        "dtype": "float32" if _asks_for_fp32(cfg, "policy") else "auto",
        "seed": trainer.seed,
        "optimizer": _optimizer(policy.optimizer_config, **megatron.optimizer(policy) if is_megatron else {}),
        "offload_optimizer": megatron.offloads_optimizer(policy)
        if is_megatron
        else policy.fsdp_config.cpu_offload,
        "lora": _lora(cfg),
        "activation_checkpointing": "auto" if trainer.gradient_checkpointing else False,
    }
    if trainer.max_tokens_per_microbatch > 0:
        derived["max_tokens_per_micro_batch"] = trainer.max_tokens_per_microbatch
    return derived


def _asks_for_fp32(cfg: Any, model: str) -> bool:
    if megatron.is_used(cfg):
        return not cfg.trainer.bf16
    return read(cfg, f"trainer.{model}.fsdp_config.mixed_precision.param_dtype") in remote_backend.FP32


def client_config(cfg: Any, block: Mapping[str, Any]) -> ArcticRLClientConfig:
    engine, has_reference = cfg.generator.inference_engine, uses_reference(cfg)
    options = vllm_settings.sampler_options(block, vars(engine), VLLM_DEFAULTS, engine.engine_init_kwargs)
    from_vllm, ignored = vllm_settings.engine_settings(
        "engine_init_kwargs", engine.engine_init_kwargs, options
    )
    if has_images := cfg.generator.vision_language_generator:
        ignored = [key for key in ignored if key != f"engine_init_kwargs.{images.OPTIONS}"]
    ignored += [key for key in NO_EFFECT if read(cfg, key)]
    # Under FSDP it only sets how frozen weights are stored, and passes stay in bf16.
    if not (cfg.trainer.bf16 or megatron.is_used(cfg)):
        ignored.append("trainer.bf16")
    remote_backend.name_ignored(ignored)
    derived: dict[str, Any] = policy_settings(cfg) | {
        "log_prob_gpus": int(has_reference and not has_separate_reference(cfg)),
        "max_seq_len": _max_seq_len(cfg),
        "max_concurrent_sequences": engine.max_num_seqs,
        "sampler_options": options,
        "images": has_images,
        "requires": _required_features(cfg),
        "models": teacher.models(cfg) | _critic(cfg),
    }
    if engine.model_dtype == "float32" or (has_reference and _asks_for_fp32(cfg, "ref")):
        derived["dtype"] = "float32"
    if has_reference and megatron.is_used(cfg) and not config_only.get():
        megatron.check_routers(cfg, "ref")
    if has_separate_reference(cfg):
        # The block's usual key for the reference model's GPUs also stands for those of another model.
        block = dict(block)
        gpus = block.pop("log_prob_gpus", None) or placement.num_gpus(cfg, "ref")
        derived["models"]["reference"] = {"model_name": cfg.trainer.ref.model.path, "gpus": gpus}
    asked = placement.of_run(cfg, has_reference=has_reference)
    if not config_only.get():
        images.check_data(cfg)
    found = remote_backend.client_config(block, derived | from_vllm, asked)
    check_models(found, config_only=config_only.get())
    return found


def _critic(cfg: Any) -> dict[str, Any]:
    optimizer, gpus = _optimizer(cfg.trainer.critic.optimizer_config), placement.num_gpus(cfg, "critic")
    return critic_settings.models(cfg, optimizer, gpus, config_only=config_only.get())


def _lora(cfg: Any) -> dict[str, Any] | None:
    model, lora = cfg.trainer.policy.model, cfg.trainer.policy.model.lora
    if not lora.rank:
        return None
    try:
        check_lora_group_flags(lora.target_modules, lora.train_attn, lora.train_mlp, lora.init_adapter_path)
    except ValueError as error:
        raise ConfigError(str(error)) from error
    chosen = {
        "rank": lora.rank,
        "alpha": lora.alpha,
        "target_modules": lora.target_modules,
        "exclude_modules": lora.exclude_modules,
        "init": lora.init_method,
        "adapter_path": lora.init_adapter_path,
    }
    if megatron.is_used(cfg):
        chosen |= megatron_lora.settings(cfg.trainer.policy)
    elif not config_only.get():
        chosen["target_modules"] = target_modules(
            model.path, lora.target_modules, train_attn=lora.train_attn, train_mlp=lora.train_mlp
        )
    return chosen


def _max_seq_len(cfg: Any) -> int:
    generator, evaluation = cfg.generator, cfg.generator.eval_sampling_params
    reply = max(generator.sampling_params.max_generate_length, evaluation.max_generate_length)
    # SkyRL may add an EOS to the last reply and, in two modes, the observation that follows it.
    ends_in_observation = generator.step_wise_trajectories or generator.vision_language_generator
    needed: int = generator.max_input_length * (1 + ends_in_observation) + reply + 1
    limit = None if config_only.get() else model_position_limit(cfg.trainer.policy.model.path)
    return min(needed, limit or needed)


def _required_features(cfg: Any) -> set[Feature]:
    algorithm = cfg.trainer.algorithm
    features = scoring_features(algorithm.temperature, entropy=algorithm.use_entropy_loss)
    if megatron.is_used(cfg) and uses_reference(cfg) and algorithm.temperature != 1:
        features |= {Feature.REFERENCE_TEMPERATURE}
    for name in ("sampling_params", "eval_sampling_params"):
        given = get_sampling_params_for_backend("vllm", getattr(cfg.generator, name))
        try:
            params = vllm_settings.sampling_params(given, given["max_tokens"])
        except InputError as error:
            raise ConfigError(f"generator.{name}: {error}") from error
        if params.n != 1:
            raise ConfigError(f"generator.{name} sets n={params.n}. Use generator.n_samples_per_prompt.")
        features |= params.features
    return features
