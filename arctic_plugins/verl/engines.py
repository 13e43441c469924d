"""A model that one of verl's training engines would hold, as the backend's settings.

FSDP, Megatron, VeOmni, TorchTitan and Automodel all do the same sums, so none has to be installed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from arctic_core import ConfigError
from arctic_core.adapter_kit import read_text_config
from arctic_plugins.adapter import remote_backend
from arctic_plugins.verl import megatron, optimizers

# Keys that would change the result, each with the values that we can honour. A missing key is fine.
MODEL_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hf_config_path": (),
    "mtp.enable": (False,),
    "target_parameters": (),
}
ENGINE_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "backend_config.fake_balanced_gate": (False,),
    "enable_fp8": (False,),
    "qat.enable": (False,),
    "qat_implementation": ("none",),
    "router_replay.mode": ("disabled",),
}
# Megatron's, with their defaults. The other engines ignore them too.
MEGATRON_LORA = {
    "lora.adapter_path": None,
    "lora.alpha": 32,
    "lora.dropout": 0,
    "lora.dropout_position": "pre",
    "lora.dtype": None,
    "lora.exclude_modules": [],
    "lora.lora_A_init_method": "xavier",
    "lora.lora_B_init_method": "zero",
    "lora.target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],
    "lora.type": "lora",
}
POSITIONS = "max_position_embeddings"
MODEL_OVERRIDES = ("attn_implementation", POSITIONS)
# Each engine's ways to keep the optimizer's state on the host.
OFFLOAD_KEYS = ("optimizer_offload", "offload_policy", "enable_fsdp_offload")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class _Kind:
    strategies: tuple[str, ...]
    precision: str | None = None
    """The key that the engine takes its precision from. Without one, it computes in bf16."""
    ep_size: str | None = None
    sp_size: str | None = None
    other_sizes: tuple[str, ...] = ()
    no_effect: Mapping[str, Any] = field(default_factory=dict)
    """With their defaults: keys that the engine ignores too, or that round what we keep in fp32."""


FSDP = _Kind(
    ("fsdp", "fsdp2", "fsdp_turbo"),
    "mixed_precision.param_dtype",
    "turbo_config.distributed.expert_parallel_size",
    "ulysses_sequence_parallel_size",
    ("turbo_config.distributed.tensor_parallel_size", "turbo_config.distributed.ulysses_parallel_size"),
    {"dtype": "bfloat16", "model_dtype": "fp32"},
)
MEGATRON = _Kind(
    ("megatron",),
    "dtype",
    "expert_model_parallel_size",
    "context_parallel_size",
    (
        *("tensor_model_parallel_size", "expert_tensor_parallel_size"),
        *("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    ),
)
KINDS = {
    "FSDPEngineConfig": FSDP,
    "McoreEngineConfig": MEGATRON,
    "VeOmniEngineConfig": _Kind(
        ("veomni",),
        ep_size="expert_parallel_size",
        sp_size="ulysses_parallel_size",
        no_effect={"mixed_precision": True, "load_checkpoint_path": None},
    ),
    "TorchtitanEngineConfig": _Kind(
        ("torchtitan",),
        ep_size="expert_parallel_size",
        sp_size="context_parallel_size",
        other_sizes=("tensor_parallel_size", "pipeline_parallel_size"),
    ),
    "AutomodelEngineConfig": _Kind(
        ("automodel",), "mp_param_dtype", "ep_size", "cp_size", ("tp_size",), {"model_dtype": "fp32"}
    ),
}
# Where a role of the PPO trainer has its engine.
SECTIONS = ("fsdp_config", "fsdp", "megatron", "veomni", "torchtitan")


@dataclass(frozen=True)
class Engine:
    """The fields after `config` are its dotted keys. A frozen model has no `optim`."""

    config: DictConfig
    model: str
    engine: str
    optim: str | None = None
    role: str | None = None
    """The section of the PPO trainer that repeats some of the engine's keys, and wins."""

    @classmethod
    def of_role(cls, config: DictConfig, role: str, model: str, *, trained: bool = True) -> Self:
        """`role` is `actor_rollout_ref.actor`, `actor_rollout_ref.ref` or `critic`."""
        if not (found := [name for name in SECTIONS if OmegaConf.select(config, f"{role}.{name}._target_")]):
            raise ConfigError(f"{role} has none of verl's own engines. Choose one with model_engine.")
        return cls(config, model, f"{role}.{found[0]}", f"{role}.optim" if trained else None, role)

    def _read(self, key: str, default: Any = None) -> Any:
        value = OmegaConf.select(self.config, key, default=default)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    def _unsupported(self, section: str, table: Mapping[str, tuple[Any, ...]]) -> list[str]:
        return remote_backend.unsupported(table, lambda key: self._read(f"{section}.{key}"), f"{section}.")

    def _changed(self, section: str, defaults: Mapping[str, Any]) -> list[str]:
        keys = {f"{section}.{key}": usual for key, usual in defaults.items()}
        return [key for key, usual in keys.items() if self._read(key, usual) != usual]

    @property
    def _kind(self) -> _Kind:
        if (name := str(self._read(f"{self.engine}._target_")).rpartition(".")[2]) not in KINDS:
            raise ConfigError(f"{self.engine} is none of verl's own engines. Choose one of those.")
        return KINDS[name]

    @property
    def _optim(self) -> Any:
        assert self.optim, "a frozen model has no optimizer"
        return OmegaConf.select(self.config, self.optim)

    def problems(self) -> list[str]:
        """From the settings alone. Those of the `model` section come with the model that is trained."""
        kind, precision = self._kind, self._kind.precision
        table = ENGINE_SUPPORTED | ({precision: remote_backend.PRECISIONS} if precision else {})
        found = self._unsupported(self.engine, table)
        if kind is MEGATRON:
            found += megatron.engine_problems(self._read(self.engine), self.engine)
        if not self.optim:
            return found
        if (strategy := self._read(f"{self.role or self.engine}.strategy")) not in (None, *kind.strategies):
            found.append(
                f"{self.role or self.engine}.strategy={strategy} beside {self.engine} (use "
                f"{' or '.join(kind.strategies)}, or choose the whole engine, as in model_engine=megatron)"
            )
        found += self._unsupported(self.engine, {"forward_only": (False,)})
        found += self._unsupported(self.model, MODEL_SUPPORTED)
        if changed := sorted(set(self._read(f"{self.model}.override_config", {})) - {*MODEL_OVERRIDES}):
            found.append(f"{self.model}.override_config with {changed} (edit the model's config.json)")
        return found + self._lora_problems() + optimizers.problems(self._optim, self.optim)

    def _lora_problems(self, *, has_experts: bool = False) -> list[str]:
        """Each engine has its own keys for LoRA, and would train the whole model under another's."""
        kind, lora = self._kind, self._read(f"{self.model}.lora", {})
        others: dict[str, tuple[Any, ...]] = {} if kind is MEGATRON else {"lora.rank": (0,)}
        others |= {} if kind is FSDP else {"lora_rank": (0,), "lora_adapter_path": ()}
        found = self._unsupported(self.model, others)
        if kind is MEGATRON and lora.get("rank"):
            has_experts = has_experts or self._size(kind.ep_size)[1] > 1
            found += megatron.lora_problems(lora, f"{self.model}.lora", has_experts=has_experts)
        return found

    def ignored(self) -> list[str]:
        """The keys that look as if they changed the result."""
        keys = self._changed(self.engine, self._kind.no_effect)
        if self.optim:
            keys += self._changed(self.model, {} if self._kind is MEGATRON else MEGATRON_LORA)
            keys += optimizers.ignored(self._optim, self.optim)
        return keys

    @property
    def is_fp32(self) -> bool:
        key = self._kind.precision
        return bool(key and self._read(f"{self.engine}.{key}") in remote_backend.FP32)

    def optimizer(self) -> dict[str, Any]:
        return optimizers.settings(self._optim)

    def lora(self, *, config_only: bool = False) -> dict[str, Any] | None:
        model = self._read(self.model)
        if self._kind is MEGATRON and model["lora"]["rank"]:
            has_experts = not config_only and any(map(_architecture(model["path"]).get, EXPERT_COUNTS))
            remote_backend.refuse(self._lora_problems(has_experts=has_experts))
            return megatron.lora_settings(model["lora"])
        if path := model.get("lora_adapter_path"):
            # As in verl's FSDP engine, a saved adapter brings its own shape.
            shape = {"rank": model["lora_rank"] or 1} if config_only else _saved_shape(path)
            return shape | {"adapter_path": path}
        if not model["lora_rank"]:
            return None
        names = {key: model[key] for key in ("target_modules", "exclude_modules")}
        return {"rank": model["lora_rank"], "alpha": model["lora_alpha"], **names}

    def settings(self, *, config_only: bool = False) -> dict[str, Any]:
        """The client's settings for this as the policy."""
        if not config_only:
            self.check_against_the_model()
        recomputes = self._read(f"{self.model}.enable_gradient_checkpointing")
        recomputes |= bool(self._read(f"{self.engine}.override_transformer_config.recompute_granularity"))
        offloads = any(self._read(f"{self.engine}.{key}") for key in OFFLOAD_KEYS)
        offloads |= bool(self._read(f"{self.optim}.override_optimizer_config.optimizer_cpu_offload"))
        return {
            "model_name": self._read(f"{self.model}.path"),
            "trust_remote_code": self._read(f"{self.model}.trust_remote_code"),
            # bfloat16 is verl's default and meant for GPUs, so it becomes float32 on a CPU.
            "dtype": "float32" if self.is_fp32 else "auto",
            "optimizer": self.optimizer(),
            "lora": self.lora(config_only=config_only),
            "activation_checkpointing": "auto" if recomputes else False,
            "offload_optimizer": offloads,
        }

    def check_against_the_model(self) -> None:
        positions = self._read(key := f"{self.model}.override_config.{POSITIONS}")
        if not (positions or self._kind is MEGATRON):
            return
        architecture = _architecture(self._read(f"{self.model}.path"))
        if self._kind is MEGATRON:
            remote_backend.refuse(megatron.bias_problems(self._read(self.engine), self.engine, architecture))
        # Plain rotary positions do not depend on it, and the client refuses rows beyond the model's limit.
        rope = architecture.get("rope_scaling") or architecture.get("rope_parameters") or {}
        is_scaled = bool(rope) and rope.get("rope_type", rope.get("type")) not in ("default", "mrope")
        if is_scaled and positions not in (None, architecture.get(POSITIONS)):
            remote_backend.refuse([f"{key} for a model with scaled positions (edit the model's config.json)"])

    def _size(self, name: str | None) -> tuple[str, int]:
        keys = [f"{section}.{name}" for section in (self.engine, self.role) if section and name]
        return max(((key, self._read(key) or 1) for key in keys), key=lambda item: item[1], default=("", 1))

    def parallel_sizes(self) -> dict[str, Any]:
        """Fields of `Placement`."""
        kind = self._kind
        others = {key: size for key, size in map(self._size, kind.other_sizes) if size > 1}
        return {
            "ep_size": self._size(kind.ep_size),
            "sp_size": self._size(kind.sp_size),
            "other_sizes": others,
        }


def _architecture(path: str) -> dict[str, Any]:
    try:
        return read_text_config(path)
    except (OSError, ValueError):  # the backend reports a model that is missing
        return {}


def _saved_shape(path: str) -> dict[str, Any]:
    from peft import PeftConfig

    try:
        saved: Any = PeftConfig.from_pretrained(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"lora_adapter_path={path} holds no adapter: {error}") from error
    return {"rank": saved.r, "alpha": saved.lora_alpha}
