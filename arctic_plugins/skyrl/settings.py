"""Reads SkyRL's config: what becomes the client's config, and what must be refused."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.utils import validate_cfg
from transformers import get_scheduler

from arctic_core import ArcticRLClientConfig, ConfigError, Feature, InputError, model_position_limit
from arctic_core.adapter_kit import scoring_features
from arctic_plugins.adapter import remote_backend, vllm_settings
from arctic_plugins.adapter.notices import notify
from arctic_plugins.adapter.policy import rate_by_step
from arctic_plugins.skyrl.lora import target_modules

# Keys that would change the result, each with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "generator.inference_engine.backend": ("vllm",),
    "generator.inference_engine.enable_return_routed_experts": (False,),
    "generator.inference_engine.enable_return_sample_support_set": (False,),
    "generator.inference_engine.external_proxy_url": (),
    "generator.inference_engine.external_server_urls": (),
    "generator.inference_engine.fp8_weight_sync_mode": (),
    "generator.inference_engine.model_dtype": ("bfloat16", "float32"),
    "generator.vision_language_generator": (False,),
    "trainer.algorithm.enable_sample_support_replay": (False,),
    "trainer.critic.model.path": (),
    "trainer.fully_async.simulate_training": (False,),
    "trainer.mtp.enabled": (False,),
    "trainer.policy.fsdp_config.mixed_precision.param_dtype": remote_backend.PRECISIONS,
    "trainer.policy.inference_only_init": (False,),
    "trainer.policy.model.fake_int4_qat.enabled": (False,),
    "trainer.policy.model.lora.dropout": (0,),
    "trainer.policy.model.lora.init_method": ("kaiming", "gaussian"),
    "trainer.policy.model_config_kwargs": ({},),
    "trainer.policy.torch_profiler_config.enable": (False,),
    "trainer.ref.fsdp_config.mixed_precision.param_dtype": remote_backend.PRECISIONS,
    "trainer.ref.model_config_kwargs": ({},),
    "trainer.strategy": ("fsdp", "fsdp2"),
    "trainer.update_ref_every_epoch": (False,),
}
# SkyRL would use these to place its own workers.
PLACEMENT = (
    "generator.inference_engine.data_parallel_size",
    "generator.inference_engine.expert_parallel_size",
    "generator.inference_engine.num_engines",
    "generator.inference_engine.pipeline_parallel_size",
    "generator.inference_engine.tensor_parallel_size",
    "trainer.placement.policy_num_gpus_per_node",
    "trainer.placement.policy_num_nodes",
    "trainer.placement.ref_num_gpus_per_node",
    "trainer.placement.ref_num_nodes",
    "trainer.policy.sequence_parallel_size",
    "trainer.ref.sequence_parallel_size",
)
# The keys of `inference_engine` that SkyRL hands to vLLM under the same names, with their defaults.
VLLM_DEFAULTS = {
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "enforce_eager": False,
    "fully_sharded_loras": False,
    "gpu_memory_utilization": 0.8,
    "max_num_batched_tokens": 8192,
}
# On by default, and about GPUs that SkyRL does not hold here.
SWITCHED_OFF = (
    "generator.inference_engine.enable_ray_prometheus_stats",
    "trainer.enable_ray_gpu_monitor",
    "trainer.log_mfu",
    "trainer.placement.colocate_all",
)


def read(cfg: Any, key: str) -> Any:
    return reduce(lambda node, name: None if node is None else getattr(node, name), key.split("."), cfg)


def _write(cfg: Any, key: str, value: Any) -> None:
    parent, _, name = key.rpartition(".")
    setattr(read(cfg, parent), name, value)


def prepare(cfg: Any) -> None:
    """Refuse what cannot be honoured, and take SkyRL's own workers out of `cfg`."""
    problems = remote_backend.unsupported(SUPPORTED, lambda key: read(cfg, key))
    problems += [
        f"{key}={read(cfg, key)} (use a folder)"
        for key in ("trainer.ckpt_path", "trainer.export_path", "trainer.resume_path")
        if "://" in str(read(cfg, key))
    ]
    if cfg.trainer.algorithm.temperature <= 0:
        problems.append("a temperature of 0 in training (use a value above 0)")
    remote_backend.refuse(problems)
    for key in SWITCHED_OFF:
        _write(cfg, key, False)
    for params in (cfg.generator.sampling_params, cfg.generator.eval_sampling_params):
        if params.repetition_penalty != 1:  # SkyRL passes it on only from here
            extra = params.additional_kwargs or {}
            params.additional_kwargs = {"repetition_penalty": params.repetition_penalty, **extra}
    learning_rate(cfg, total_steps=1 + cfg.trainer.policy.optimizer_config.num_warmup_steps)


