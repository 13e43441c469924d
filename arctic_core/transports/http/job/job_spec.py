"""The body that creates a job, and what can be known of its model before anything is paid for."""

import logging
import os
from dataclasses import dataclass
from typing import Any

from arctic_core.api.config import CORTEX_TIMEOUT_RANGE_S, ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Feature, Role
from arctic_core.api.model_files import DEFAULT_MAX_SEQ_LEN, position_limit, read_text_config, weight_bytes
from arctic_core.api.vllm_options import SAMPLER_KEYS, tuning
from arctic_core.errors import ConfigError, ModelError, suggest
from arctic_core.transports.http.job import service_settings
from arctic_core.wire.native import ENGINE_KEYS

logger = logging.getLogger(__name__)

UNKNOWN_VOCAB_SIZE = 2**31 - 1


@dataclass(frozen=True)
class ModelFacts:
    """Cortex reports none of this, so it comes from the model's own files."""

    architecture: dict[str, Any]
    weight_bytes: int
    limits: Capabilities

    @classmethod
    def read(cls, config: ArcticRLClientConfig) -> "ModelFacts":
        try:
            architecture = read_text_config(config.model_name)
        except Exception as error:  # the service may have a model that this machine cannot see
            logger.warning(
                "Cannot read the config of %s (%s). Token ids will not be checked, and the job gets no "
                "settings for the model's size or experts.",
                config.model_name,
                error,
            )
            architecture = {}
        return cls.of(config, architecture, weight_bytes(config.model_name) if architecture else 0)

    @classmethod
    def of(cls, config: ArcticRLClientConfig, architecture: dict[str, Any], num_bytes: int) -> "ModelFacts":
        if limit := position_limit(architecture):
            config.check_max_seq_len(limit)
        limits = Capabilities(
            vocab_size=architecture.get("vocab_size", UNKNOWN_VOCAB_SIZE),
            max_seq_len=config.max_seq_len or min(limit or DEFAULT_MAX_SEQ_LEN, DEFAULT_MAX_SEQ_LEN),
            has_tokenizer=True,
            shares_prompts=False,
            image_token_id=architecture.get("image_token_id") if config.images else None,
            max_images_per_row=1,
        )
        return cls(architecture, num_bytes, limits)


def check_listed(model_name: str, listed: list[str]) -> None:
    """An empty list says nothing: our own server gives one if it takes any model."""
    if listed and not {model_name, os.path.abspath(model_name)} & set(listed):
        own_weights = (
            " To train weights of your own, name the model that they come from, and set "
            "cortex.source_checkpoint_info."
        )
        raise ModelError(
            f"The service does not offer model_name={model_name!r}. {suggest(model_name, listed)}"
            + own_weights * os.path.isdir(model_name)
        )


def refuse_engine_settings(config: ArcticRLClientConfig) -> None:
    settings = {
        "device": config.device == "cpu",
        "max_cache_tokens": config.max_cache_tokens,
        "offload_optimizer": config.offload_optimizer,
    }
    given = [f"{key}={getattr(config, key)!r}" for key, is_set in settings.items() if is_set]
    if config.optimizer.weight_decay and not config.optimizer.decay_vectors:
        given.append("optimizer.decay_vectors=False")
    if config.lora:
        unusual = config.lora.model_dump(include={"exclude_modules", "init", "fused"}, exclude_defaults=True)
        given += [f"lora.{key}={value!r}" for key, value in unusual.items()]
    if given:
        raise ConfigError(
            f"Cortex Training has no setting for {', '.join(given)}. Leave that at its default."
        )
    for role in config.roles:
        if (count := config.num_workers(role)) not in (1, 2, 4) and count % service_settings.GPUS_PER_NODE:
            logger.warning(
                "%s_gpus=%d may be refused: Cortex's own jobs take 1, 2, 4 or a multiple of 8.", role, count
            )


def reference_job_config(config: ArcticRLClientConfig) -> ArcticRLClientConfig | None:
    """A job of its own for the reference, where a sampler will not do: a trainer that is never stepped.

    A sampler scores only at temperature 1, and cannot start from a resumable checkpoint.
    """
    is_needed = Feature.REFERENCE_TEMPERATURE in config.requires or config.cortex.source.get("checkpoint_id")
    if not (config.log_prob_gpus and is_needed):
        return None
    # The user's batch sizes are for the policy's number of GPUs.
    changes = {"load_optimizer_states": False, "train_batch_size": None}
    passed = service_settings.merged(config.cortex.training_config, changes)
    if "ds_config" in passed:
        passed["ds_config"] = service_settings.merged(passed["ds_config"], {"train_batch_size": None})
    at_temperature = [Feature.TRAINING_TEMPERATURE] * (Feature.REFERENCE_TEMPERATURE in config.requires)
    return config.replace(
        training_gpus=config.log_prob_gpus,
        sampling_gpus=0,
        log_prob_gpus=0,
        models={},
        requires={Feature.SCORING, *at_temperature},
        cortex=config.cortex.replace(training_config=passed),
    )


