"""The client's configuration."""

import math
import os
import re
import warnings
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from arctic_core.api.jobs import Feature, Role, ServerState
from arctic_core.api.outputs import HeadName
from arctic_core.api.validated import Settings
from arctic_core.api.vllm_options import MAY_BE_VLLM, check_vllm_options
from arctic_core.errors import ConfigError

# How long Cortex itself lets a job wait for GPUs.
CORTEX_QUEUE_S = 86400
CORTEX_TIMEOUT_RANGE_S = (300, 604800)
CortexTimeout = Annotated[int, Field(ge=CORTEX_TIMEOUT_RANGE_S[0], le=CORTEX_TIMEOUT_RANGE_S[1])]

Dtype = Literal["auto", "float32", "bfloat16"]
Beta = Annotated[float, Field(ge=0, lt=1)]
PathText = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda path: os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path),
]


class OptimizerConfig(Settings):
    """AdamW, gradient clipping and the learning-rate schedule."""

    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    decay_vectors: bool = True
    max_grad_norm: PositiveFloat | None = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    total_steps: PositiveInt | None = None
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="after")
    def _decay_needs_a_horizon(self) -> Self:
        if self.schedule != "constant" and (self.total_steps or 0) <= self.warmup_steps:
            raise ValueError(
                f"schedule={self.schedule!r} needs total_steps above warmup_steps={self.warmup_steps}, "
                f"got {self.total_steps}."
            )
        return self

    def learning_rate(self, steps_done: int) -> float:
        if steps_done < self.warmup_steps:
            return self.lr * (steps_done + 1) / self.warmup_steps
        if self.schedule == "constant" or self.total_steps is None:
            return self.lr
        progress = min(1.0, (steps_done - self.warmup_steps) / (self.total_steps - self.warmup_steps))
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)


class LoraConfig(Settings):
    """Train a low-rank adapter and leave the model's own weights frozen."""

    rank: PositiveInt
    alpha: PositiveInt = 16
    target_modules: str | Annotated[tuple[str, ...], Field(min_length=1)] = "all-linear"
    exclude_modules: str | tuple[str, ...] | None = None
    init: Literal["kaiming", "gaussian", "xavier"] = "kaiming"
    fused: bool = False
    adapter_path: PathText | None = None


class ModelConfig(Settings):
    """A model beside the policy. What is left at None is as the policy's, but for `lora`."""

    model_name: PathText | None = None
    head: HeadName = "lm"
    head_bias: bool | None = None
    head_init_std: NonNegativeFloat | None = None
    trained: bool = False
    gpus: PositiveInt = 1
    dtype: Dtype | None = None
    images: bool | None = None
    freeze_vision_tower: bool | None = None
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    optimizer: OptimizerConfig | None = None
    lora: LoraConfig | None = None

    @model_validator(mode="after")
    def _only_a_trained_model_has_training_settings(self) -> Self:
        if not self.trained and (self.optimizer or self.lora):
            raise ValueError("optimizer and lora are for a model with trained=True.")
        return self


def _model_key(name: str) -> str:
    if name in ("policy", *Role) or not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        raise ValueError(
            "a model's name is up to 32 small letters, digits and underscores, other than policy, "
            f"{', '.join(Role)}."
        )
    return name


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w{0,79}", name, re.ASCII):  # the value is not shown: it may be a token
        raise ValueError("this must be the name of an environment variable, not the token itself.")
    return name


def _address(url: str) -> str:
    parts = urlsplit(url.strip())
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or "@" in url
        or parts.query
        or parts.fragment
    ):
        raise ValueError("this must look like http://127.0.0.1:8000, with no password or query in it.")
    return parts.geturl().rstrip("/")


Address = Annotated[str, AfterValidator(_address)]


class SourceCheckpoint(Settings):
    """Weights on the service from which a job starts, in place of the model's own."""

    checkpoint_id: str | None = None
    source_job_id: str | None = None
    external_stage_path: str | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.checkpoint_id) != bool(self.source_job_id) or (
            self.checkpoint_id and self.external_stage_path
        ):
            raise ValueError("give either checkpoint_id and source_job_id, or external_stage_path.")
        return self


