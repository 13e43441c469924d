"""Reads a create-job body into configs for our engine, refusing what the engine would not honour."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from arctic_core.api.config import CORTEX_QUEUE_S, ArcticRLClientConfig, CortexTimeout
from arctic_core.api.jobs import Role
from arctic_core.api.validated import Settings
from arctic_core.api.vllm_options import MAY_BE_VLLM, SAMPLER_KEYS, tuning
from arctic_core.errors import ConfigError
from arctic_core.server.options import MAX_SUB_JOBS, ServerOptions
from arctic_core.wire.native import ENGINE_KEYS

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
MAX_LORA_RANK = 1024
ROLES = {"training": Role.TRAINING, "sampling": Role.SAMPLING, "log_probability": Role.LOG_PROB}
# The service's blocks tolerate unknown keys. These would change the result, and our engine lacks them.
UNSUPPORTED_KEYS = ("multiplex_job_id", "deployment_class")
UNSUPPORTED_DEEPSPEED_KEYS = ("scheduler", "gradient_clipping", "gradient_predivide_factor")


class Optimizer(Settings):
    name: Annotated[str, Field(pattern="(?i)^adamw$")] = "AdamW"
    lr: NonNegativeFloat
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    fused: bool = True


class Peft(Settings):
    peft_type: Literal["Lora"]
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    r: Annotated[int, Field(ge=1, le=MAX_LORA_RANK)] = 8
    lora_alpha: PositiveInt = 8
    lora_dropout: Annotated[float, Field(ge=0, le=0)] = 0.0
    bias: Literal["none"] = "none"
    # peft reads any other text as a regular expression, with which a client could stall the server.
    target_modules: Literal["all-linear"] | list[str]
    target_parameters: tuple[()] = ()


class Block(Settings):
    model_config = ConfigDict(extra="allow")

    max_seq_len: PositiveInt
    n_gpus: Annotated[int, Field(ge=1, le=4096)]
    peft_config: Peft | None = None


class Zero(Settings):
    model_config = ConfigDict(extra="allow")

    stage: Literal[0, 1, 2] = 2


class DeepSpeed(Settings):
    """Apart from the keys that are refused, it only places the work, which our engine does its own way."""

    model_config = ConfigDict(extra="allow")

    zero_optimization: Zero = Zero()
    gradient_accumulation_steps: Literal[1] = 1


class TrainingBlock(Block):
    optimizer: Optimizer
    train_batch_size: PositiveInt
    gradient_clipping: NonNegativeFloat = 1.0
    load_optimizer_states: bool = True
    ds_config: DeepSpeed | None = None
    model_provider: Literal["huggingface", "prime_rl"] | None = None
    ep_size: PositiveInt | None = None
    sp_size: PositiveInt | None = None
    activation_checkpointing: bool | None = None
    mb_spec: dict[str, Any] = Field(default_factory=dict)


class InferenceBlock(Block):
    vllm_config: dict[str, Any] = Field(default_factory=dict)


class Source(Settings):
    checkpoint_id: Name
    source_job_id: Name

    def __init__(self, /, **values: Any) -> None:
        if "external_stage_path" in values:
            raise ConfigError("This server has no stages. Give the weights' folder to --model instead.")
        super().__init__(**values)


class SubJob(Settings):
    job_type: Literal["training", "sampling", "log_probability"]
    model_name: str
    dtype: Literal["float32", "bfloat16"] | None = None
    seed: NonNegativeInt | None = None
    global_batch_size: PositiveInt | None = None
    source_checkpoint_info: Source | None = None
    training_config: TrainingBlock | None = None
    inference_config: InferenceBlock | None = None

    @property
    def block(self) -> Block:
        block = self.training_config if self.job_type == "training" else self.inference_config
        if block is None:
            raise ConfigError(f"A {self.job_type} sub-job needs its training_config or inference_config.")
        return block


class JobSpec(Settings):
    sub_job_configs: Annotated[list[SubJob], Field(min_length=1, max_length=MAX_SUB_JOBS)]
    comment: Annotated[str, Field(max_length=1024)] | None = None
    experiment_name: Annotated[str, Field(max_length=256)] | None = None
    hardware: Literal["H200", "B200", "B300"] = "H200"
    idle_timeout_seconds: CortexTimeout | Literal[0] = 1800
    pending_timeout_seconds: CortexTimeout = CORTEX_QUEUE_S
    arctic_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class EnginePlan:
    """Sub-jobs that one engine serves, by their ids. Only samplers beside the trainer can be synced."""

    config: ArcticRLClientConfig
    sub_jobs: dict[str, SubJob]


def _check_block(block: Block) -> None:
    found = [key for key in UNSUPPORTED_KEYS if getattr(block, key, None)]
    deepspeed = getattr(block, "ds_config", None)
    found += [f"ds_config.{key}" for key in UNSUPPORTED_DEEPSPEED_KEYS if hasattr(deepspeed, key)]
    # arctic-platform repeats its optimizer there.
    if isinstance(block, TrainingBlock) and (repeated := getattr(deepspeed, "optimizer", None)):
        own = Optimizer.parse({"name": repeated.get("type", "AdamW"), **repeated.get("params", {})})
        found += ["a ds_config.optimizer that differs from optimizer"] * (own != block.optimizer)
    if getattr(block, "router_replay", {}).get("enabled"):
        found.append("router_replay")
    if found:
        raise ConfigError(f"This server cannot honour {', '.join(found)}. Remove that.")
    sizes = {key: getattr(block, key, None) for key in ("ep_size", "sp_size")} | getattr(
        block, "vllm_config", {}
    )
    for key in ("ep_size", "sp_size", "tensor_parallel_size"):
        if block.n_gpus % (sizes.get(key) or 1):
            raise ConfigError(f"{key}={sizes[key]} does not divide n_gpus={block.n_gpus}.")
    if (sizes["ep_size"] or 1) > 1 and getattr(block, "model_provider", None) != "prime_rl":
        raise ConfigError("An ep_size above 1 needs the model_provider prime_rl.")


def _check(spec: JobSpec, options: ServerOptions) -> None:
    types = [sub_job.job_type for sub_job in spec.sub_job_configs]
    if types.count("training") > 1:
        raise ConfigError("A job may have one training sub-job.")
    if options.cortex_only and (spec.arctic_config is not None or "log_probability" in types):
        raise ConfigError("Cortex Training has neither arctic_config nor log_probability sub-jobs.")
    if unknown := sorted(set(spec.arctic_config or ()) - {*ENGINE_KEYS, *SAMPLER_KEYS}):
        raise ConfigError(f"arctic_config may not set {unknown}.")
    for sub_job in spec.sub_job_configs:
        options.check_model(sub_job.model_name)
        _check_block(sub_job.block)
        if getattr(sub_job.block, "vllm_config", {}).get("logprobs_mode") not in (None, "processed_logprobs"):
            raise ConfigError("This server's sampler has only logprobs_mode='processed_logprobs'.")


def _sampler_settings(
    sub_jobs: list[SubJob], overrides: dict[str, Any], options: ServerOptions
) -> dict[str, Any]:
    """The server's own, under those in the job's `vllm_config`, under those in its `arctic_config`."""
    sampler, defaults = options.sampler, dict(options.sampler_options)
    size = 1
    for sub_job in sub_jobs:
        if sub_job.job_type == "sampling" and isinstance(block := sub_job.block, InferenceBlock):
            defaults |= tuning(block.vllm_config) if sampler in MAY_BE_VLLM else {}
            if sampler == "vllm" and not options.cortex_only:
                size = block.vllm_config.get("tensor_parallel_size") or 1
    chosen = overrides.get("sampler_options", {})
    return {
        "sampler": sampler,
        "sampling_tp_size": overrides.get("sampling_tp_size", size),
        "sampler_options": defaults | chosen if isinstance(chosen, dict) else chosen,
    }


def _engine_config(
    sub_jobs: list[SubJob], overrides: dict[str, Any], options: ServerOptions
) -> ArcticRLClientConfig:
    settings: dict[str, Any] = {f"{role}_gpus": 0 for role in Role}
    settings |= {"model_name": sub_jobs[0].model_name, "dtype": sub_jobs[0].dtype or "auto"}
    settings["max_seq_len"] = max(sub_job.block.max_seq_len for sub_job in sub_jobs)
    for sub_job in sub_jobs:
        settings[f"{ROLES[sub_job.job_type]}_gpus"] = 1 if options.cortex_only else sub_job.block.n_gpus
        settings["seed"] = settings.get("seed") if sub_job.seed is None else sub_job.seed
        if peft := sub_job.block.peft_config:
            settings["lora"] = {
                "rank": peft.r,
                "alpha": peft.lora_alpha,
                "target_modules": peft.target_modules,
            }
        if isinstance(block := sub_job.block, TrainingBlock):
            adam = block.optimizer.model_dump(exclude={"name", "fused"})
            settings["optimizer"] = adam | {"max_grad_norm": block.gradient_clipping or None}
            settings["max_tokens_per_micro_batch"] = block.mb_spec.get("max_tokens_per_mb")
            settings["activation_checkpointing"] = block.activation_checkpointing
        elif isinstance(block, InferenceBlock) and sub_job.job_type == "sampling":
            settings["max_concurrent_sequences"] = block.vllm_config.get("max_num_seqs")
    config = ArcticRLClientConfig(**{key: value for key, value in settings.items() if value is not None})
    engine = config.replace(**overrides | _sampler_settings(sub_jobs, overrides, options))
    if engine.lora:
        own = config.lora and config.lora.replace(
            init=engine.lora.init, exclude_modules=engine.lora.exclude_modules
        )
        if engine.lora != own or isinstance(engine.lora.exclude_modules, str):
            raise ConfigError(
                "arctic_config.lora may add only init and a list of exclude_modules to peft_config."
            )
    return engine


def plan_engines(job_id: str, spec: JobSpec, options: ServerOptions) -> list[EnginePlan]:
    _check(spec, options)
    groups: list[dict[str, SubJob]] = []
    for index, sub_job in enumerate(spec.sub_job_configs):
        number = sum(earlier.job_type == sub_job.job_type for earlier in spec.sub_job_configs[:index])
        group = next(
            (group for group in groups if all(_can_share(sub_job, other) for other in group.values())), None
        )
        if group is None:
            groups.append(group := {})
        group[f"{job_id}:{ROLES[sub_job.job_type]}:{number}"] = sub_job
    return [
        EnginePlan(_engine_config(list(group.values()), spec.arctic_config or {}, options), group)
        for group in groups
    ]


def _can_share(one: SubJob, other: SubJob) -> bool:
    # A sampler that starts from a checkpoint has that as its model, so it needs an engine of its own.
    own_model = any(each.source_checkpoint_info and each.job_type != "training" for each in (one, other))
    return (
        one.job_type != other.job_type
        and (one.model_name, one.dtype) == (other.model_name, other.dtype)
        and not own_model
        and (
            "log_probability" in (one.job_type, other.job_type)
            or one.block.peft_config == other.block.peft_config
        )
    )
