import pytest

from arctic_core import ConfigError
from arctic_plugins.verl.settings import VLLM_DEFAULTS, client_config

ROLLOUT = "actor_rollout_ref.rollout"
TUNED = (
    f"{ROLLOUT}.gpu_memory_utilization=0.6",
    f"{ROLLOUT}.cudagraph_capture_sizes=[1,8]",
    f"+{ROLLOUT}.engine_kwargs.vllm.compilation_config.cudagraph_mode=FULL",
    f"+{ROLLOUT}.engine_kwargs.vllm.swap_space=4",
)


def test_what_a_recipe_sets_for_vllm_reaches_it(verl_config, caplog):
    rollout = verl_config().actor_rollout_ref.rollout
    assert {key: rollout[key] for key in VLLM_DEFAULTS} == VLLM_DEFAULTS
    assert client_config(verl_config()).sampler_options == {}
    own = (
        "remote_backend.sampling_gpus=4",
        "remote_backend.sampling_tp_size=2",
        "+remote_backend.sampler=vllm",
    )
    config = client_config(
        verl_config(*TUNED, *own, "+remote_backend.sampler_options.gpu_memory_utilization=0.7")
    )
    assert (config.sampler, config.sampling_tp_size) == ("vllm", 2)
    assert config.sampler_options == {
        "gpu_memory_utilization": 0.7,
        "cudagraph_capture_sizes": [1, 8],
        "compilation_config": {"cudagraph_mode": "FULL"},
    }
    assert caplog.messages == ["These have no effect: engine_kwargs.vllm.swap_space."]


@pytest.mark.parametrize("choice", ["remote_backend.sampler=arctic", "remote_backend.backend=cortex"])
def test_it_does_not_stop_a_run_on_another_sampler(verl_config, choice):
    assert client_config(verl_config(*TUNED, choice)).sampler_options == {}


def test_an_option_that_would_falsify_log_probs_is_refused(verl_config):
    with pytest.raises(ConfigError, match="not the policy's"):
        client_config(verl_config("+remote_backend.sampler_options.logprobs_mode=raw_logprobs"))
