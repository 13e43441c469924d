"""The old config, and its translation."""

import logging
import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from arctic_core import ArcticRLClientConfig, ConfigError, CortexConfig
from arctic_plugins.adapter import vllm_settings
from arctic_plugins.adapter.deepspeed_settings import training_settings
from arctic_plugins.adapter.remote_backend import OLD_PROTOCOLS

logger = logging.getLogger(__name__)

BACKEND_VARIABLE = "ARCTIC_RL_BACKEND"
RUNNING_SERVER = ("dss-platform", "dss_platform")
BACKENDS = dict.fromkeys(("local", *RUNNING_SERVER), "onprem") | {"neutrino": "cortex"}
NO_EFFECT = (
    "arctic_inference_config",
    "cuda_ipc",
    "full_determinism",
    "health_check_interval",
    "log_prob_ds_config",
    "log_prob_engine",
    "low_memory",
    "ray_auto_attach",
    "server_logs",
    "colocate",
)

_already_named: set[str] = set()


class LegacyConfig(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_name: str
    backend: str = "local"
    comm_protocol: str = "http"
    host: str | None = None
    port: int | None = None
    training_gpus: int = 0
    sampling_gpus: int = 0
    log_prob_gpus: int = 0
    log_prob_engine: str = "vllm"
    ds_config: dict[str, Any] | None = Field(default_factory=dict)
    training_config: dict[str, Any] | None = None
    vllm_config: dict[str, Any] | None = None
    log_prob_ds_config: dict[str, Any] | None = None
    ds_worker_config: dict[str, Any] | None = None
    arctic_inference_config: dict[str, Any] | None = None
    checkpoint_path: str | None = None
    colocate: bool = False
    cuda_ipc: bool = False
    low_memory: bool = False
    full_determinism: bool = False
    seed: int | None = 42
    server_logs: bool = True
    ray_auto_attach: bool = True
    startup_timeout: float = 300.0
    health_check_interval: float = 2.0
    job_ready_timeout: float = 600.0
    request_timeout: float | None = None
    dtype: str | None = None
    max_seq_len: int | None = None
    training_job_id: int | str | None = Field(default=None, exclude=True)
    sampling_job_id: int | str | None = Field(default=None, exclude=True)
    log_prob_job_id: int | str | None = Field(default=None, exclude=True)
    attachment: ArcticRLClientConfig | None = Field(default=None, exclude=True, repr=False)
    """Set by `reconnect_config()`."""

    def placement(self) -> dict[str, Any]:
        """Where the jobs run, as keys of the `remote_backend` block."""
        label = os.environ.get(BACKEND_VARIABLE, "").strip().lower() or self.backend
        extra = self.model_extra or {}
        settings = {
            "backend": BACKENDS.get(label, label),
            "training_gpus": self.training_gpus,
            "sampling_gpus": self.sampling_gpus or extra.get("sample_gpus", 0),
            "log_prob_gpus": self.log_prob_gpus,
            "cortex": CortexConfig(**{key: extra[key] for key in extra if key.startswith("cortex_")}),
            "request_timeout_s": self.request_timeout,
        }
        if settings["backend"] == "onprem":  # Cortex queues jobs for longer than a local server took to start
            settings["startup_timeout_s"] = self.startup_timeout + self.job_ready_timeout
        is_running = label in RUNNING_SERVER or (label == "onprem" and self.host)
        if self.comm_protocol == "http" and is_running and not extra.get("launch_local_server"):
            settings["url"] = f"http://{self.host or 'localhost'}:{self.port or 7000}"
        else:
            settings["comm_protocol"] = OLD_PROTOCOLS.get(self.comm_protocol, self.comm_protocol)
        return {key: value for key, value in settings.items() if value is not None}

    def translate(self) -> ArcticRLClientConfig:
        blocks = {name: getattr(self, name) for name in ("ds_config", "training_config", "ds_worker_config")}
        training, ignored = training_settings(blocks)
        sampling, ignored_by_sampler = vllm_settings.engine_settings("vllm_config", self.vllm_config or {})
        placement = self.placement()
        from_environment = os.environ.get("CORTEX_MAX_SEQ_LEN") if placement["backend"] == "cortex" else None
        lengths = [part["max_seq_len"] for part in (training, sampling) if "max_seq_len" in part]
        own = {
            "model_name": self.model_name,
            "checkpoint_path": self.checkpoint_path,
            "seed": self.seed,
            "dtype": self.dtype,
            "max_seq_len": self.max_seq_len or from_environment or max(lengths, default=None),
        }
        given = {key: value for key, value in own.items() if value is not None}
        config = ArcticRLClientConfig(**training | sampling | placement | given)
        self._name_once([*ignored, *ignored_by_sampler], uses_address=config.url is not None)
        return config

    def _name_once(self, ignored: list[str], *, uses_address: bool) -> None:
        fields = (*NO_EFFECT, *(() if uses_address else ("host", "port")))
        ignored += [name for name in fields if getattr(self, name) != type(self).model_fields[name].default]
        ignored += [key for key in self.model_extra or () if not key.startswith(("cortex_", "sample_gpus"))]
        if new := sorted(set(ignored) - _already_named):
            _already_named.update(new)
            logger.warning("These old settings have no effect: %s.", ", ".join(new))

    def check_new_jobs(self) -> None:
        if self.training_job_id is not None or self.sampling_job_id is not None:
            raise ConfigError("Job ids alone do not locate the jobs. Use their client's reconnect_config().")
        if unknown := sorted({"lora", "optimizer", "peft_config"} & set(self.model_extra or ())):
            raise ConfigError(f"The old config has no {', '.join(unknown)}. Use arctic_core's config.")