def fit_placement(cfg: Any) -> None:
    for key in PLACEMENT:
        if read(cfg, key) != 1:
            notify(f"{key}={read(cfg, key)} has no effect: remote_backend places the models.")
            _write(cfg, key, 1)
    try:
        validate_cfg(cfg)
    except (AssertionError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"SkyRL refuses this config: {error}") from error


def learning_rate(cfg: Any, total_steps: int) -> Callable[[int], float]:
    """By the number of optimizer steps taken, out of `total_steps`."""
    adam = cfg.trainer.policy.optimizer_config
    try:
        return rate_by_step(
            adam.lr,
            lambda optimizer: get_scheduler(adam.scheduler, optimizer, adam.num_warmup_steps, total_steps),
        )
    except (ValueError, TypeError) as error:
        raise ConfigError(f"trainer.policy.optimizer_config.scheduler={adam.scheduler}: {error}") from error


def uses_reference(cfg: Any) -> bool:
    return bool(cfg.trainer.algorithm.use_kl_loss or cfg.trainer.algorithm.use_kl_in_reward)


def has_separate_reference(cfg: Any) -> bool:
    return uses_reference(cfg) and cfg.trainer.ref.model.path != cfg.trainer.policy.model.path


def client_config(cfg: Any, block: Mapping[str, Any]) -> ArcticRLClientConfig:
    trainer, engine, adam = cfg.trainer, cfg.generator.inference_engine, cfg.trainer.policy.optimizer_config
    options = vllm_settings.sampler_options(block, vars(engine), VLLM_DEFAULTS, engine.engine_init_kwargs)
    from_vllm, ignored = vllm_settings.engine_settings(
        "engine_init_kwargs", engine.engine_init_kwargs, options
    )
    if not trainer.bf16:  # in SkyRL it only sets how frozen weights are stored, and passes stay in bf16
        ignored.append("trainer.bf16")
    remote_backend.name_ignored(ignored)
    models = ("policy", "ref") if uses_reference(cfg) else ("policy",)
    precisions = [read(cfg, f"trainer.{model}.fsdp_config.mixed_precision.param_dtype") for model in models]
    derived = {
        "model_name": trainer.policy.model.path,
        "log_prob_gpus": int(uses_reference(cfg) and not has_separate_reference(cfg)),
        # bfloat16 is SkyRL's default and meant for GPUs, so it becomes float32 on a CPU.
        "dtype": "float32" if {engine.model_dtype, *precisions} & set(remote_backend.FP32) else "auto",
        "max_seq_len": _max_seq_len(cfg),
        "seed": trainer.seed,
        "optimizer": {
            "lr": adam.lr,
            "betas": adam.adam_betas,
            "weight_decay": adam.weight_decay,
            "max_grad_norm": adam.max_grad_norm if 0 < adam.max_grad_norm < float("inf") else None,
        },
        "lora": _lora(trainer.policy.model),
        "activation_checkpointing": "auto" if trainer.gradient_checkpointing else False,
        "max_concurrent_sequences": engine.max_num_seqs,
        "sampler_options": options,
        "requires": _required_features(cfg),
    }
    if trainer.max_tokens_per_microbatch > 0:
        derived["max_tokens_per_micro_batch"] = trainer.max_tokens_per_microbatch
    return remote_backend.client_config(block, derived | from_vllm)


def _lora(model: Any) -> dict[str, Any] | None:
    lora = model.lora
    if not lora.rank:
        return None
    return {
        "rank": lora.rank,
        "alpha": lora.alpha,
        "target_modules": target_modules(
            model.path, lora.target_modules, train_attn=lora.train_attn, train_mlp=lora.train_mlp
        ),
        "exclude_modules": lora.exclude_modules,
        "init": lora.init_method,
    }


def _max_seq_len(cfg: Any) -> int:
    generator, evaluation = cfg.generator, cfg.generator.eval_sampling_params
    reply = max(generator.sampling_params.max_generate_length, evaluation.max_generate_length)
    # SkyRL may add an EOS to the last reply and, step-wise, the observation that follows it.
    needed: int = generator.max_input_length * (1 + generator.step_wise_trajectories) + reply + 1
    return min(needed, model_position_limit(cfg.trainer.policy.model.path) or needed)


def _required_features(cfg: Any) -> set[Feature]:
    algorithm = cfg.trainer.algorithm
    features = scoring_features(algorithm.temperature, entropy=algorithm.use_entropy_loss)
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