with warnings.catch_warnings():
    # The service calls it a schema, and so does a deprecated method of pydantic's.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class CortexConfig(Settings):
        """Where Cortex Training is. It never holds a token, only where to find one."""

        host: str | None = None
        database: str | None = None
        schema: str | None = None  # type: ignore[assignment]
        endpoint: str | None = None
        pat_env_var: Annotated[str, AfterValidator(_variable_name)] | None = None
        base_url: Address | None = None
        connection: str | None = None
        hardware: (
            Annotated[Literal["H200", "B200", "B300"], BeforeValidator(lambda name: str(name).upper())] | None
        ) = None
        idle_timeout_s: CortexTimeout = 1800
        experiment_name: str | None = None
        source_checkpoint_info: SourceCheckpoint = SourceCheckpoint()
        training_config: dict[str, JsonValue] = Field(default_factory=dict)
        inference_config: dict[str, JsonValue] = Field(default_factory=dict)
        vllm_config: dict[str, JsonValue] = Field(default_factory=dict)

        @property
        def source(self) -> dict[str, str]:
            return self.source_checkpoint_info.model_dump(exclude_none=True)

        def __init__(self, /, **values: Any) -> None:
            plain: dict[str, Any] = {}
            for key, value in values.items():
                name = key.removeprefix("cortex_")
                if value is not None and plain.setdefault(name, value) != value:
                    raise ConfigError(f"Both {name} and cortex_{name} are set, and differ. Keep one.")
            super().__init__(**plain)


def _default_protocol(values: dict[str, Any]) -> str:
    if values.get("url"):
        return "http"
    counts = [values.get(f"{role}_gpus", 0) for role in Role]
    counts += [model.gpus for model in values.get("models", {}).values()]
    return "ray" if max(counts) > 1 else "inprocess"


class JobConfig(NamedTuple):
    role: Role
    config: "ArcticRLClientConfig"
    """With the job's own model at the top level."""
    gpus_key: str
    """The setting that gives its number of GPUs."""

    @property
    def num_gpus(self) -> int:
        return self.config.num_workers(self.role)

    @property
    def gpus_per_worker(self) -> int:
        return self.config.sampling_tp_size if self.role is Role.SAMPLING else 1

    @property
    def num_workers(self) -> int:
        return self.num_gpus // self.gpus_per_worker


