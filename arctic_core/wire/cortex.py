"""The limits and names of Cortex's REST API, and of our server's access rules, that both ends must share."""

import ipaddress
from typing import Any

MAX_POST_BYTES = 60 << 20
NO_SUCH_JOB, INVALID_REQUEST = "517601", "517602"
SERVER_TOKEN_VARIABLE = "ARCTIC_RL_TOKEN"
IGNORED_LABEL = -100
VLLM_KEYS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"}
VLLM_KEYS |= {"stop", "stop_token_ids", "skip_special_tokens", "include_stop_str_in_output"}
VLLM_PENALTY_KEYS = {"presence_penalty", "frequency_penalty", "logit_bias"}
# Cortex and verl spell the KL estimators alike. Each has our name too.
KL_ESTIMATORS: dict[str, Any] = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
KL_ESTIMATORS |= {name: name for name in ("k1", "k2", "k3", "abs")}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
