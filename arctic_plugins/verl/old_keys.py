"""The keys that arctic-platform had in the `remote_backend` block."""

from typing import Any

from arctic_plugins.adapter.deepspeed_settings import training_settings
from arctic_plugins.adapter.dotted_keys import flatten
from arctic_plugins.adapter.remote_backend import OLD_PROTOCOLS

OLD_KEYS = ("weight_sync", "comms", "rollout", "train")


def translate(block: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The block in today's keys, and the old keys that have no effect."""
    new = {key: value for key, value in block.items() if key not in (*OLD_KEYS, "custom_backend_module")}
    given = flatten({key: block.get(key) for key in OLD_KEYS})
    old = {key: value for key, value in given if value is not None}
    training_settings({"ds_config": block.get("train", {}).get("deepspeed")})  # for its refusals
    if (protocol := old.pop("comms.protocol", None)) and not new.get("url"):
        new["comm_protocol"] = new.get("comm_protocol") or OLD_PROTOCOLS.get(protocol, protocol)
    if (seed := old.pop("train.determinism.seed", None)) is not None:
        new.setdefault("seed", seed)
    offload = "train.deepspeed.zero_optimization.offload_optimizer.device"
    if old.get(offload) == "cpu" and new.get("backend") != "cortex":
        del old[offload]
        new.setdefault("offload_optimizer", True)
    new["cortex"] = dict(new.get("cortex") or {})
    if new["cortex"].pop("max_seq_len", None):  # verl's own lengths say what the run needs
        old["cortex.max_seq_len"] = True
    return new, [f"remote_backend.{key}" for key in old]