class ArcticRLClientConfig(Settings):
    """What to train and where. `docs/configuration.md` describes each key."""

    model_name: PathText
    backend: str = "onprem"
    url: Address | None = None
    cortex: CortexConfig = CortexConfig()
    backend_options: dict[str, Any] = Field(default_factory=dict, repr=False)

    training_gpus: NonNegativeInt = 1
    sampling_gpus: NonNegativeInt = 1
    log_prob_gpus: NonNegativeInt = 0
    models: dict[Annotated[str, AfterValidator(_model_key)], ModelConfig] = Field(default_factory=dict)
    colocate: bool | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpu_threads: PositiveInt | None = None

    sampler: str = "auto"
    sampling_tp_size: PositiveInt = 1
    sampler_options: dict[str, JsonValue] = Field(default_factory=dict)

    head: HeadName = "lm"
    head_bias: bool = True
    head_init_std: NonNegativeFloat | None = None
    dtype: Dtype = "auto"
    images: bool = False
    freeze_vision_tower: bool = False
    trust_remote_code: bool = False
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    requires: frozenset[Feature] = frozenset()
    seed: NonNegativeInt = 0
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None

    max_tokens_per_micro_batch: PositiveInt = 8192
    activation_checkpointing: bool | Literal["auto"] = "auto"
    offload_optimizer: bool = False
    max_concurrent_sequences: PositiveInt = 256
    max_cache_tokens: PositiveInt | None = None

    checkpoint_path: PathText | None = None
    keep_checkpoints: PositiveInt | None = None

    comm_protocol: str = Field(default_factory=_default_protocol)
    startup_timeout_s: PositiveFloat = Field(
        default_factory=lambda values: CORTEX_QUEUE_S if values.get("backend") == "cortex" else 1800.0
    )
    request_timeout_s: PositiveFloat = 3600.0

    attach_to: ServerState | None = None

    def __init__(self, /, **values: Any) -> None:
        if values.get("backend") == "local":
            warnings.warn('backend="local" is deprecated; use backend="onprem".', FutureWarning, stacklevel=2)
            values["backend"] = "onprem"
        super().__init__(**values)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        # The defaults of these depend on other keys.
        derived = {"comm_protocol", "startup_timeout_s"} - self.model_fields_set
        kept = {key: value for key, value in self if key not in derived}
        return type(self)(**kept | changes)

    @model_validator(mode="after")
    def _some_role_has_workers(self) -> Self:
        if not self.roles:
            raise ValueError(
                "training_gpus, sampling_gpus and log_prob_gpus are all 0. Set at least one to 1."
            )
        return self

    @model_validator(mode="after")
    def _url_goes_with_http(self) -> Self:
        if self.backend == "onprem" and (self.comm_protocol == "http") != (self.url is not None):
            raise ValueError('comm_protocol="http" and url= go together. Set url alone, or neither.')
        return self

    @model_validator(mode="after")
    def _sampler_can_honour_its_settings(self) -> Self:
        if self.sampling_gpus % self.sampling_tp_size:
            raise ValueError(
                f"sampling_gpus={self.sampling_gpus} is the total, and each replica takes sampling_tp_size="
                f"{self.sampling_tp_size} of them. Make it a multiple."
            )
        if self.sampler in MAY_BE_VLLM or self.url or self.backend == "cortex":  # a server chooses its own
            check_vllm_options(self.sampler_options)
        elif self.sampler == "arctic" and (self.sampling_tp_size > 1 or self.sampler_options):
            raise ValueError(
                'sampler="arctic" runs on one device and has no options. Leave sampling_tp_size and '
                'sampler_options out, or use sampler="vllm".'
            )
        return self

    @model_validator(mode="after")
    def _models_fit_together(self) -> Self:
        if self.head != "lm" and (self.sampling_gpus or (self.lora and self.lora.adapter_path)):
            raise ValueError(
                f"A model with head={self.head!r} can neither sample nor have lora.adapter_path."
            )
        if self.log_prob_gpus and "reference" in self.models:
            raise ValueError("log_prob_gpus and models.reference both give a reference model. Keep one.")
        for name in self.models:
            self.for_model(name)
        return self

    def for_model(self, name: str) -> Self:
        """The config of a client that would hold `models[name]` alone."""
        model = self.models[name]
        own = {key: value for key, value in model if value is not None and key not in ("trained", "gpus")}
        # The service's own settings are the policy's, and so are its starting weights for another model.
        of_policy = {"training_config", "inference_config", "vllm_config"}
        of_policy |= {"source_checkpoint_info"} if model.model_name else set()
        return self.replace(
            **{"lora": None} | own,
            training_gpus=model.gpus if model.trained else 0,
            log_prob_gpus=0 if model.trained else model.gpus,
            sampling_gpus=0,
            models={},
            requires=set() if model.trained else self.requires & {Feature.REFERENCE_TEMPERATURE},
            checkpoint_path=os.path.join(self.checkpoint_path or "checkpoints", name),
            cortex=self.cortex.model_dump(exclude=of_policy),
        )

    def check_max_seq_len(self, num_positions: int) -> None:
        if self.max_seq_len and self.max_seq_len > num_positions:
            raise ConfigError(
                f"max_seq_len={self.max_seq_len} is over the {num_positions} positions of "
                f"{self.model_name!r}. Lower it."
            )

    @property
    def features(self) -> frozenset[Feature]:
        """All that the backend must offer."""
        implied = {
            Feature.LORA: self.lora,
            Feature.SCALAR_HEAD: self.head != "lm",
            Feature.IMAGES: self.images,
        }
        return self.requires | {feature for feature, is_needed in implied.items() if is_needed}

    def num_workers(self, role: Role) -> int:
        count: int = getattr(self, f"{role}_gpus")
        return count

    @property
    def roles(self) -> list[Role]:
        """The roles that get a job, in the order of creation."""
        return [role for role in Role if self.num_workers(role)]

    @property
    def jobs(self) -> dict[str, JobConfig]:
        """Every job by name, in the order of creation: the roles, and then the further models."""
        jobs = {str(role): JobConfig(role, self, f"{role}_gpus") for role in self.roles}
        for name in self.models:
            own = self.for_model(name)
            jobs[name] = JobConfig(own.roles[0], own, f"models.{name}.gpus")
        return jobs