def _training_block(config: ArcticRLClientConfig, model: ModelFacts | None) -> dict[str, Any]:
    adam = config.optimizer
    block = {
        "optimizer": {"name": "AdamW", **adam.model_dump(include={"lr", "betas", "eps", "weight_decay"})},
        "gradient_clipping": adam.max_grad_norm or 0.0,
        "train_batch_size": config.training_gpus,
        "mb_spec": {"max_tokens_per_mb": config.max_tokens_per_micro_batch},
    }
    if config.activation_checkpointing != "auto":
        block["activation_checkpointing"] = config.activation_checkpointing
    if model is None:
        return service_settings.merged(block, config.cortex.training_config)
    own = service_settings.training_settings(config, model.architecture, model.limits.max_seq_len)
    return service_settings.merged(block, own)


def _with_sampler_settings(config: ArcticRLClientConfig) -> ArcticRLClientConfig:
    """Cortex Training samples with vLLM, and takes these under vLLM's names."""
    ours = tuning(config.sampler_options)
    ours |= {"tensor_parallel_size": config.sampling_tp_size} if config.sampling_tp_size > 1 else {}
    given = config.cortex.vllm_config
    if clashing := [key for key, value in ours.items() if given.get(key, value) != value]:
        raise ConfigError(
            f"cortex.vllm_config.{clashing[0]} contradicts sampling_tp_size or sampler_options. Keep one."
        )
    return config.replace(cortex=config.cortex.replace(vllm_config=ours | given))


def _inference_block(config: ArcticRLClientConfig, model: ModelFacts | None, role: Role) -> dict[str, Any]:
    size = model.weight_bytes if model else 0
    if model and role is Role.SAMPLING:
        config = _with_sampler_settings(config)
    vllm = service_settings.vllm_settings(config, size, config.num_workers(role), f"{role}_gpus")
    block = dict(config.cortex.inference_config)
    if role is Role.SAMPLING:
        # vLLM otherwise reports log-probs from before the temperature.
        vllm = {"logprobs_mode": "processed_logprobs", "max_num_seqs": config.max_concurrent_sequences} | vllm
    elif model is not None:  # it scores a row by sampling one token after it
        length = model.limits.max_seq_len + 1
        block["max_seq_len"] = min(length, position_limit(model.architecture) or length)
    return block | ({"vllm_config": vllm} if vllm else {})


def _sub_job(config: ArcticRLClientConfig, model: ModelFacts | None, role: Role) -> dict[str, Any]:
    max_seq_len = model.limits.max_seq_len if model else config.max_seq_len or DEFAULT_MAX_SEQ_LEN
    block: dict[str, Any] = {"max_seq_len": max_seq_len, "n_gpus": config.num_workers(role)}
    if (lora := config.lora) and role is not Role.LOG_PROB:
        adapter = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": lora.target_modules}
        block["peft_config"] = {"peft_type": "Lora", **adapter}
    sub_job: dict[str, Any] = {"model_name": config.model_name, "seed": config.seed}
    if role is Role.TRAINING:
        sub_job |= {"job_type": "training", "training_config": block | _training_block(config, model)}
    else:
        # Cortex hosts no reference model, so there it is a second sampler, which is never synced.
        sub_job["job_type"] = "sampling" if role is Role.SAMPLING or model else "log_probability"
        sub_job["inference_config"] = block | _inference_block(config, model, role)
    if config.dtype != "auto":
        sub_job["dtype"] = config.dtype
    # A sampler beside a trainer gets a checkpoint's weights by a sync, which works for every kind of them.
    source = config.cortex.source
    if source and (role is Role.TRAINING or not config.training_gpus or "checkpoint_id" not in source):
        sub_job["source_checkpoint_info"] = source
    return sub_job


def job_body(config: ArcticRLClientConfig, model: ModelFacts | None) -> dict[str, Any]:
    """`model` is None for our own server, which finds out about the model itself."""
    service_settings.check_passed_keys(config)
    if model is None and config.cortex.source and config.log_prob_gpus:
        raise ConfigError("On an arctic-rl server, the reference model cannot start from a checkpoint.")
    keys = {*ENGINE_KEYS, *config.model_dump(include=SAMPLER_KEYS, exclude_defaults=True)}
    shortest, longest = CORTEX_TIMEOUT_RANGE_S
    body = {
        "sub_job_configs": [_sub_job(config, model, role) for role in config.roles],
        "experiment_name": config.cortex.experiment_name,
        "idle_timeout_seconds": config.cortex.idle_timeout_s,
        "pending_timeout_seconds": int(min(longest, max(shortest, config.startup_timeout_s))),
        "hardware": config.cortex.hardware,
        "arctic_config": None if model else config.model_dump(mode="json", include=keys),
    }
    return {key: value for key, value in body.items() if value is not None}
